"""The row forms of TRL, verl, ms-swift, OpenRLHF, Alpaca and plain data sets, brought to one."""

import json
import re
from typing import Any, NamedTuple

from megarl.config.data import DataSettings
from megarl.config.input_size_limits import MAX_COLUMNS, MAX_ROW_DEPTH, TOO_MANY_COLUMNS, limit_violation
from megarl.data.cell_decoding import decode_cell, without_padding
from megarl.data.chat_template import TOOLS_COLUMN, VARIABLES_COLUMN, Content, row_tools, row_variables
from megarl.data.code_tests import TEST_COLUMNS, naming_the_function, read_tests
from megarl.data.columns import ANSWER_COLUMNS, IMAGE_COLUMNS, PROMPT_COLUMNS, Columns, plain_name
from megarl.data.image_columns import embeds_images, placed, sources_in
from megarl.data.messages import read_messages
from megarl.errors import PastLimit, UsageError
from megarl.images import MARK, Source, with_marks
from megarl.reward_types import last_user_message

# Training without what these hold would be training on other prompts, so a row that fills one is refused.
UNSUPPORTED_COLUMNS = ("videos", "audios")
MAYBE_UNSUPPORTED_COLUMNS = ("video", "audio")  # unless they hold plain text, such as a title
_MEDIA_FILE = re.compile(r"\.(mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)\s*$", re.IGNORECASE)
STRUCT_COLUMNS = ("reward_model", "extra_info", VARIABLES_COLUMN, TOOLS_COLUMN)
_KNOWN = frozenset(
    (*PROMPT_COLUMNS, *ANSWER_COLUMNS, *STRUCT_COLUMNS, *UNSUPPORTED_COLUMNS, *IMAGE_COLUMNS, "data_source")
)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_LOOKS_LIKE_TEXTS = re.compile(r"""\s*\[\s*["']""")


class Row(NamedTuple):
    content: Content
    answer: Any
    source: str
    columns: dict[str, Any]
    images: tuple[Source, ...] = ()
    teacher_content: Content | None = None  # if the row fills --teacher-prompt-column

    @property
    def has_mark(self) -> bool:
        texts = [self.content] if isinstance(self.content, str) else (m["content"] for m in self.content)
        return any(MARK in with_marks(text) for text in texts)


class RowReader:
    def __init__(self, settings: DataSettings) -> None:
        self.columns = Columns(settings)
        self.finds_prompt = not settings.prompt_column
        self.finds_answer = not settings.answer_column
        outer = (name.partition(".")[0] for name in self.columns.answers)
        self.known = _KNOWN.union(self.columns.starters, self.columns.answers, outer, self.columns.images, ["output"])
        self.known |= {self.columns.teacher_prompt} - {""}
        self.needs_tests = settings.rows_need_tests
        self.known |= set(TEST_COLUMNS if self.needs_tests else ())
        self.text_is_chat = settings.text_is_chat
        self.aliases: dict[tuple[str, ...], list[tuple[str, str]]] = {}  # by the names of a row's columns

    def _normalize(self, row: Any) -> tuple[str, ...]:
        """Decodes and checks, in place, the columns that all forms share. Returns the names that the row came with."""
        if not isinstance(row, dict):
            raise UsageError(f"is not an object with a column such as {self.columns.prompts[0]}.")
        names = tuple(row)
        for name, alias in self._aliases(names):
            row[alias] = row[name]
        for name in STRUCT_COLUMNS:
            if isinstance(row.get(name), str):
                row[name] = decode_cell(row[name])
        if broken := limit_violation(row, MAX_ROW_DEPTH):
            raise PastLimit(broken)
        row.update({name: without_padding(value) for name, value in row.items() if isinstance(value, list)})
        self._refuse_unsupported(row)
        row_variables(row)
        row_tools(row)
        return names

    def read(self, row: Any) -> Row:
        """Returns a row's prompt, answer and images. An error is to follow the row's location."""
        names = self._normalize(row)
        content: Content = [{"role": "user", "content": ""}]
        column = ""
        images = self._listed_images(row)
        if not self.columns.prompt_is_optional or any(map(row.get, self.columns.starters)):
            column, value = self._prompt(row, names)
            content = self._content(column, value)
        answer = self._answer(row, column)
        if self.needs_tests:
            content = _checked_for_code(content, row, answer)
        if isinstance(content, str) and images:
            content = [{"role": "user", "content": content}]
        if not isinstance(content, str):
            content, images = placed(content, images)
        read = Row(content, answer, str(row.get("data_source") or ""), row, tuple(images))
        return read._replace(teacher_content=self._teacher_content(read)) if self.columns.teacher_prompt else read

    def _listed_images(self, row: dict[str, Any]) -> list[Source]:
        return next(filter(None, (sources_in(row.get(name)) for name in self.columns.images)), list[Source]())

    def _teacher_content(self, row: Row) -> Content | None:
        """Returns the teacher's prompt with the row's images, or None. Text stays plain where the row's prompt is."""
        column = self.columns.teacher_prompt
        value = row.columns.get(column)
        if not _is_filled(value) or value == [] or (isinstance(value, str) and value.isspace()):
            return None
        content = self._content(column, value)
        if isinstance(value, str) and not _LOOKS_LIKE_MESSAGES.match(value):
            content = value if isinstance(row.content, str) else [{"role": "user", "content": value}]
        if isinstance(content, str):
            return content
        try:
            given = self._listed_images(row.columns) if embeds_images(content) else list(row.images)
            content, images = placed(content, given)
        except UsageError as error:
            raise type(error)(f"has a {column} that {error}") from None
        if tuple(images) != row.images:
            raise UsageError(f"has other images in its {column} than in its prompt. Give both the same.")
        return content

    def _aliases(self, names: tuple[str, ...]) -> list[tuple[str, str]]:
        """A known column in another spelling, such as `Ground Truth`, also gets its plain name."""
        if names not in self.aliases:
            if len(names) > MAX_COLUMNS:
                raise PastLimit(TOO_MANY_COLUMNS)
            if not all(isinstance(name, str) for name in names):
                raise UsageError("has a column whose name is not text. Rename it.")
            plain = ((name, plain_name(name)) for name in names)
            self.aliases[names] = [(name, alias) for name, alias in plain if alias in self.known and alias not in names]
        return self.aliases[names]

    def _refuse_unsupported(self, row: dict[str, Any]) -> None:
        for name in (*UNSUPPORTED_COLUMNS, *MAYBE_UNSUPPORTED_COLUMNS):
            if name in MAYBE_UNSUPPORTED_COLUMNS and not _is_media(row.get(name)):
                continue
            named_by_user = name in self.columns.prompts or name in self.columns.answers
            if name in row and not named_by_user and _holds_something(row[name]):
                raise UsageError(
                    f"fills the column {name}, and neither video nor audio can be given to the model. "
                    "Remove the column, or rename it if only a reward needs it."
                )

    def _prompt(self, row: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
        column = next((name for name in self.columns.prompts if row.get(name) and _is_filled(row[name])), None)
        if self.finds_prompt and column in (None, "input") and (joined := _instruction_with_input(row)):
            return "instruction", joined
        if column:
            return column, row[column]
        if empty := [name for name in self.columns.starters if name in row]:
            raise UsageError(f"has an empty {empty[0]}. Fill it in or remove the row.")
        raise UsageError(self.columns.no_prompt(names))

    def _content(self, column: str, value: Any) -> Content:
        content = self._text_or_chat(column, value)
        for text in [content] if isinstance(content, str) else map(_text_of, content):
            if not text.isascii() and _HALF_CHARACTER.search(text):
                raise UsageError(f"has half of a character (a lone surrogate) in its {column}. Remove it.")
        return content

    def _text_or_chat(self, column: str, value: Any) -> Content:
        if isinstance(value, str):
            if value.isspace():
                raise UsageError(f"has an empty {column}. Fill it in or remove the row.")
            if not _LOOKS_LIKE_MESSAGES.match(value):
                return value if column == "prompt" and not self.text_is_chat else [{"role": "user", "content": value}]
            value = decode_cell(value)
        return read_messages(column, value)

    def _answer(self, row: dict[str, Any], prompt_column: str) -> Any:
        columns: tuple[str, ...] = self.columns.answers
        if self.finds_answer and prompt_column == "instruction" and self.finds_prompt:
            columns += ("output",)
        for column in columns:
            if column == "solution" and self.finds_answer and isinstance(listed := _final_answer(row), list) and listed:
                return listed  # beside such a list, the solution is the working
            value = _final_answer(row) if column == "final_answer" else row.get(column)
            if value is None and "." in column:
                outer, _, inner = column.partition(".")
                value = row[outer].get(inner) if isinstance(row.get(outer), dict) else None
            if _is_filled(value):
                return value
        return None


def _checked_for_code(content: Content, row: dict[str, Any], answer: Any) -> Content:
    """Refuses a row with no usable tests. Returns its prompt, naming the tested function if it is one message."""
    text = last_user_message(content)
    tests = read_tests(row, answer, text)
    if isinstance(content, str):
        return naming_the_function(text, tests)
    if content == [{"role": "user", "content": text}]:
        return [{"role": "user", "content": naming_the_function(text, tests)}]
    return content


def _text_of(message: dict[str, Any]) -> str:
    calls = (
        json.dumps(message["tool_calls"], ensure_ascii=False, default=str, skipkeys=True)
        if "tool_calls" in message
        else ""
    )
    return with_marks(message["content"]) + calls


def _is_filled(value: Any) -> bool:
    return value is not None and value != "" and value == value  # NaN is pandas' empty cell


def _is_media(value: Any) -> bool:
    return isinstance(value, bytes | dict | list) or (isinstance(value, str) and bool(_MEDIA_FILE.search(value)))


def _holds_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, list):
        return any(map(_is_filled, value))
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}", "null", "None")
    return _is_filled(value)


def _instruction_with_input(row: dict[str, Any]) -> str:
    """Alpaca's prompt, or nothing if the row is of another form."""
    instruction = row.get("instruction")
    given = row.get("input")
    if not isinstance(instruction, str) or not instruction.strip():
        return ""
    if not _is_filled(given) or not str(given).strip():
        return instruction
    if _LOOKS_LIKE_MESSAGES.match(str(given)):  # a whole chat, as OpenRLHF's input may be
        return ""
    return f"{instruction}\n\n{given}"


def _final_answer(row: dict[str, Any]) -> Any:
    value = row.get("final_answer")
    if isinstance(value, str) and _LOOKS_LIKE_TEXTS.match(value):  # a list in a CSV cell; [1, 2] may be an interval
        return decode_cell(value)
    return None if value == [] else value
