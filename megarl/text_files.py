"""Reading the user's text files: UTF-8, or what their byte order mark says."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import webencodings

from megarl.errors import UsageError, first_line

CHUNK_BYTES = 1 << 20
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_chunks(path: Path, name: str, compression: str = "") -> Iterator[str]:
    """A file's text in pieces, with its line ends as they are. `name` is how a message refers to the file."""
    line = 1
    try:
        with COMPRESSIONS.get(compression, open)(path, "rb") as file:
            chunks, _ = webencodings.iter_decode(iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8", errors="strict")
            for chunk in chunks:
                yield chunk
                line += chunk.count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UsageError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise UsageError(f"{name} is not a whole {compression} file: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror or first_line(error)}.") from None


def read_text(path: Path, setting: str, max_bytes: int) -> str:
    """A small file's text, with \\n for every line end."""
    if not path.is_file():
        raise UsageError(f"{setting} {path}: no such file.")
    if path.stat().st_size > max_bytes:
        raise UsageError(f"{setting} {path} is larger than {max_bytes >> 20} MiB. Is it the right file?")
    return io.StringIO("".join(read_chunks(path, f"{setting} {path}")), newline=None).read()
