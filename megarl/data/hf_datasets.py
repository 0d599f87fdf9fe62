"""A split of a data set's folder or of a hub id.

The `datasets` library says which files make up the split. They are then read as files given by name are, because the
library's own readers give each column one type, and so change values.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets.packaged_modules.cache.cache import Cache
from huggingface_hub import HfApi, constants

from megarl import console
from megarl.data.columns import Columns
from megarl.data.files import File, Joined, Part, Table, file_format
from megarl.errors import UsageError, first_line

# The other fields of a builder's config say how to read its files, which only the library can follow.
_SAY_WHICH_FILES = ("name", "version", "description", "data_dir", "data_files", "features", "sep")

Files = dict[str, list[tuple[str, str]]]  # by split: each file's name, and its path on this machine


def open_split(name: str, split: str, setting: str, columns: Columns) -> Part:
    with reading_split(name, split, setting):
        if _is_saved(name):
            return Table(name, load_split(name, split))
        wanted = None if split == "all" else re.findall(r"(?:^|\+)\s*([\w.]+)", split)
        files = _folder_files(name, wanted) if _path(name).is_dir() else _hub_files(name, wanted)
        if files is None:
            return Table(name, load_split(name, split))
        parts = {key: Joined([File(shown, Path(path), columns) for shown, path in files[key]]) for key in files}
        if split == "all" or split in parts:
            return Joined(list(parts.values()))
        lengths = {key: sum(1 for _ in part.rows()) for key, part in parts.items()}
        slices = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)  # such as train[:10%]+test
        return Joined([Joined([parts[one.splitname]], one.from_, one.to) for one in slices])


@contextlib.contextmanager
def reading_split(name: str, split: str, setting: str) -> Iterator[None]:
    """Turns the library's errors into a refusal that names the split."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the library raises many kinds
        raise UsageError(
            f"{setting} {name}: cannot read its {split} split ({first_line(error)}). "
            "Give a file, a data set's folder, or a hub id as NAME or NAME:SUBSET."
        ) from None


def _path(name: str) -> Path:
    return Path(name).expanduser()


def _is_saved(name: str) -> bool:
    return (_path(name) / "state.json").exists() or (_path(name) / "dataset_dict.json").exists()


def _library_arguments(name: str) -> tuple[str, str | None]:
    if _path(name).is_dir():
        return str(_path(name)), None
    source, _, subset = name.partition(":")
    return source, subset or None


def load_split(name: str, split: str) -> Any:
    """Returns the split as a `datasets.Dataset`, typed by the library's own readers."""
    if not _is_saved(name):
        return datasets.load_dataset(*_library_arguments(name), split=split)
    saved = datasets.load_from_disk(str(_path(name)))
    if isinstance(saved, dict) and split not in saved:
        raise ValueError(f"its splits are {', '.join(saved)}")
    return saved[split] if isinstance(saved, dict) else saved


def _addresses(builder: Any, wanted: list[str] | None) -> dict[str, list[str]] | None:
    """The files of the wanted splits, or of all. None if they are of a kind that only the library reads."""
    config = builder.config
    plain = type(builder.config)()
    options = [field.name for field in dataclasses.fields(config) if field.name not in _SAY_WHICH_FILES]
    if not config.data_files or any(getattr(config, option) != getattr(plain, option) for option in options):
        return None
    splits = {str(key): list(files) for key, files in config.data_files.items()}
    if set(wanted or ()) - set(splits):
        raise ValueError(f"its splits are {', '.join(splits)}")
    selected = {key: splits[key] for key in wanted or splits}
    return selected if all(file_format(file) for files in selected.values() for file in files) else None


def _folder_files(name: str, wanted: list[str] | None) -> Files | None:
    addresses = _addresses(datasets.load_dataset_builder(*_library_arguments(name)), wanted)
    if addresses is None or not all(os.path.isfile(path) for paths in addresses.values() for path in paths):
        return None
    root = _path(name).resolve()
    return {
        key: [(os.path.join(name, os.path.relpath(path, root)), path) for path in paths]
        for key, paths in addresses.items()
    }


def _hub_files(name: str, wanted: list[str] | None) -> Files | None:
    """A list of the downloaded files is kept beside the library's cache, for a later start when the hub fails."""
    key = hashlib.sha256(repr((name, wanted)).encode()).hexdigest()
    listing = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "megarl" / f"{key}.json"
    cached = _cached_files(listing)
    if cached and datasets.config.HF_HUB_OFFLINE:
        return cached
    try:
        if cached:  # the library would repeat each request that fails, and some have no time limit
            api = HfApi(endpoint=datasets.config.HF_ENDPOINT)
            api.dataset_info(_library_arguments(name)[0], timeout=constants.HF_HUB_ETAG_TIMEOUT)
        builder = datasets.load_dataset_builder(*_library_arguments(name))
        if isinstance(builder, Cache):  # the hub is out of reach
            return cached
        if (addresses := _addresses(builder, wanted)) is None:
            return None
        download = datasets.DownloadManager().download
        files = {key: list(zip(urls, map(str, download(urls)), strict=True)) for key, urls in addresses.items()}
    except Exception as error:  # the library raises many kinds
        if not cached:
            raise
        console.warn(f"The hub did not serve {name} ({first_line(error)}), so the cached copy is used.")
        return cached
    with contextlib.suppress(OSError):  # a cache that others own serves all the same
        listing.parent.mkdir(parents=True, exist_ok=True)
        partial = listing.with_suffix(f".{os.urandom(8).hex()}")
        partial.write_text(json.dumps(files))
        partial.rename(listing)
    return files


def _cached_files(listing: Path) -> Files | None:
    """The files of an earlier download, if they are all still there."""
    if not listing.exists():
        return None
    files = json.loads(listing.read_text())
    return files if all(os.path.exists(path) for split in files.values() for _, path in split) else None
