"""A row's images, from its column, its messages' parts and its marks, as parts of its messages.

A problem is raised as the rest of a sentence that starts with the row's place.
"""

import base64
import binascii
import mimetypes
import os
import re
from typing import Any
from urllib.parse import unquote, urlparse

from megarl.data.cell_decoding import decode_cell
from megarl.data.row_location import RowLocation
from megarl.errors import UsageError
from megarl.images import MARK, Source, encode, is_image

Message = dict[str, Any]
IMAGE_PARTS = ("image", "image_url", "input_image")
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40,}")  # PNG, JPEG, GIF and WebP


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def sources_in(value: Any) -> list[Source]:
    """Returns a cell's images. It holds one, a list of them, or none."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = decode_cell(value)
    return [source for item in (value if isinstance(value, list | tuple) else [value]) if (source := source_of(item))]


def holds_an_image(value: Any) -> bool:
    """Whether a cell of any column is an image, or the name or address of one."""
    if isinstance(value, dict | list | tuple):
        return any(map(holds_an_image, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return (mimetypes.guess_type(value.strip("[]'\" "))[0] or "").startswith("image/") or bool(_BASE64.match(value))
    return isinstance(value, bytes) or is_image(value)


def source_of(value: Any) -> Source | None:
    if isinstance(value, dict):  # a data set's image feature, a content part, or OpenAI's image_url
        names = ("bytes", "image", "image_url", "url", "path")
        if value.keys().isdisjoint((*names, "type")):
            raise UsageError(f"has an image with none of {', '.join(names)}. Give its path or its bytes.")
        return next(filter(None, (source_of(value.get(name)) for name in names)), None)
    if value is None or value != value:  # NaN is pandas' empty cell
        return None
    if is_image(value):
        return encode(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value) or None
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"has an image of type {type(value).__name__}. Give its path or its bytes.")
    return _from_text(os.fspath(value).strip())


def _from_text(text: str) -> Source | None:
    if text in ("", "null", "None"):
        return None
    if text.startswith("data:") or _BASE64.fullmatch(text):
        try:
            return base64.b64decode(text.rpartition(",")[2])
        except (binascii.Error, ValueError):
            raise UsageError("has an image whose base64 is broken. Encode it again.") from None
    if text.startswith("file://"):
        return unquote(urlparse(text).path)
    if re.match(r"\w+://", text):
        raise UsageError("gives an image as an address, and none is ever fetched. Download it, and give its path.")
    return text


def located(source: Source, place: RowLocation) -> Source:
    """Makes a path absolute, from the data file's folder or, for rows from no file, the working folder."""
    if isinstance(source, bytes):
        return source
    data = os.path.expanduser(place.name)
    folder = os.path.dirname(data) if os.path.isfile(data) else data if os.path.isdir(data) else ""
    return os.path.abspath(os.path.join(folder, os.path.expanduser(source)))


def placed(messages: list[Message], given: list[Source]) -> tuple[list[Message], list[Source]]:
    """Returns the messages with a bare part for each image, and the images. Unmarked ones lead the first user turn."""
    has_parts = any(isinstance(message["content"], list) for message in messages)
    if not has_parts and not given:
        return messages, []
    contents = [_parts(message["content"], with_marks=not has_parts) for message in messages]
    slots = [source_of(part) for content in contents for part in content if is_image_part(part)]
    if not slots:
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
        contents[first][:0] = [{"type": "image"} for _ in given]
        slots = [None] * len(given)
    if slots.count(None) != len(given):
        raise UsageError(f"marks {slots.count(None)} images in its prompt and has {len(given)}. Make them equal.")
    rest = iter(given)
    result = []
    for message, content in zip(messages, contents, strict=True):
        bare = [{"type": "image"} if is_image_part(part) else part for part in content]
        result.append(message | {"content": bare} if {"type": "image"} in bare else message)
    return result, [source or next(rest) for source in slots]


def embeds_images(messages: list[Message]) -> bool:
    """Whether a part holds an image or its path, and does not only mark the place of one."""
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    return any(source_of(part) for part in parts if is_image_part(part))


def _parts(content: str | list[Any], with_marks: bool) -> list[Any]:
    if isinstance(content, list):
        return list(content)
    pieces = re.split(f"({MARK})", content) if with_marks else [content]
    return [
        {"type": "image"} if piece == MARK and with_marks else {"type": "text", "text": piece}
        for piece in pieces
        if piece
    ]
