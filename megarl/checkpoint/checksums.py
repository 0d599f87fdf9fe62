"""Checksums of a checkpoint's small files. Each tensor's own is in the index, which is one of them."""

import json
from pathlib import Path

import xxhash

from megarl.errors import Damaged

NAME = "checksums"
TENSOR_FILES = ".distcp"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def running_checksum() -> xxhash.xxh3_64:
    """The same checksum, of data that comes in parts."""
    return xxhash.xxh3_64()


def write(folder: Path) -> None:
    """Writes the small files' checksums. The first line is the checksum of the rest."""
    small = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != TENSOR_FILES)
    sums = {str(path.relative_to(folder)): checksum(path.read_bytes()) for path in small}
    text = json.dumps(sums, indent=1)
    (folder / NAME).write_text(f"{checksum(text.encode())}\n{text}")


def check(folder: Path) -> None:
    """Raises `Damaged` unless each small file matches its checksum. The file of checksums is optional."""
    if not (folder / NAME).exists():
        return
    own, _, text = (folder / NAME).read_bytes().partition(b"\n")
    if own != checksum(text).encode():
        raise Damaged(folder / NAME)
    for name, wanted in json.loads(text).items():
        if not (folder / name).is_file():
            raise Damaged(folder / name, "is missing")
        if checksum((folder / name).read_bytes()) != wanted:
            raise Damaged(folder / name)
