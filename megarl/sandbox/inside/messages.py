"""Messages on a pipe. Nothing is read ahead, so a process never holds a message that is meant for another."""

from __future__ import annotations

import os

_HEADER_BYTES = 8
_CHUNK_BYTES = 1 << 20


def send(descriptor: int, message: bytes) -> None:
    write_all(descriptor, len(message).to_bytes(_HEADER_BYTES, "big") + message)


def receive(descriptor: int) -> bytes:
    """Return the next message. Raise `EOFError` if the other end has closed."""
    return _read(descriptor, int.from_bytes(_read(descriptor, _HEADER_BYTES), "big"))


def write_all(descriptor: int, content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _read(descriptor: int, count: int) -> bytes:
    content = bytearray()
    while len(content) < count:
        if not (chunk := os.read(descriptor, min(count - len(content), _CHUNK_BYTES))):
            raise EOFError
        content += chunk
    return bytes(content)
