"""The names of the columns that hold prompts and answers."""

from collections.abc import Sequence

from megarl.config.data import DataSettings
from megarl.errors import suggest

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "input")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "solution", "label", "ground_truth")
IMAGE_COLUMNS = ("images", "image")
MAX_LISTED = 20


def plain_name(column: str) -> str:
    return column.strip().lower().replace(" ", "_").replace("-", "_")


class Columns:
    """Those to look for, in order."""

    prompts: tuple[str, ...]
    answers: tuple[str, ...]
    verbatim: tuple[str, ...] = ()  # those in which even a leading space of a CSV cell is part of the text

    def __init__(self, settings: DataSettings) -> None:
        self.prompts = (plain_name(settings.prompt_column),) if settings.prompt_column else PROMPT_COLUMNS
        if settings.rows_need_tests and not settings.prompt_column:
            self.prompts += ("text",)  # MBPP's
        self.answers = (
            (plain_name(settings.answer_column),) if settings.answer_column else (*ANSWER_COLUMNS, "final_answer")
        )
        images = (plain_name(settings.image_column),) if settings.image_column else IMAGE_COLUMNS
        self.images = tuple(name for name in images if name not in (*self.prompts, *self.answers))
        self.teacher_prompt = plain_name(settings.teacher_prompt_column)
        self.prompt_is_optional = settings.prompts_are_optional and not settings.prompt_column
        # A row with any of these has a prompt. Alpaca's is its instruction, followed by its input.
        self.starters = self.prompts if settings.prompt_column else (*self.prompts, "instruction")

    def no_prompt(self, names: Sequence[str]) -> str:
        """Returns the refusal of a row with no prompt, to follow the row's location."""
        listed = [name[:40] for name in names[:MAX_LISTED]]
        near = next(filter(None, (suggest(column, listed) for column in self.starters)), "")
        if len(names) > MAX_LISTED:
            listed.append(f"and {len(names) - MAX_LISTED:,} more")
        return (
            f"has no column {' or '.join(self.starters)}; it has {', '.join(listed) or 'none'}.{near} "
            "Name yours with --prompt-column."
        )
