"""Convert what the user's code returned into text, images and messages for the model."""

import json
from typing import Any

from megarl import images
from megarl.data.image_columns import is_image_part, source_of
from megarl.data.messages import ROLES
from megarl.environments.process_messages import Images, ObservedMessage
from megarl.errors import UsageError

_KEPT_KEYS = ("name", "tool_call_id", "tool_calls", "reasoning_content")


def read_messages(value: Any, limit: int) -> tuple[ObservedMessage, ...]:
    """Return the chat messages in what `reset` or `step` returned, if that is a message or a list of them."""
    given = list(value) if isinstance(value, list | tuple) else [value]
    given = [one.model_dump() if hasattr(one, "model_dump") and hasattr(one, "role") else one for one in given]
    if not any(map(_is_message, given)):
        return ()
    messages = []
    for message in given:
        if not _is_message(message) or not (role := ROLES.get(str(message["role"]).strip().lower())):
            raise ValueError(
                f"A list of messages has {message!r:.200}. Give each a content, and the role system, user, assistant "
                "or tool."
            )
        header = {"role": role} | {key: _plain(message[key]) for key in _KEPT_KEYS if message.get(key)}
        content = message.get("content")
        messages.append(ObservedMessage(header, *read_content("" if content is None else content, limit)))
    return tuple(messages)


def _plain(value: Any) -> Any:
    """Return the value in JSON's types, since the trainer may be unable to import a client library's classes."""
    return json.loads(
        json.dumps(value, default=lambda one: one.model_dump() if hasattr(one, "model_dump") else str(one))
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or "tool_calls" in value)


def read_content(value: Any, limit: int) -> tuple[str, Images]:
    """Return the text and images of any value, a Pillow image, or a list of content blocks, texts and images."""
    parts = value if isinstance(value, list) else [value]
    is_blocks = parts is value and all(isinstance(part, dict) and "type" in part for part in parts)
    if is_blocks and (kinds := {"video", "audio"} & {str(part["type"]) for part in parts}):
        raise ValueError(f"The model cannot be shown {kinds.pop()}, only text and images.")
    if not any(images.is_image(part) or (is_blocks and is_image_part(part)) for part in parts):
        is_text = is_blocks and parts and all(isinstance(part.get("text"), str) for part in parts)
        return as_text("".join(part["text"] for part in parts) if is_text else value, limit), ()
    text = ""
    found = []
    for part in parts:
        if not images.is_image(part) and not is_image_part(part):
            text += as_text(part.get("text", part) if isinstance(part, dict) else part, limit)
            continue
        try:
            found.append((len(text), images.content_of(source_of(part) or b"")))
            images.decode(found[-1][1])
        except UsageError as error:
            raise ValueError(f"The result {error}") from None
    return text, tuple(found)


def as_text(value: Any, limit: int) -> str:
    """Return the value as text that a tokenizer takes, with its middle cut if it is over the limit."""
    text = str(value)
    if len(text) > limit:
        note = f"\n[... cut from {len(text):,} characters ...]\n"
        kept = (limit - len(note)) // 2
        text = text[:kept] + note + text[-kept:]
    return text.encode(errors="replace").decode()
