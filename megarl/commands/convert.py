"""Between Hugging Face folders and Megatron checkpoints, in one process, one tensor at a time."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megarl import console
from megarl.checkpoint import manifest
from megarl.checkpoint.manifest import Manifest, is_checkpoint
from megarl.checkpoint.run_folder import RunFolder
from megarl.errors import RunError, UsageError
from megarl.roles import Role
from megarl.runtime import world
from megarl.startup.stored_run_migration import migrate_export, migrate_model
from megarl.weights import adapters, dist_checkpoint
from megarl.weights.assets import copy_assets, record_stacking
from megarl.weights.export import finish_adapter, wanted_tensors, write_adapter, write_model
from megarl.weights.hf_files import HfFiles
from megarl.weights.layouts import matrix, whole
from megarl.weights.model_files import ModelFiles
from megarl.weights.peft_format import AsPeftStores
from megarl.weights.sources import Source, Stored, read_whole


def to_megatron(name: str, destination: Path, verify: bool) -> None:
    _check_is_new(destination)
    files = migrate_model(ModelFiles.find(name, "SOURCE"))
    source = files.weights()
    tensors = wanted_tensors(files, source)
    with _writing(destination, tensors) as folder, console.progress("converting", len(tensors)) as advance:

        def fetch(key: str) -> torch.Tensor:
            advance(1)
            return read_whole(source, key.removeprefix("policy/"))

        shapes = {f"policy/{key}": stored.shape for key, stored in tensors.items()}
        empty = (torch.empty(stored.shape, dtype=stored.dtype, device="meta") for stored in tensors.values())
        slabs = [(whole(key, shape), matrix(t)) for (key, shape), t in zip(shapes.items(), empty, strict=True)]
        with console.muffled():
            dist_checkpoint.save(folder, slabs, shapes, world.start_alone(), fetch)
        copy_assets(files, folder / "policy")
        record_stacking(files, folder / "policy")
        Manifest(settings={"model": files.lasting_name} if files.is_plain else {}).write(folder)
        if verify:
            _verify(tensors, source, dist_checkpoint.DistCheckpoint(folder, "policy/"))


def to_hugging_face(name: str, destination: Path, role: Role, adapter: bool, verify: bool, best: bool = False) -> None:
    _check_is_new(destination)
    path = Path(name).expanduser()
    with RunFolder(path).explaining_damage():
        _export(_best_in(path) if best else _checkpoint_in(path), destination, role, adapter, verify)


def _export(checkpoint: Path, destination: Path, role: Role, adapter: bool, verify: bool) -> None:
    stored = Manifest.read(checkpoint)
    if not (checkpoint / role.name).is_dir():
        raise UsageError(f"{checkpoint} has no {role}. Only a PPO run has a critic.")
    files = ModelFiles.find(str(checkpoint), "SOURCE", role)
    if adapter and role.name not in stored.adapters:
        raise UsageError(f"{checkpoint} was not trained with LoRA, so it has no adapter. Leave out --adapter.")
    if adapter:
        _export_adapter(files, stored, destination, verify)
        return
    source = migrate_model(files).weights()
    tensors = wanted_tensors(files, source)
    with _writing(destination, tensors) as folder:
        write_model(files, source, folder)
        migrate_export(files, stored.settings, folder)
        if verify:
            _verify(tensors, source, HfFiles(folder, files.architecture))


def _export_adapter(files: ModelFiles, stored: Manifest, destination: Path, verify: bool) -> None:
    arch = files.architecture
    trained = files.trained(files.role)
    adapter = AsPeftStores(trained, wanted_tensors(files, trained), arch, files.lora_config)
    with _writing(destination, adapter.tensors) as folder:
        write_adapter(adapter, folder)
        copy_assets(files, folder)
        migrate_export(files, stored.settings, folder)
        finish_adapter(files.lora_config, _base_of(files), folder, destination)
        if verify:
            _verify(adapter.tensors, adapter, HfFiles(folder, arch, adapters.STEM), arch.names.stored)


def _base_of(files: ModelFiles) -> ModelFiles:
    """Returns the adapter's base model. If that is not on this disk, the export keeps the name that it has."""
    name = files.lora_config["base_model_name_or_path"]
    return migrate_model(files).lora_base if Path(name).exists() else ModelFiles(name, files.folder)


def _checkpoint_in(path: Path) -> Path:
    if is_checkpoint(path):
        return path
    run = RunFolder(path)
    if run.latest() is None:
        raise UsageError(f"{path} is not a converted model, a checkpoint, or a run folder that has one.")
    return run.checkpoint(run.steps()[-1])


def _best_in(path: Path) -> Path:
    run = RunFolder(path)
    if not (latest := run.latest()) or not (best := latest.progress.get("best")):
        raise UsageError(f"--best needs the folder of a run that was trained with --keep-best, and {path} is none.")
    if not is_checkpoint(run.checkpoint(best["step"])):
        raise UsageError(f"The best checkpoint, {run.checkpoint(best['step'])}, has been removed. Leave out --best.")
    return run.checkpoint(best["step"])


def _check_is_new(destination: Path) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UsageError(f"{destination} is not empty. Choose a new folder.")


@contextmanager
def _writing(destination: Path, tensors: dict[str, Stored]) -> Iterator[Path]:
    destination = destination.resolve()
    size = sum(stored.bytes for stored in tensors.values())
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
            if not torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in (before, after))):
                raise RunError(f"{key} differs from the source after writing. Nothing was kept; check the disk.")
            advance(1)
    console.say("Every tensor is bit-identical to the source.")
