"""The names of the columns that supervised examples and preference pairs are read from."""

from collections.abc import Sequence

from megarl.config.data import DataSettings
from megarl.data.columns import MAX_LISTED, Columns, plain_name
from megarl.errors import suggest

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction", "query", "input")
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "answer")  # a solution has the working too
SYSTEM_COLUMNS = ("system", "system_prompt")
CHOSEN_COLUMNS = ("chosen", "chosen_response")
REJECTED_COLUMNS = ("rejected", "rejected_response", "rejected_messages")
OTHER_COLUMNS = ("text", "context", "history", "margin")


class ExampleColumns(Columns):
    def __init__(self, settings: DataSettings, pairs: bool) -> None:
        super().__init__(settings)
        self.pairs = pairs
        self.prompt_is_optional = False
        self.conversations = self.prompts if settings.prompt_column else CONVERSATION_COLUMNS
        if not settings.prompt_column:
            self.prompts = (*PROMPT_COLUMNS, *CONVERSATION_COLUMNS)
        if not settings.answer_column:
            self.answers = COMPLETION_COLUMNS
        self.starters = (*self.prompts, "text", *CHOSEN_COLUMNS)
        self.verbatim = (*self.starters, *self.answers, *REJECTED_COLUMNS, *SYSTEM_COLUMNS, *OTHER_COLUMNS)

    def no_prompt(self, names: Sequence[str]) -> str:
        """Returns the refusal of a row of no known form, to follow the row's location."""
        plain = set(map(plain_name, names))
        listed = [name[:40] for name in names[:MAX_LISTED]]
        if len(names) > MAX_LISTED:
            listed.append(f"and {len(names) - MAX_LISTED:,} more")
        found = f"it has {', '.join(listed) or 'none'}."
        if self.pairs:
            if plain.intersection(CHOSEN_COLUMNS + REJECTED_COLUMNS):
                return f"has only one of the columns chosen and rejected; {found} A pair needs both."
            if plain.intersection((*CONVERSATION_COLUMNS, *COMPLETION_COLUMNS, "text")):
                return f"has no columns chosen and rejected; {found} To train on single examples, use megarl sft."
            return f"has no columns chosen and rejected; {found}{suggest('chosen', listed)} Rename yours."
        if plain.intersection(CHOSEN_COLUMNS) and plain.intersection(REJECTED_COLUMNS):
            return (
                "is a preference pair, which megarl dpo and megarl rm train on. "
                "To train on its chosen side alone, give --answer-column chosen."
            )
        if plain.intersection(self.prompts):
            return f"has no column {' or '.join(self.answers)}; {found} Name yours with --answer-column."
        if self.conversations != CONVERSATION_COLUMNS:
            return (
                f"has no column {self.prompts[0]}; {found}{suggest(self.prompts[0], listed)} Correct --prompt-column."
            )
        unknown = [name for name in listed if plain_name(name) not in self.verbatim]
        near = next(filter(None, (suggest(column, unknown) for column in self.starters)), "")
        return (
            f"has no column messages, conversations, prompt, question, instruction or text; {found}{near} "
            "Name yours with --prompt-column and --answer-column."
        )
