"""Whole conversations in a cell, in OpenAI's or ShareGPT's form, with their thinking and the messages to leave out.

A problem is raised as the rest of a sentence that starts with the row's place.
"""

import re
from typing import Any

from megarl.config.input_size_limits import MAX_ROW_DEPTH, limit_violation
from megarl.data.cell_decoding import decode_cell
from megarl.data.messages import ROLES, Message, normalized_messages
from megarl.errors import PastLimit, UsageError
from megarl.families import harmony, thought_channel

THINKING = "reasoning_content"
THINKING_KEYS = (THINKING, "thinking", "reasoning")
LEFT_OUT = "left_out"  # the key of a message that is context only
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("observation", "tool_response", "function_response", "function")
_STARTS_AN_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_STARTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""", re.IGNORECASE)
_SWITCHES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def holds_messages(value: Any) -> bool:
    """Whether a cell is meant as messages: a list, one message, or their JSON. Other JSON is a text to train on."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _STARTS_AN_OBJECT.match(value) or not _NAMES_A_ROLE.search(value):
        return False
    decoded = decode_cell(value)
    if isinstance(decoded, str):
        return bool(_STARTS_MESSAGES.match(value))
    return all(map(_is_message, decoded if isinstance(decoded, list) else [decoded]))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return ("role" in value and ("content" in value or "tool_calls" in value)) or ("from" in value and "value" in value)


def read_conversation(column: str, value: Any, *, is_sampled: bool = False) -> list[Message]:
    """Returns a cell's messages, normalised. Thinking is under `THINKING`, and `LEFT_OUT` replaces a weight of 0.

    The channels of a reply that `is_sampled` were read from its ids, so any that its text still spells are text.
    """
    if isinstance(value, str):
        value = decode_cell(value)
        if isinstance(value, str):
            raise UsageError(
                f'has text that is not valid JSON in its {column}. Write it as [{{"role": "user", "content": ...}}].'
            )
        if broken := limit_violation(value, MAX_ROW_DEPTH):
            raise PastLimit(broken)
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = _with_calls_joined([_in_openai_form(column, message, is_sampled) for message in value])
        for number, message in enumerate(value, 1):
            if not isinstance(message.get("role"), str):
                raise UsageError(f'has no role in message {number} of its {column}. Give it one, such as "user".')
            if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
                raise UsageError(f"has no text as the content of message {number} of its {column}. Give it some.")
    return normalized_messages(column, value)


def _in_openai_form(column: str, given: Message, is_sampled: bool) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "function_call" in message and not message.get("tool_calls") and (call := message.pop("function_call")):
        message["tool_calls"] = [call]
    if message.get("channel") == "analysis":
        raise UsageError(
            f"has a message of the analysis channel in its {column}, which would be read as an answer. "
            'Make its text the "thinking" of the reply after it.'
        )
    if not is_sampled:
        message |= _from_channels(message)
    if thinking := _pop_thinking(column, message):
        message[THINKING] = thinking
        message.setdefault("content", "")
    switches = [_is_on(column, name, message.pop(name)) for name in ("weight", "loss") if name in message]
    if not all(switches):
        message[LEFT_OUT] = True
    return message


def _from_channels(message: Message) -> Message:
    """Returns the keys for a reply whose content has its channels written out, as saved samples have it."""
    content = message.get("content")
    is_reply = ROLES.get(str(message.get("role")).strip().lower()) == "assistant"
    if not is_reply or not isinstance(content, str):
        return {}
    if not (turn := harmony.turn_in(content)):
        thinking, rest = thought_channel.split_text(content)
        return {"content": rest} | ({THINKING: thinking} if thinking else {})
    keys: Message = {"content": turn.final} | ({THINKING: turn.thinking} if turn.thinking else {})
    if turn.call:
        name = turn.call.recipient.removeprefix(harmony.FUNCTIONS)
        keys["tool_calls"] = [{"type": "function", "function": {"name": name, "arguments": turn.call.text}}]
    return keys


def _pop_thinking(column: str, message: Message) -> str:
    """Removes a message's thinking, from a key or from parts of its content, and returns it."""
    found = [message.pop(key) for key in THINKING_KEYS if key in message]
    if isinstance(parts := message.get("content"), list):
        thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") == "thinking"]
        found += [part.get("thinking") or part.get("text") or "" for part in thoughts]
        message["content"] = [part for part in parts if part not in thoughts]
    if not all(isinstance(text, str) for text in found):
        raise UsageError(f"has thinking that is not text in its {column}. Give {THINKING} as text.")
    return "\n\n".join(dict.fromkeys(text for text in found if text.strip()))


def _is_on(column: str, name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text in ("", "nan"):  # a table's empty cell
        return True
    if text not in _SWITCHES:
        raise UsageError(
            f"has a message with {name} {value!r:.40} in its {column}. A message is trained whole or not at all: "
            "give weight 0 or 1, or loss false or true."
        )
    return _SWITCHES[text]


def _with_calls_joined(given: list[Message]) -> list[Message]:
    """Makes calls that are messages of their own part of the assistant's message, and gives them and results ids."""
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for message in given:
        role = str(message.get("role")).strip().lower()
        if role in _CALL_ROLES:
            calls = decode_cell(text) if isinstance(text := message.get("content"), str) else text
            if not messages or str(messages[-1].get("role")).lower() not in ("assistant", "gpt"):
                messages.append(message | {"role": "assistant", "content": ""})
                unanswered = []
            elif message.get(LEFT_OUT):
                messages[-1][LEFT_OUT] = True
            for call in calls if isinstance(calls, list) else [calls]:
                unanswered.append({"id": f"call{len(messages):03}{len(unanswered):02}"})
                unanswered[-1] |= call if isinstance(call, dict) else {}
                messages[-1]["tool_calls"] = [*(messages[-1].get("tool_calls") or ()), unanswered[-1]]
        elif role in _RESULT_ROLES:
            answered = {"tool_call_id": unanswered.pop(0)["id"]} if unanswered else {}
            messages.append(answered | message | {"role": "tool"})
        else:
            messages.append(message)
    return messages
