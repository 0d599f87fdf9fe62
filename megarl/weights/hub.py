"""Files of a model on the hub. The cache is tried first, since a compute node may have no network to wait for."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from megarl.errors import UsageError, first_line


def cached_or_downloaded(name: str, patterns: list[str], is_whole: Callable[[Path], bool], failure: str) -> Path:
    with suppress(OSError, ValueError):  # not in the cache, or no valid name
        if is_whole(cached := Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))):
            return cached
    return download(name, patterns, failure)


def download(name: str, patterns: list[str], failure: str, revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the library raises many kinds
        raise UsageError(f"{failure} ({first_line(error)}). Check the name; a gated model needs HF_TOKEN.") from None
