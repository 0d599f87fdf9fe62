"""The tokens around the turns of an episode. They are the template's own, and what was sampled is never encoded."""

from functools import cached_property
from typing import Any, NamedTuple

from megarl.data import control_tokens
from megarl.data.chat_template import Content, Schema, Template
from megarl.data.conversations import THINKING
from megarl.data.messages import Message
from megarl.data.tool_call_format import format_of
from megarl.errors import UsageError
from megarl.families import harmony, thought_channel
from megarl.families.harmony_calls import HARMONY
from megarl.families.tool_call_parsers import Call, Format

_REPLY = "megarlreply"
_NEXT = "megarlnext"


class Reply(NamedTuple):
    text: str  # for an environment or an agent to read, with its calls written out
    message: Message  # without its calls, which stay in its content if one is malformed
    calls: list[Call]


class MultiTurnTokenizer:
    def __init__(self, template: Template, end_tokens: list[int]) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        self.end_tokens = end_tokens
        self.known_ids = len(self.tokenizer)
        added = self.tokenizer.added_tokens_decoder
        self.end_texts = [added[number].content for number in end_tokens if number in added]
        self.ends = control_tokens.any_of(self.end_texts)
        self.channels = harmony.ChannelReader(self.tokenizer, self.decode)
        self.thoughts = thought_channel.ThoughtReader(self.tokenizer, self.decode)

    @cached_property
    def call_format(self) -> Format:
        return format_of(self.template, self.end_texts)

    @cached_property
    def closes_replies(self) -> bool:
        """Whether the template has a token that closes a reply. Some end one by opening the next message."""
        content = [{"type": "text", "text": _REPLY}] if self.template.needs_parts else _REPLY
        text = self.template.render_finished([{"role": role, "content": content} for role in ("user", "assistant")])
        return bool(self.ends.search(text.rpartition(_REPLY)[2]))

    def text_of(self, turn: list[int]) -> str:
        """Decodes a turn, with tags such as <think> and without the token that ended it."""
        return self.decode(turn[:-1] if turn and turn[-1] in self.end_tokens else turn)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode([i for i in ids if i < self.known_ids], clean_up_tokenization_spaces=False)

    def reply(self, prompt: list[int], turn: list[int], text: str, tools: list[Schema]) -> Reply:
        """Reads a turn, as far as `text` has it decoded. Thinking that has a channel of its own is not in the text."""
        if not (found := self.channels.turn(prompt, turn, len(text))):
            is_open = self.thoughts.is_open(prompt)
            thinking, text = ("", text) if self.thoughts.opener is None else thought_channel.split_text(text, is_open)
            words, calls = self.read([] if is_open else prompt, text, [] if self.template.is_harmony else tools)
            return Reply(
                text, {"role": "assistant", "content": words} | ({THINKING: thinking} if thinking else {}), calls
            )
        calls = HARMONY.calls_in(found, tools) if tools else []
        text = "\n".join(filter(None, [found.final, found.written_call]))
        message = {"role": "assistant", "content": found.final if calls and not calls[0].problem else text}
        return Reply(text, message | ({THINKING: found.thinking} if found.thinking else {}), calls)

    def read(self, prompt: list[int], text: str, tools: list[Schema]) -> tuple[str, list[Call]]:
        """Returns a turn's words and its calls. The end of its `prompt` may have opened the model's thinking."""
        if not tools:
            return text, []
        before = self.text_of(prompt[-12:]).rstrip()
        return self.call_format.read(text, tools, next(filter(before.endswith, self.call_format.thinking), ""))

    def as_text(self, value: Any) -> Any:
        """Marks the value so that `encode` keeps the text of any control token in it as text."""
        return control_tokens.mark(value, self.template.controls.in_observation)

    def encode(self, text: str) -> list[int]:
        return control_tokens.encode_marked(self.tokenizer, text)

    def prompt(self, content: Content, columns: dict[str, Any], **variables: Any) -> list[int]:
        """Returns a prompt's ids. `content` has been through `as_text` wherever it is not the user's own."""
        text = self.template.render(content, columns, **variables)
        ids = self.encode(text)
        return self.template.with_bos(ids) if self.template.plain or isinstance(content, str) else ids

    def between(self, last: int, following: list[Message], columns: dict[str, Any], **variables: Any) -> list[int]:
        """Returns the ids after a turn whose `last` token is given, up to the model's next turn.

        It is cut from the rendering of a made-up conversation, since a template may rewrite the real one's history.
        """
        following = self.as_text(following)
        if self.template.plain:
            return self.encode("".join(self.template.render([message]) for message in following))
        ids = self.encode(self._seam(following, columns, variables))
        if self.template.is_harmony and last in self.end_tokens:  # it stands for <|end|> too, which stops no turn
            return ids[1:]
        if last not in self.end_tokens or not ids or ids[0] not in self.end_tokens:
            return ids
        # An end token that was sampled stands for the template's, but not if either names the next role.
        names_a_role = not self.closes_replies or thought_channel.RESULT in self.decode([last, ids[0]])
        return ids if last != ids[0] and names_a_role else ids[1:]

    def _seam(self, following: list[Message], columns: dict[str, Any], variables: dict[str, Any]) -> str:
        def after(reply: Message, messages: list[Message]) -> str:
            text = self.template.render([{"role": "user", "content": "a"}, reply, *messages], columns, **variables)
            if _REPLY not in text:
                return ""
            return text.partition(_REPLY)[2]

        if results := [message for message in following if message["role"] == "tool"]:
            # Some templates take a result only after its call, and write the call's name or id with it.
            calls = [Call(result.get("name", "tool"), {}).plain(0) for result in results]
            calls[-1]["function"]["arguments"] = {"last": _REPLY}
            for call, result in zip(calls, results, strict=True):
                call["id"] = result.get("tool_call_id", call["id"])
            reply: Message = {"role": "assistant", "content": "", "tool_calls": calls}
            gap = after(reply, [message | {"content": _NEXT} for message in following]).partition(_NEXT)[0]
            if end := self.ends.search(gap):
                return after(reply, following)[end.start() :]
        if seam := after({"role": "assistant", "content": _REPLY}, following):
            return seam
        raise UsageError(
            "is refused, because the chat template leaves out earlier turns. Give --chat-template another."
        )
