"""An assistant's turn as two texts: the context that serving shows the model, and what the model then writes.

A problem is raised as the rest of a sentence that starts with the row's place.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from megarl.data.chat_renderer import CLOSE_THINKING, OPEN_THINKING, PROBE, ChatRenderer, split_thinking
from megarl.data.chat_template import Template
from megarl.data.control_tokens import any_unmarked, mark, unmarked
from megarl.data.conversations import THINKING
from megarl.data.end_of_turn import end_of_turn, turn_separator
from megarl.data.messages import Message
from megarl.errors import UsageError
from megarl.families import harmony, thought_channel
from megarl.images import with_marks

_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


class ThinkingRefused(UsageError):
    """The template cannot show a turn's thinking with the variables that it was given."""


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    prepared: list[Message]
    prepared_variables: dict[str, Any]


class Turn(NamedTuple):
    context: str
    reply: str  # up to and with its end token
    rendered_reply: str  # up to the end of the template's text for a conversation that stops here


class TurnFinder:
    def __init__(self, template: Template, end_tokens: list[int]) -> None:
        self.template = template
        self.renderer = ChatRenderer(template)
        tokenizer = template.tokenizer
        tokens = {*end_tokens, tokenizer.eos_token_id, end_of_turn(template, "user"), end_of_turn(template, "tool")}
        texts = (tokenizer.convert_ids_to_tokens(token) for token in tokens if token is not None)
        self.end_texts = [text for text in texts if text]  # a config may declare an id that the tokenizer lacks
        self.ends = any_unmarked(self.end_texts)
        if template.is_harmony:  # thinking and the call after it are one turn
            self.ends = re.compile(f"{self.ends.pattern}(?!{re.escape(harmony.NEXT_OF_TURN)})")
        self._final_end = re.compile(rf"({self.ends.pattern})\s*\Z")

    def conversation(self, messages: list[Message], variables: dict[str, Any]) -> Conversation:
        return Conversation(messages, variables, *self.renderer.prepared(messages, variables))

    def context(self, chat: Conversation, at: int) -> str:
        """Returns the text that serving shows the model before message `at`."""
        return self.renderer.render(chat.prepared[:at], chat.prepared_variables, generation_prompt=True)

    def turn(self, chat: Conversation, at: int) -> Turn:
        """Returns the turn of message `at`, which is the assistant's. Raises if the template drops a part of it."""
        context = self.context(chat, at)
        finished = self.renderer.render(chat.prepared[: at + 1], chat.prepared_variables, generation_prompt=False)
        opening, reply = ("", finished[len(context) :]) if finished.startswith(context) else self.rest(chat, at, at + 1)
        if not opening and context.rstrip().endswith(OPEN_THINKING):  # some open it in a finished turn too
            opening = OPEN_THINKING
            if reply.lstrip().startswith(OPEN_THINKING):
                reply = reply.lstrip().removeprefix(OPEN_THINKING).lstrip()
        thinking, _ = split_thinking(chat.messages[at])
        if opening.rstrip().endswith(OPEN_THINKING):
            # The generation prompt opens the thinking, so the model must write and close it, even if the template
            # leaves it out of a finished turn.
            thought = mark(thinking, self.template.controls.by_role["assistant"])
            if CLOSE_THINKING not in reply:
                reply = f"{thought}\n{CLOSE_THINKING}\n\n{reply.lstrip()}"
            elif reply.startswith(CLOSE_THINKING):
                reply = thought + reply
        elif opening.endswith(thought_channel.OPENING) and not thinking.strip():
            reply = thought_channel.CLOSE + reply
        elif thinking.strip() and (opening.strip() or self._has_thinking_off(context)):
            raise ThinkingRefused(
                f"has thinking in message {at + 1}, but the chat template's generation prompt leaves no room for it. "
                "Turn thinking on in --chat-template-kwargs or the row's chat_template_kwargs, or remove it."
            )
        self._check_parts(chat, at, reply)
        return Turn(context, self._ended(reply, chat, at), reply)

    def _has_thinking_off(self, context: str) -> bool:
        """Whether a context lacks the token that turns thinking on, for a template that has one."""
        return thought_channel.is_written_by(self.template.source) and thought_channel.THINKING_ON not in context

    def rest(self, chat: Conversation, at: int, stop: int, generation_prompt: bool = False) -> tuple[str, str]:
        """Returns what only the generation prompt writes before message `at`, and the text from there to `stop`.

        The two renderings may differ anywhere, so they are aligned at a probe at the end of the message before.
        """
        before = chat.messages[at - 1]
        content = before["content"]
        probed = content + PROBE if isinstance(content, str) else [*content, {"type": "text", "text": PROBE}]
        messages = [*chat.messages[: at - 1], before | {"content": probed}, *chat.messages[at:stop]]
        context = self.renderer.text_of(messages[:at], chat.variables, generation_prompt=True)
        finished = self.renderer.text_of(messages, chat.variables, generation_prompt=generation_prompt)
        if PROBE not in context or PROBE not in finished:
            raise _dropped(f"the {before['role']} message {at}")
        context = context.rpartition(PROBE)[2]
        finished = finished.rpartition(PROBE)[2]
        shared = commonprefix([context, finished])  # noqa: RUF071 (not paths)
        if shared != context:
            shared = _UNFINISHED_TAG.sub("", shared)
        return context[len(shared) :], finished[len(shared) :]

    def _check_parts(self, chat: Conversation, at: int, reply: str) -> None:
        """Raises if the reply lacks a part of the message. A part that the template rewrites is found by a probe."""
        message = chat.messages[at]
        if isinstance(message["content"], list):
            raise UsageError(f"has an image in message {at + 1}, a reply to be trained. Move it, or give it weight 0.")
        text = unmarked(reply)
        for name, part, probed in _parts(message):
            if part.strip() in text and (name != "a tool call" or text.count(part) >= _calls_of(message, part)):
                continue
            if PROBE not in self.renderer.text_of([*chat.messages[:at], probed], chat.variables):
                if name == "the thinking":
                    raise ThinkingRefused(
                        f"has thinking in message {at + 1}, which the chat template drops. Remove it, write it into "
                        "the message's content, or give --chat-template a file that shows it."
                    )
                raise _dropped(f"{name} of message {at + 1}")

    def _ended(self, reply: str, chat: Conversation, at: int) -> str:
        """Returns the reply up to its end token. If the template writes none, one is added."""
        if found := self._final_end.search(reply.removesuffix(self._after_end)):
            return reply[: found.end(1)]
        following = chat.messages[at + 1]["role"] if at + 1 < len(chat.messages) else ""
        is_call = bool(chat.messages[at].get("tool_calls")) and following != "user"
        opener = self._openers["tool" if is_call or following == "tool" else "user"]
        return reply + (opener or end_text(self.template))

    @cached_property
    def _after_end(self) -> str:
        """What the template writes after the end token of a conversation's last reply."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": PROBE}]
        try:
            closing = self.renderer.text_of(chat, self.template.variables).rpartition(PROBE)[2]
        except UsageError:  # it needs more than these two messages
            return ""
        # Several tokens may end every turn, and one more the whole conversation.
        between = turn_separator(self.template)
        stops = [found.end() for found in self.ends.finditer(closing)] or [len(closing)]
        return closing[max(stop for stop in stops if stop == stops[0] or between.startswith(closing[:stop])) :]

    @cached_property
    def _openers(self) -> dict[str, str]:
        """By the next message's role, the token that ends a turn where the template ends one by opening the next."""
        tokens = {role: end_of_turn(self.template, role) for role in ("user", "tool")}
        name = self.template.tokenizer.convert_ids_to_tokens
        return {role: "" if token is None else name(token) for role, token in tokens.items()}


def end_text(template: Template) -> str:
    """Returns the text of the token that ends plain text."""
    if not template.tokenizer.eos_token:
        raise UsageError("needs an end token, and the tokenizer has none. Set eos_token in its tokenizer_config.json.")
    return str(template.tokenizer.eos_token)


def _parts(message: Message) -> Iterator[tuple[str, str, Message]]:
    """Yields each part of a reply: its name, its text, and the message with a probe in its place."""
    thinking, content = split_thinking(message)
    is_tagged = content != message["content"]
    before = message["content"].removesuffix(content) if is_tagged else ""
    yield "the text", with_marks(content), message | {"content": before + PROBE}
    tagged = {"content": f"{OPEN_THINKING}{PROBE}{CLOSE_THINKING}{content}"}
    yield "the thinking", thinking, message | (tagged if is_tagged else {THINKING: PROBE})
    calls = message.get("tool_calls", [])
    for at, call in enumerate(calls):
        function = call["function"]
        changes: list[tuple[str, str, Message]] = [("a tool call", function["name"], {"name": PROBE})]
        changes += [("an argument", str(name), {"arguments": {PROBE: 1}}) for name in function["arguments"]]
        for name, text, change in changes:
            probed = [*calls[:at], call | {"function": function | change}, *calls[at + 1 :]]
            yield name, text, message | {"tool_calls": probed}


def _calls_of(message: Message, name: str) -> int:
    return sum(call["function"]["name"] == name for call in message["tool_calls"])


def _dropped(part: str) -> UsageError:
    return UsageError(
        f"cannot be trained, because the chat template drops {part}. "
        "Remove that, or give --chat-template a file that shows it."
    )
