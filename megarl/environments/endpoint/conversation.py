"""Put a request's messages, calls and images into the form that chat templates take."""

import base64
from typing import Any

from megarl.environments.endpoint.fields import Fields, parse_json
from megarl.environments.endpoint.records import Message

Part = dict[str, Any]
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


class Conversation:
    """The messages so far. An image's part is bare, and its content is in `images`."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.images: list[bytes] = []

    def extend(self, other: "Conversation") -> None:
        self.messages += other.messages
        self.images += other.images

    def read_role(self, fields: Fields, *allowed: str) -> str:
        fields.require("role", str)
        role = fields.one_of("role", *allowed)
        return "system" if role == "developer" else role

    def read_content(self, fields: Fields, name: str) -> str | list[Part]:
        """Returns a field's text, or its parts if one is an image."""
        if isinstance(content := fields.get(name, str, list, default=""), str):
            return content
        return joined([self.read_part(part) for part in fields.items(name)])

    def read_part(self, part: Fields) -> Part:
        """Returns a text or an image, as any of the three APIs writes it."""
        part.accept(*_CACHE_HINTS, "logprobs")
        kind = part.one_of("type", *_TEXT_PARTS, *_IMAGE_PARTS, advice="The model reads only text and images.")
        if kind in _TEXT_PARTS:
            return {"type": "text", "text": part.require("text", str)}
        self.images.append(_anthropic_image(part.child("source")) if kind == "image" else _openai_image(part))
        return {"type": "image"}

    def add_to_reply(self, content: str | list[Part], calls: list[dict[str, Any]]) -> None:
        """Adds to the assistant's last message if none follows it, since an API may give one reply as several items."""
        reply: Message = {"role": "assistant", "content": ""}
        if self.messages and self.messages[-1]["role"] == "assistant":
            reply = self.messages.pop()
        reply = reply | {"content": joined([*_as_parts(reply["content"]), *_as_parts(content)])}
        if calls := [*reply.get("tool_calls", ()), *calls]:
            reply["tool_calls"] = calls
        self.messages.append(reply)


def joined(parts: list[Part]) -> str | list[Part]:
    return parts if {"type": "image"} in parts else "".join(part["text"] for part in parts)


def _as_parts(content: str | list[Part]) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def read_call(call_id: str, function: Fields, arguments_name: str) -> dict[str, Any]:
    """Returns an earlier call, with its arguments as an object."""
    arguments = function.get(arguments_name, str, dict, default={})
    if isinstance(arguments, str):
        arguments = parse_json(arguments or "{}", function.path_of(arguments_name))
    function.accept("parsed_arguments")
    plain = {"name": function.require("name", str), "arguments": arguments}
    return {"id": call_id, "type": "function", "function": plain}


def _openai_image(part: Fields) -> bytes:
    is_nested = isinstance(part.get("image_url", str, dict), dict)
    image, name = (part.child("image_url"), "url") if is_nested else (part, "image_url")
    if image.get("detail", str, default="auto") != "auto":
        image.warn("detail", ["detail"], "An image's size is the run's: see --max-pixels.")
    header, _, data = image.get(name, str, default="").partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise image.error(name, "must be a data URL such as data:image/png;base64,... No address or file is fetched.")
    return _decoded(data, image, name)


def _anthropic_image(source: Fields) -> bytes:
    source.one_of("type", "base64", advice="No address or file is fetched.")
    source.accept("media_type")  # the content tells
    return _decoded(source.require("data", str), source, "data")


def _decoded(data: str, fields: Fields, name: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise fields.error(name, "has broken base64. Encode the image again.") from None
