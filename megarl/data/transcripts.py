"""The transcripts of Anthropic's HH data: turns that begin with "Human:" or "Assistant:" after a blank line."""

import re
from itertools import batched
from os.path import commonprefix

from megarl.data.messages import Message
from megarl.images import with_marks

_REPLY = "\n\nAssistant:"
_START = re.compile(r"\s*Human:")
_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def transcript_prompt(chosen: str, rejected: str) -> str:
    """Returns all that two transcripts share before their last reply, or "" if they are not transcripts."""
    if not _START.match(chosen):
        return ""
    before, found, _ = commonprefix([chosen, rejected]).rpartition(_REPLY)  # noqa: RUF071 (not paths)
    return before + found


def transcript_messages(prompt: str) -> list[Message]:
    """Returns the messages of what `transcript_prompt` found. Neighbouring turns of one speaker become one."""
    messages: list[Message] = []
    for speaker, text in batched(_TURN.split(prompt.removesuffix(_REPLY))[1:], 2):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n\n{text.strip()}"
        else:
            messages.append({"role": role, "content": text.strip()})
    return messages


def as_transcript(messages: list[Message]) -> str:
    speakers = ("Assistant" if message["role"] == "assistant" else "Human" for message in messages)
    return "".join(f"\n\n{name}: {with_marks(m['content'])}" for name, m in zip(speakers, messages, strict=True))
