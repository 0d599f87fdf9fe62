"""Chat messages in the one form that templates expect: a role in lower case, and text, or parts if one is an image."""

from typing import Any

from megarl.config.input_size_limits import MAX_ROW_DEPTH, limit_violation
from megarl.data.cell_decoding import decode_cell
from megarl.data.image_columns import is_image_part
from megarl.errors import PastLimit, UsageError
from megarl.images import with_marks

Message = dict[str, Any]
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "ai": "assistant", "bot": "assistant", "model": "assistant"}
_CALL = '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}'


def read_messages(column: str, value: Any) -> list[Message]:
    """Returns a column's messages as a prompt. An error is to follow the row's location."""
    messages = normalized_messages(column, value)
    if column == "messages" and messages[1:] and messages[-1]["role"] == "assistant":
        messages.pop()  # the reference reply, which ms-swift drops too
    empty = [message for message in messages if not with_marks(message["content"]).strip()]
    for message in empty:
        if len(empty) == len(messages) or not _may_be_empty(message, last=message is messages[-1]):
            raise UsageError(f"has an empty {message['role']:.40} message in its {column}. Fill it in or remove it.")
    return messages


def normalized_messages(column: str, value: Any) -> list[Message]:
    """Returns all of a column's messages, in the one form."""
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise UsageError(f'has a {column} that is neither text nor a list of {{"role": ..., "content": "text"}}.')
    return [_message(column, message) for message in value]


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _message(column: str, given: Message) -> Message:
    # A table gives every message the keys of all the others, as nulls, and templates test whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = ROLES.get(message["role"].strip().lower(), message["role"])
    if isinstance(message.setdefault("content", ""), list):
        parts = [p if is_image_part(p) else {"type": "text", "text": _text_of(column, p)} for p in message["content"]]
        parts = [{key: value for key, value in part.items() if value is not None} for part in parts]
        message["content"] = parts if any(map(is_image_part, parts)) else with_marks(parts)
    if calls := _decoded(message.pop("tool_calls", None)):
        if not isinstance(calls, list):
            raise UsageError(f"has tool_calls that are not a list in its {column}. Write each call as {_CALL}.")
        message["tool_calls"] = [_call(column, call) for call in calls]
    return message


def _call(column: str, given: Any) -> dict[str, Any]:
    """An earlier call in OpenAI's form, but with its arguments as an object. Logs hold them as JSON text."""
    given = _decoded(given)
    call = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    function = call.get("function") or {key: call.pop(key, None) for key in ("name", "arguments")}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f"has a tool call with no name in its {column}. Write it as {_CALL}.")
    arguments = _decoded(function.get("arguments"))
    if not isinstance(arguments, dict | None):
        raise UsageError(
            f"has a call of {function['name']:.80} in its {column} whose arguments, {arguments!r:.80}, are not a JSON "
            f"object. Write it as {_CALL}."
        )
    return {"type": "function"} | call | {"function": function | {"arguments": arguments or {}}}


def _decoded(value: Any) -> Any:
    """The value that a text spells, or None for an empty text."""
    if not isinstance(value, str):
        return value
    value = decode_cell(value) if value.strip() else None
    if broken := limit_violation(value, MAX_ROW_DEPTH):
        raise PastLimit(broken)
    return value


def _text_of(column: str, part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
    if kind not in ("text", "input_text", "output_text"):
        raise UsageError(
            f"has a part of type {kind!s:.40} in its {column}, and only text and images can be read. Remove it."
        )
    if not isinstance(part.get("text"), str):
        raise UsageError(f'has a part with no text in its {column}. Write it as {{"type": "text", "text": "..."}}.')
    return part["text"]


def _may_be_empty(message: Message, last: bool) -> bool:
    """An empty system message turns off a template's default one, and an empty last reply is one to continue."""
    if message["role"] == "assistant":
        return last or bool(message.get("tool_calls"))
    return message["role"] in ("system", "developer", "tool")
