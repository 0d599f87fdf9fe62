"""A row's images, in the form in which an agent can send them to its endpoint."""

import base64
import io
from typing import Any

from megarl import images
from megarl.trajectories import Prompt


def image_columns(prompt: Prompt) -> dict[str, Any]:
    """Returns the columns `images`, as data URLs, and `prompt`, as chat messages that hold them, if it has any."""
    if not prompt.images or isinstance(prompt.content, str):
        return {}
    urls = [_data_url(images.content_of(image.source)) for image in prompt.images]
    left = list(urls)
    messages = []
    for message in reversed(prompt.content):  # a truncated prompt has lost its first images
        if isinstance(message["content"], list):
            parts = [
                {"type": "image_url", "image_url": {"url": left.pop()}} if part["type"] == "image" else part
                for part in reversed(message["content"])
                if left or part["type"] != "image"
            ]
            message = message | {"content": parts[::-1]}
        messages.append(message)
    return {"images": urls, "prompt": messages[::-1]}


def _data_url(content: bytes) -> str:
    from PIL import Image

    images.check(content)
    with Image.open(io.BytesIO(content), formats=images.FORMATS) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"
