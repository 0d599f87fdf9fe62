"""The tokens that begin a tool call, for a request whose `tool_choice` demands one."""

import json
import re
from os.path import commonprefix
from typing import Any

from megarl.data.messages import Message
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.families import thought_channel
from megarl.families.tool_call_parsers import THINKING_TAGS, Call

_NAME = "megarlname"


def call_opening(
    chat_tokenizer: MultiTurnTokenizer,
    names: list[str],
    columns: dict[str, Any],
    variables: dict[str, Any],
    after_result: bool = False,
) -> list[int]:
    """Returns the ids with which every call to one of these tools begins, as the chat template writes it.

    Whole calls are encoded and compared, so that the opening does not end inside what would be one token.
    """
    texts = [_written(chat_tokenizer, arguments, columns, variables) for arguments in ({}, {"a": "b"})]
    if after_result and _opens_thought_after_result(chat_tokenizer, columns, variables):
        texts = [thought_channel.CLOSE + text for text in texts]
    calls = [text.replace(_NAME, chat_tokenizer.as_text(name)) for text in texts for name in names]
    return list(commonprefix([chat_tokenizer.encode(call) for call in calls]))  # noqa: RUF071 (not paths)


def _opens_thought_after_result(
    chat_tokenizer: MultiTurnTokenizer, columns: dict[str, Any], variables: dict[str, Any]
) -> bool:
    thoughts = chat_tokenizer.thoughts
    if thoughts.closer is None:
        return False
    result = {"role": "tool", "name": _NAME, "content": "a"}
    return thoughts.is_open(chat_tokenizer.between(thoughts.closer, [result], columns, **variables))


def _written(
    chat_tokenizer: MultiTurnTokenizer, arguments: dict[str, Any], columns: dict[str, Any], variables: dict[str, Any]
) -> str:
    """Returns the text from the end of a prompt through a reply that is one call."""
    template = chat_tokenizer.template
    call_format = chat_tokenizer.call_format
    call = Call(_NAME, arguments).plain(0)
    chat: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    variables = variables | {"tools": None}
    prompt = template.render(chat[:1], columns, **variables)
    whole = template.render_prepared(*template.prepared(chat, template.variables_for(chat, columns, **variables)))
    if _NAME in whole and whole.startswith(prompt):
        return whole.removeprefix(prompt)
    thinking_end = "".join(THINKING_TAGS[tag] for tag in call_format.thinking if prompt.rstrip().endswith(tag))
    if _NAME not in whole:  # the template only describes the usual format
        return f"{thinking_end}<tool_call>\n{json.dumps(call['function'])}\n</tool_call>"
    *_, opener = re.finditer(call_format.opener, whole.partition(_NAME)[0])
    return thinking_end + whole[opener.start() :]
