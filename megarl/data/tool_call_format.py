"""Which format of tool calls a chat template writes."""

import re
from typing import Any

from megarl.data.chat_template import Template
from megarl.errors import UsageError
from megarl.families.call_formats import FORMATS, NAMES, USUAL
from megarl.families.harmony_calls import HARMONY
from megarl.families.tool_call_parsers import Call, Format

_BEFORE, _AFTER = "megarlbefore", "megarlafter"


def format_of(template: Template, end_texts: list[str]) -> Format:
    """Returns the format that reads back a call as the template writes it. `end_texts` end a turn."""
    if template.is_harmony:
        return HARMONY
    probe = Call(_AFTER, {"text": "a b"})
    chat: list[dict[str, Any]] = [
        {"role": "user", "content": _BEFORE},
        {"role": "assistant", "content": "", "tool_calls": [probe.plain(0)]},
        {"role": "tool", "name": probe.name, "tool_call_id": probe.plain(0)["id"], "content": "result"},
    ]
    try:
        written = template.render(chat).partition(_BEFORE)[2]
    except UsageError as error:
        raise UsageError(f"A tool call with its result {error}") from None
    if _AFTER not in written and "<tool_call>" in template.source:  # it describes the format, but writes only content
        return USUAL
    head, name, tail = written.partition(_AFTER)
    tail = re.split("|".join(map(re.escape, end_texts)) or r"\Z", tail)[0]
    # A call may have no opener, and then begins where the reply does.
    replies = [head + name + tail, head[head.rfind("{") :] + name + tail]
    for reply in replies:
        for candidate in FORMATS:
            if candidate.read(reply, [])[1] == [probe]:
                return candidate
    raise UsageError(
        f"The chat template writes tool calls in none of the formats of {NAMES}. Give "
        "--chat-template a file that does, or read the calls yourself in the `step` of an --environment."
    )
