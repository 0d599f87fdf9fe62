"""Images: where one is, how it is decoded, and where it stands among a sequence's tokens. No torch."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from megarl.errors import PastLimit, UsageError, first_line
from megarl.rgb_conversion import as_rgb

MARK = "<image>"  # in a row's text, as verl and ms-swift write it
MAX_PIXELS = 64_000_000
MAX_BYTES = 256 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to other programs
THUMBNAIL = 160
FROZEN = "frozen"  # the name of the policy's tower as the run found it

Source = str | bytes  # a file's path, or its content


@dataclass(frozen=True, eq=False)
class ImageInput:
    source: Source
    key: str  # a digest of the content
    start: int  # of its tokens, which a processor may interleave with others that frame it
    ids: tuple[int, ...]
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, in models whose rope knows them
    features: dict[str, Any] = field(default_factory=dict)  # [tokens, width] on the host, by the tower that made them

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    def runs_of(self, token: int) -> list[range]:
        """Returns each unbroken run of this token, as places in its sequence."""
        runs = []
        at = self.start
        for found, run in groupby(self.ids):
            length = len(list(run))
            if found == token:
                runs.append(range(at, at + length))
            at += length
        return runs

    def moved(self, by: int) -> "ImageInput":
        return replace(self, start=self.start + by)

    def read(self) -> Any:
        content = content_of(self.source)
        if digest(content) != self.key:
            raise UsageError(f"The image {self.source!s:.200} has changed since the run began. Start the run again.")
        return decode(content)


def digest(content: bytes) -> str:
    import xxhash  # here, since an interpreter of --python imports this file

    return xxhash.xxh3_128_hexdigest(content)


def content_of(source: Source) -> bytes:
    """A problem here or in `decode` is the rest of a sentence that starts with a row's place."""
    if isinstance(source, bytes):
        return source
    with _named(source):
        return _checked(source).read_bytes()


def check(source: Source) -> None:
    """Reads the header only."""
    with _opened(source):
        pass


def decode(source: Source) -> Any:
    """Upright, opaque and in RGB."""
    with _opened(source) as stored:
        return as_rgb(stored)


def is_image(value: Any) -> bool:
    """Whether it is Pillow's, without importing that."""
    return hasattr(value, "getexif") and hasattr(value, "save")


def encode(image: Any) -> bytes:
    from PIL import ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    file = io.BytesIO()
    with _named(b""):
        is_kept = image.mode in ("L", "LA", "P", "RGBA") or (image.mode == "I;16" and image.format != "TIFF")
        (ImageOps.exif_transpose(image) if is_kept else as_rgb(image)).save(file, "PNG")
    return file.getvalue()


def thumbnail(source: Source) -> str:
    """A small copy, as a data URI."""
    return data_uri(source, THUMBNAIL, "jpeg", quality=80)


def data_uri(source: Source, longest_side: int, kind: str, **options: Any) -> str:
    """Returns the decoded image in this format, scaled down if it is larger. `options` are Pillow's."""
    image = decode(source)
    file = io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _checked(path: str) -> Path:
    if not Path(path).is_file():
        raise UsageError(f"names the image {path:.200}, which is no file. Paths are relative to the data file.")
    if Path(path).stat().st_size > MAX_BYTES:
        raise PastLimit(f"names the image {path:.200}, which has more than {MAX_BYTES >> 20} MiB. Scale it down.")
    return Path(path)


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    from PIL import Image

    with _named(source):
        file = io.BytesIO(source) if isinstance(source, bytes) else _checked(source)
        try:
            with Image.open(file, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise _too_large()
                yield image
        except Image.DecompressionBombError:
            raise _too_large() from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(FORMATS)}") from None


@contextmanager
def _named(source: Source) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        name = "an image" if isinstance(source, bytes) else f"the image {source:.200},"
        raise UsageError(f"has {name} which cannot be read: {first_line(error):.200}. Replace it.") from None


def _too_large() -> PastLimit:
    return PastLimit(f"has an image of more than {MAX_PIXELS:,} pixels. Scale it down.")


def with_marks(content: Any, mark: str = MARK) -> str:
    """A message's content as text."""
    return content if isinstance(content, str) else "".join(part.get("text", mark) for part in content)
