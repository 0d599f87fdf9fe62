"""Hugging Face folders, written by one process, one tensor at a time."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megarl import console
from megarl.checkpoint.manifest import Manifest
from megarl.errors import UsageError
from megarl.families.weight_spec import SCORE, SCORE_BIAS
from megarl.weights import adapters
from megarl.weights.assets import copy_assets
from megarl.weights.hf_files import SafetensorsWriter
from megarl.weights.layouts import whole
from megarl.weights.model_files import ModelFiles
from megarl.weights.peft_format import AsPeftStores
from megarl.weights.sources import Slab, Source, Stored


def wanted_tensors(files: ModelFiles, source: Source) -> dict[str, Stored]:
    """Returns the tensors to export: not those that Transformers rebuilds, nor a head that is unused."""
    unused = [] if files.is_classifier else [SCORE, SCORE_BIAS]
    if files.is_classifier or files.architecture.tied:
        unused.append(files.architecture.names.head)
    return {key: stored for key, stored in source.tensors.items() if key not in unused and not key.endswith("inv_freq")}


def write_model(files: ModelFiles, source: Source, folder: Path) -> None:
    _write(SafetensorsWriter(folder, wanted_tensors(files, source), stacked=files.stacked_places), source)
    copy_assets(files, folder)


def write_adapter(adapter: AsPeftStores, folder: Path) -> None:
    """Writes one file, however large, since PEFT reads no index of shards."""
    _write(SafetensorsWriter(folder, adapter.tensors, adapters.STEM, limit=sys.maxsize), adapter)


def _write(writer: SafetensorsWriter, source: Source) -> None:
    writer.create()
    with console.progress("converting", len(writer.tensors)) as advance:

        def slabs() -> Iterator[Slab]:
            for key, stored in writer.tensors.items():
                yield whole(key, stored.shape), source.read(whole(key, stored.shape))
                advance(1)

        writer.write(slabs())


def finish_adapter(config: dict[str, Any], base: ModelFiles, folder: Path, final: Path) -> None:
    """Writes the adapter's config, naming a base that PEFT can load. If there is none, one goes in base/.

    `folder` will be renamed to `final`.
    """
    (folder / "config.json").unlink()  # with one, Transformers would take this for a whole model
    name = base.lasting_name if base.is_plain else _converted_from(base)
    if not name:
        (folder / "base").mkdir()
        write_model(base, base.weights(), folder / "base")
        name = str(final.resolve() / "base")
        config = config | {"revision": None}
    (folder / adapters.CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": name}, indent=2))


def _converted_from(files: ModelFiles) -> str:
    """The model that a converted folder was made from, if it is still there and unchanged."""
    manifest = Manifest.read(files.checkpoint) if files.checkpoint else Manifest()
    if manifest.progress or not (name := manifest.settings.get("model")):
        return ""
    if not Path(name).is_absolute():
        return name  # a hub id
    with suppress(UsageError):
        source = ModelFiles.find(name)
        if source.is_plain and source.fingerprints("") == files.fingerprints(""):
            return name
    return ""
