"""Hugging Face folders, written by one process, one tensor at a time."""

import json
from collections.abc import Callable, Iterator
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
from megarl.weights.sources import Slab, Source, Stored


def wanted_tensors(files: ModelFiles, source: Source) -> dict[str, Stored]:
    """Returns the tensors to export: not those that Transformers rebuilds, nor a head that is unused."""
    unused = [] if files.is_classifier else [SCORE, SCORE_BIAS]
    if files.is_classifier or files.architecture.tied:
        unused.append(files.architecture.names.head)
    return {key: stored for key, stored in source.tensors.items() if key not in unused and not key.endswith("inv_freq")}


def write_model(
    files: ModelFiles, source: Source, folder: Path, stem: str = "model", rename: Callable[[str], str] = str
) -> None:
    tensors = wanted_tensors(files, source)
    renamed = {rename(key): stored for key, stored in tensors.items()}
    writer = SafetensorsWriter(folder, renamed, stem, stacked=files.stacked_places)
    writer.create()
    with console.progress("converting", len(tensors)) as advance:

        def slabs() -> Iterator[Slab]:
            for key, stored in tensors.items():
                yield whole(rename(key), stored.shape), source.read(whole(key, stored.shape))
                advance(1)

        writer.write(slabs())
    copy_assets(files, folder)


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
