"""Settings of the prompts."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import InstanceOf, field_serializer

from megarl.config.fields import Amount, Count, Section, Whole, setting
from megarl.errors import UsageError


@dataclass(frozen=True, eq=False, repr=False)
class GivenRows:
    """A list of rows, or a Dataset or DatasetDict of `datasets`, given from Python. A run records only its name."""

    rows: Any

    def __repr__(self) -> str:
        unit = "splits" if isinstance(self.rows, Mapping) else "rows"
        return f"<{type(self.rows).__name__} of {len(self.rows)} {unit}>"

    @staticmethod
    def is_name(text: str) -> bool:
        return bool(re.fullmatch(r"<\w+ of \d+ (rows|splits)>", text))


def data_sources(value: Any, setting: str) -> list[str | GivenRows]:
    """What --data was given, as a list of sources. A list that starts with a row is one source."""
    several = isinstance(value, list | tuple) and not _is_list_of_rows(value)
    return [_data_source(item, setting) for item in (value if several else [value])]


def _data_source(value: Any, setting: str) -> str | GivenRows:
    if isinstance(value, str | GivenRows):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_list_of_rows(value) or _is_dataset(value):
        return GivenRows(value)
    raise UsageError(
        f"{setting} takes files, patterns, folders, hub ids, a datasets.Dataset or a list of dicts, and was given "
        f"a value of type {type(value).__name__}. Make a list of its rows, with one dict for each."
    )


def _is_dataset(value: Any) -> bool:
    return hasattr(type(value), "save_to_disk")  # without importing the library


def _is_list_of_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and not _is_dataset(first)


class DataSettings(Section):
    """Data"""

    # A resume compares the training data by its content, so its paths may change.
    data: list[str | InstanceOf[GivenRows]] = setting(
        [],
        "JSONL, JSON, Parquet or CSV files, patterns in quotes, data set folders, or hub ids. Required.",
        resume="free",
    )
    data_weights: list[Amount] = setting(
        [], "One share of the prompts for each --data. Default: every row once in each epoch."
    )
    eval_data: list[str | InstanceOf[GivenRows]] = setting([], "Held-out prompts, in the same forms.", resume="free")
    data_split: str = setting("train", "The split to read when --data is a folder or a hub id.", resume="free")
    eval_split: str = setting("test", "The split to read when --eval-data is a folder or a hub id.", resume="free")
    prompt_column: str = setting(
        "", "Default: the first of prompt, messages, question, problem, instruction with input, input."
    )
    answer_column: str = setting(
        "", "Default: the first of reward_model.ground_truth, answer, solution, label, ground_truth, final_answer."
    )
    image_column: str = setting("", "The column of images. Default: the first of images, image.")
    max_pixels: Whole = setting(
        0, "Scale each image to at most about this many pixels. 0: as the model's processor does."
    )
    system_prompt: str = setting("", "Text, or a file holding it, for chats that have no system message.")
    chat_template: str = setting("auto", "auto for the model's own, none for plain text, or a Jinja file.")
    chat_template_kwargs: dict[str, Any] = setting({}, "Template variables, such as '{\"enable_thinking\": false}'.")
    max_prompt_tokens: Count = setting(1024, "The longest prompt, measured after the template.")
    overlong_prompts: Literal["drop", "truncate", "refuse"] = setting(
        "drop", "What to do with longer prompts. truncate keeps their end."
    )
    teacher_prompt_column: str = setting(
        "", "The teacher reads this column in place of the prompt. With no --teacher-model it is the starting model."
    )
    max_teacher_prompt_tokens: Whole = setting(
        0, "The longest prompt of the teacher, measured after the template. Default: --max-prompt-tokens."
    )
    shuffle: bool = setting(True, "Go through the data in a new seeded order in each epoch.")

    @property
    def teacher_prompt_limit(self) -> int:
        return self.max_teacher_prompt_tokens or self.max_prompt_tokens

    @property
    def prompts_are_optional(self) -> bool:
        return False

    @property
    def rows_need_tests(self) -> bool:
        """Whether each row must have tests for --reward code."""
        return False

    @property
    def text_is_chat(self) -> bool:
        """Whether text in the column `prompt` is a user's message. Asking for a system prompt or a template says so."""
        return bool(self.system_prompt) or self.chat_template not in ("auto", "none")

    @field_serializer("data", "eval_data")
    def _sources_by_name(self, sources: list[str | GivenRows]) -> list[str]:
        return [str(source) for source in sources]
