"""Between Hugging Face folders and Megatron checkpoints, in one process, one tensor at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megarl import console
from megarl.checkpoint import manifest
from megarl.checkpoint.folder import RunFolder
from megarl.checkpoint.manifest import Manifest, is_checkpoint
from megarl.errors import RunError, UsageError
from megarl.families.weight import HEAD, SCORE, SCORE_BIAS
from megarl.roles import Role
from megarl.runtime import world
from megarl.weights import dist_files
from megarl.weights.assets import PEFT_PREFIX, copy_assets
from megarl.weights.hf_files import HfFiles, SafetensorsWriter
from megarl.weights.layouts import matrix, whole
from megarl.weights.model_files import ModelFiles
from megarl.weights.sources import Source, Stored, read_whole


def to_megatron(name: str, destination: Path, verify: bool) -> None:
    _check_is_new(destination)
    files = ModelFiles.find(name, "SOURCE")
    source = files.weights()
    tensors = _wanted(files, source)
    with _writing(destination, tensors) as folder, console.progress("converting", len(tensors)) as advance:

        def fetch(key: str) -> torch.Tensor:
            advance(1)
            return read_whole(source, key.removeprefix("policy/"))

        shapes = {f"policy/{key}": stored.shape for key, stored in tensors.items()}
        empty = (torch.empty(stored.shape, dtype=stored.dtype, device="meta") for stored in tensors.values())
        slabs = [(whole(key, shape), matrix(t)) for (key, shape), t in zip(shapes.items(), empty, strict=True)]
        with console.muffled():
            world.start_alone()
            dist_files.save(folder, slabs, shapes, fetch)
        copy_assets(files.folder, folder / "policy")
        Manifest().write(folder)
        if verify:
            _verify(tensors, source, dist_files.DistFiles(folder, "policy/"))


def to_hugging_face(name: str, destination: Path, role: Role, adapter: bool, verify: bool) -> None:
    _check_is_new(destination)
    checkpoint = _checkpoint_in(Path(name).expanduser())
    if not (checkpoint / role.name).is_dir():
        raise UsageError(f"{checkpoint} has no {role}. Only a PPO run has a critic.")
    files, adapters = ModelFiles.find(str(checkpoint), "SOURCE", role), Manifest.read(checkpoint).adapters
    if adapter and role.name not in adapters:
        raise UsageError(f"{checkpoint} was not trained with LoRA, so it has no adapter. Leave out --adapter.")
    source = dist_files.DistFiles(checkpoint, f"{role}/") if adapter else files.weights()
    tensors, prefix = _wanted(files, source), PEFT_PREFIX if adapter else ""
    with _writing(destination, tensors) as folder, console.progress("converting", len(tensors)) as advance:
        writer = SafetensorsWriter(
            folder, {prefix + k: t for k, t in tensors.items()}, "adapter_model" if adapter else "model"
        )
        writer.create()

        def slabs() -> Iterator[tuple]:
            for key, stored in tensors.items():
                yield whole(prefix + key, stored.shape), source.read(whole(key, stored.shape))
                advance(1)

        writer.write(slabs())
        copy_assets(files.folder, folder)
        if adapter:
            (folder / "config.json").unlink()
            (folder / "adapter_config.json").write_text(json.dumps(adapters[role.name], indent=2))
        if verify:
            _verify(tensors, source, HfFiles(folder, files.architecture, writer.stem), lambda key: prefix + key)


def _wanted(files: ModelFiles, source: Source) -> dict[str, Stored]:
    """Leaves out what Transformers rebuilds, and the head that the model's kind does not use."""
    unused = [] if files.is_classifier else [SCORE, SCORE_BIAS]
    if files.is_classifier or files.architecture.tied:
        unused.append(HEAD)
    return {key: stored for key, stored in source.tensors.items() if key not in unused and not key.endswith("inv_freq")}


def _checkpoint_in(path: Path) -> Path:
    if is_checkpoint(path):
        return path
    run = RunFolder(path)
    if run.latest() is None:
        raise UsageError(f"{path} is not a converted model, a checkpoint, or a run folder that has one.")
    return run.checkpoint(run.steps()[-1])


def _check_is_new(destination: Path) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UsageError(f"{destination} is not empty. Choose a new folder.")


@contextmanager
def _writing(destination: Path, tensors: dict[str, Stored]) -> Iterator[Path]:
    destination, size = destination.resolve(), sum(stored.bytes for stored in tensors.values())
    try:
        manifest.begin(destination)
        if (free := shutil.disk_usage(destination.parent).free) < size:
            raise UsageError(f"{destination} needs {size / 1e9:.3g} GB and its disk has {free / 1e9:.3g} GB free.")
        yield manifest.aside(destination)
        manifest.publish(destination)
    except OSError as error:
        raise RunError(f"Could not write {destination}: {error}.") from error
    finally:
        shutil.rmtree(manifest.aside(destination), ignore_errors=True)
    console.say(f"Wrote {len(tensors)} tensors, {size / 1e9:.3g} GB, to {destination}.")


def _verify(tensors: dict[str, Stored], source: Source, result: Source, rename: Callable[[str], str] = str) -> None:
    if result.tensors != {rename(key): stored for key, stored in tensors.items()}:
        raise RunError("The result's tensor names, shapes or types differ from the source's. Nothing was kept.")
    with console.progress("verifying", len(tensors)) as advance:
        for key in tensors:
            before, after = read_whole(source, key), read_whole(result, rename(key))
            if not torch.equal(before.contiguous().view(torch.uint8), after.contiguous().view(torch.uint8)):
                raise RunError(f"{key} differs from the source after writing. Nothing was kept; check the disk.")
            advance(1)
    console.say("Every tensor is bit-identical to the source.")
