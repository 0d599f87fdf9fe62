"""Messages that a chat template would silently leave out: each is put in a form that it shows, or refused.

A problem is raised as the rest of a sentence that starts with the row's place.
"""

from collections.abc import Callable
from typing import Any

from megarl.data.messages import Message
from megarl.errors import UsageError
from megarl.images import with_marks

INSTRUCTION_ROLES = ("system", "developer")
_PROBE = "megarlprobe"
_QUESTION = {"role": "user", "content": "a"}
_REPLY = {"role": "assistant", "content": "b"}
_SYSTEM = {"role": "system", "content": "c"}


class DroppedMessages:
    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        """`render` gives the template's text for a conversation, or "" if the template refuses it."""
        self.render = render
        self.rendered: dict[tuple[str, ...], str] = {}  # by its roles, which tell the probes apart

    def kept(self, chat: list[Message]) -> list[Message]:
        """Returns the chat in a form of which the template shows every message and call."""
        if any(m["role"] == "developer" for m in chat) and not self._shows(_probe("developer"), _QUESTION):
            chat = [m | {"role": "system"} if m["role"] == "developer" else m for m in chat]
        given = len(chat)
        while _starts_with_two_instructions(chat) and not self._shows(_SYSTEM, _probe(chat[1]["role"]), _QUESTION):
            chat = [chat[0] | {"content": _joined(chat[0]["content"], chat[1]["content"])}, *chat[2:]]
        for number, message in enumerate(chat[1:], 2 + given - len(chat)):
            role = message["role"]
            is_other = role not in ("user", "assistant", "tool") and with_marks(message["content"]).strip()
            if is_other and self._drops(_QUESTION, _REPLY, _probe(role), _QUESTION):
                raise UsageError(
                    f"has the role {role!r:.40} in message {number}, where the chat template drops it. "
                    "Move its text into the first message or a user's, or give --chat-template another."
                )
            if len(message.get("tool_calls") or ()) > 1 and self._drops(_QUESTION, _calling("a", _PROBE)):
                raise UsageError(
                    f"is refused, because the chat template drops a tool call of message {number}. "
                    "Give each call a message of its own, before its result."
                )
        return chat

    def with_lone_results_shown(self, chat: list[Message]) -> list[Message]:
        """A malformed call stays text, so its error follows no call. Some templates show that only as a user's."""
        shown: list[Message] = []
        follows_a_call = False
        for message in chat:
            if message["role"] != "tool":
                follows_a_call = bool(message.get("tool_calls"))
            elif not follows_a_call and not self._shows(_QUESTION, _REPLY, message | {"content": _PROBE}):
                shown.append({"role": "user", "content": message["content"]})
                continue
            shown.append(message)
        return shown

    def _shows(self, *chat: Message) -> bool:
        return _PROBE in self._text(chat)

    def _drops(self, *chat: Message) -> bool:
        """A template that refuses the probe will give its own reason for the real chat."""
        return bool(self._text(chat)) and not self._shows(*chat)

    def _text(self, chat: tuple[Message, ...]) -> str:
        key = tuple(message["role"] for message in chat)
        if key not in self.rendered:
            self.rendered[key] = self.render(list(chat))
        return self.rendered[key]


def _probe(role: str) -> Message:
    return {"role": role, "content": _PROBE}


def _calling(*names: str) -> Message:
    calls = [{"id": "call00000", "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _starts_with_two_instructions(chat: list[Message]) -> bool:
    return len(chat) > 1 and all(message["role"] in INSTRUCTION_ROLES for message in chat[:2])


def _joined(first: Any, second: Any) -> Any:
    """Returns one content, which is text if both are, and one part if both are parts of text alone."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    parts = [part for one in (first, "\n\n", second) for part in ([_part(one)] if isinstance(one, str) else one)]
    return [_part(with_marks(parts))] if all("text" in part for part in parts) else parts


def _part(text: str) -> Message:
    return {"type": "text", "text": text}
