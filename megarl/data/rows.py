"""The row forms of TRL, verl, ms-swift, OpenRLHF and plain data sets, brought to one."""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

from megarl.config.data import DataSettings
from megarl.errors import UsageError, suggest

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "input")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "solution", "label", "ground_truth")
STRUCT_COLUMNS = ("reward_model", "extra_info")
_KNOWN = frozenset((*PROMPT_COLUMNS, *ANSWER_COLUMNS, *STRUCT_COLUMNS, "data_source"))
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class Row(NamedTuple):
    content: str | list[dict[str, Any]]
    answer: Any
    source: str
    columns: dict[str, Any]


def plain_name(column: str) -> str:
    return re.sub(r"[ -]", "_", column.strip().lower())


class RowReader:
    def __init__(self, settings: DataSettings) -> None:
        self.prompt_columns = (plain_name(settings.prompt_column),) if settings.prompt_column else PROMPT_COLUMNS
        answers = (plain_name(settings.answer_column),) if settings.answer_column else ANSWER_COLUMNS
        self.answer_columns = answers
        self.known = _KNOWN.union(self.prompt_columns, answers, (name.partition(".")[0] for name in answers))
        # Asking for a system prompt or a template says that the prompts are chats.
        self.text_is_chat = bool(settings.system_prompt) or settings.chat_template not in ("auto", "none")
        self.aliases: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def read(self, row: Any) -> Row:
        """A problem is raised as the rest of a sentence that starts with the row's place."""
        if not isinstance(row, dict):
            raise UsageError(f"is not an object with a column such as {self.prompt_columns[0]}.")
        names = tuple(row)
        if names not in self.aliases:
            plain = ((name, plain_name(name)) for name in names)
            self.aliases[names] = [(name, alias) for name, alias in plain if alias in self.known and alias not in row]
        for name, alias in self.aliases[names]:
            row[alias] = row[name]
        for name in STRUCT_COLUMNS:
            if isinstance(row.get(name), str):
                row[name] = decode_cell(row[name])
        for column in self.prompt_columns:
            if value := row.get(column):
                return Row(self._content(column, value), self._answer(row), str(row.get("data_source") or ""), row)
        if empty := [column for column in self.prompt_columns if column in row]:
            raise UsageError(f"has an empty {empty[0]}. Fill it in or remove the row.")
        near = next(filter(None, (suggest(column, names) for column in self.prompt_columns)), "")
        raise UsageError(
            f"has no column {' or '.join(self.prompt_columns)}; it has {', '.join(names) or 'none'}.{near} "
            "Name yours with --prompt-column."
        )

    def _content(self, column: str, value: Any) -> str | list[dict[str, Any]]:
        content = self._text_or_chat(column, value)
        for text in [content] if isinstance(content, str) else [message["content"] for message in content]:
            if not text.isascii() and _HALF_CHARACTER.search(text):
                raise UsageError(f"has half of a character (a lone surrogate) in its {column}. Remove it.")
        return content

    def _text_or_chat(self, column: str, value: Any) -> str | list[dict[str, Any]]:
        if isinstance(value, str):
            if value.isspace():
                raise UsageError(f"has an empty {column}. Fill it in or remove the row.")
            if not _LOOKS_LIKE_MESSAGES.match(value):
                return value if column == "prompt" and not self.text_is_chat else [{"role": "user", "content": value}]
            value = decode_cell(value)
        if not isinstance(value, list) or not all(map(_is_message, value)):
            raise UsageError(f'has a {column} that is neither text nor a list of {{"role": ..., "content": "text"}}.')
        if column == "messages" and value[1:] and value[-1]["role"] == "assistant":
            return value[:-1]  # the reference reply, which ms-swift drops too
        return value

    def _answer(self, row: dict[str, Any]) -> Any:
        for column in self.answer_columns:
            value = row.get(column)
            if value is None and "." in column:
                outer, _, inner = column.partition(".")
                value = row[outer].get(inner) if isinstance(row.get(outer), dict) else None
            if value is not None and value != "" and value == value:  # NaN is pandas' empty cell
                return value
        return None


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict) and isinstance(message.get("role"), str) and isinstance(message.get("content"), str)
    )


def decode_cell(text: str) -> Any:
    """A list or struct that was stored as JSON, or as Python prints it. Other text comes back as it is."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return parse(text)
    return text
