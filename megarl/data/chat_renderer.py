"""Rendering whole conversations, with their thinking in the form that the chat template reads."""

import re
from functools import cached_property
from typing import Any

from megarl.data.chat_template import Template
from megarl.data.conversations import LEFT_OUT, THINKING, THINKING_KEYS
from megarl.data.messages import ROLES, Message
from megarl.errors import UsageError

PROBE = "megarlprobe"
OPEN_THINKING = "<think>"
CLOSE_THINKING = "</think>"
THINKING_ON = {"enable_thinking": True, "thinking": True}  # the names under which templates have this switch
_AS_PART = "part"
_PRINTED_PART = re.compile(r"""["']thinking["']:""")  # some templates write out a part that they do not know
_QUESTION = {"role": "user", "content": "a"}


def split_thinking(message: Message) -> tuple[str, Any]:
    """Returns a reply's thinking, from its key or from the tags in its text, and the rest of its content."""
    content = message["content"]
    if THINKING in message or not isinstance(content, str) or CLOSE_THINKING not in content:
        return message.get(THINKING, ""), content
    thinking, _, rest = content.partition(CLOSE_THINKING)
    return thinking.lstrip().removeprefix(OPEN_THINKING).strip("\n"), rest.lstrip("\n")


class ChatRenderer:
    def __init__(self, template: Template) -> None:
        self.template = template

    def prepared(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """Returns the messages and variables for `render`. An error is to follow the row's location."""
        if self.template.plain:
            return messages, variables
        return self.template.prepared([self._adapted(message) for message in messages], variables)

    def render(self, prepared: list[Message], variables: dict[str, Any], *, generation_prompt: bool) -> str:
        if not self.template.plain:
            return self.template.render_prepared(prepared, variables, add_generation_prompt=generation_prompt)
        if generation_prompt or len(prepared) == 1 or prepared[-1]["role"] != "assistant":
            return self.template.render(prepared)
        return self.template.render(prepared[:-1]) + self.template.render(prepared[-1:])  # a reply continues its prompt

    def text_of(self, messages: list[Message], variables: dict[str, Any], *, generation_prompt: bool = False) -> str:
        """Prepares and renders in one call."""
        return self.render(*self.prepared(messages, variables), generation_prompt=generation_prompt)

    def _adapted(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if key != LEFT_OUT}
        role = message["role"]
        if role not in ROLES and not any(f"{quote}{role}{quote}" in self.template.source for quote in "'\""):
            raise UsageError(
                f"has a message with the role {role!r:.40}, which the chat template does not know. "
                "Use system, user, assistant or tool."
            )
        if role != "assistant":
            return message
        thinking, rest = split_thinking(message)
        if thinking and self._thinking_key and (THINKING in message or not self._reads_thinking_tags):
            message.pop(THINKING, None)
            message |= _with_thinking(self._thinking_key, thinking, rest)
        return message

    def _probe(self, reply: Message) -> str:
        chat = [_QUESTION, {"role": "assistant"} | reply]
        try:
            prepared = self.template.prepared(chat, self.template.variables | THINKING_ON)
            return self.render(*prepared, generation_prompt=False)
        except UsageError:
            return ""

    @cached_property
    def _thinking_key(self) -> str:
        """The key from which the template reads a reply's thinking, `_AS_PART`, or "" if it reads none."""
        for key in (*THINKING_KEYS, _AS_PART):
            text = self._probe(_with_thinking(key, PROBE, "b"))
            if PROBE in text and not _PRINTED_PART.search(text):
                return key
        return ""

    @cached_property
    def _reads_thinking_tags(self) -> bool:
        """Whether thinking between tags in a reply's text is rendered like thinking under its key."""
        tagged = self._probe({"content": f"{OPEN_THINKING}\n{PROBE}\n{CLOSE_THINKING}\n\nb"})
        return tagged == self._probe(_with_thinking(self._thinking_key, PROBE, "b"))


def _with_thinking(key: str, thinking: str, content: Any) -> Message:
    if key != _AS_PART:
        return {key: thinking, "content": content}
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {"content": [{"type": "thinking", "thinking": thinking}, *parts]}
