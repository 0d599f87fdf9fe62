"""Keeping the text of a control token, such as <|im_end|>, from becoming that token.

Transformers marks such text before the template runs, and encodes what is marked as ordinary text.
"""

import re
from collections.abc import Iterable
from typing import Any

from megarl.errors import UsageError, first_line

_PAIRED = ("think", "answer", "tool_call", "tool_response", "arg_key", "arg_value")
# These neither begin nor end a turn. Prompts name them on purpose, and templates look for them in a message.
TAGS = {f"<{slash}{name}>" for name in _PAIRED for slash in ("", "/")}
TAGS |= {"[THINK]", "[/THINK]", "/nothink", "<|think|>"}
# A reply may have its calls written out.
CALL_TOKENS = {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
_ALWAYS_CONTROLS = "<think></think><tool_call></tool_call>"
_NOTHING = re.compile("(?!)")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for these texts that prefers the longest, and matches nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or _NOTHING.pattern)


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that its chat template writes."""

    def __init__(self, tokenizer: Any, template_source: str) -> None:
        added = tokenizer.added_tokens_decoder.values()
        source = template_source + _ALWAYS_CONTROLS
        texts = {t.content for t in added if t.special or (t.content.strip() and t.content in source)}
        self.in_observation = any_of(texts)
        self.in_prompt = any_of(texts - TAGS)
        self.by_role = {"tool": self.in_observation, "assistant": any_of(texts - TAGS - CALL_TOKENS)}

    def mark_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return list(map(self._marked, messages))

    def _marked(self, message: dict[str, Any]) -> dict[str, Any]:
        """In a call's arguments, the tokens of a call are text too."""
        controls = self.by_role.get(message["role"], self.in_prompt)
        return {key: mark(value, self.in_prompt if key == "tool_calls" else controls) for key, value in message.items()}


def mark(value: Any, controls: re.Pattern[str]) -> Any:
    """Returns a copy with these tokens marked as text. Earlier marks stay, which Transformers would remove."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    def marked(item: Any) -> Any:
        if isinstance(item, dict):
            return {marked(key): marked(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [marked(inner) for inner in item]
        if isinstance(item, str):
            return controls.sub(lambda token: mark_control_tokens(token[0], controls), item)
        return item

    return marked(value)


def unmarked(text: str) -> str:
    from transformers.utils.chat_template_utils import mark_control_tokens

    return str(mark_control_tokens(text, _NOTHING))


def any_unmarked(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for these control tokens, wherever they are not marked as text."""
    opening_mark = mark("a", re.compile("a")).partition("a")[0]
    return re.compile(f"(?<!{opening_mark})(?:{any_of(texts).pattern})")


def has_marks(text: str) -> bool:
    return unmarked(text) != text


def encode_marked(tokenizer: Any, text: str) -> list[int]:
    """Returns the ids, with marked tokens encoded as text. An error is to follow the row's location."""
    from transformers.utils.chat_template_utils import encode_marked_chat

    try:
        return encode_marked_chat(tokenizer, text)
    except ValueError as error:
        raise UsageError(f"cannot be kept apart from the control tokens: {first_line(error)}") from None
