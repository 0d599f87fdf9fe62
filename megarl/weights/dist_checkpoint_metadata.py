"""A distributed checkpoint's index. Torch stores it as a pickle, and people download checkpoints."""

import pickle
from pathlib import Path
from typing import Any

import torch

from megarl.errors import Damaged

_PLAIN_DATA = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # Python 3.13
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


def read_index(folder: Path) -> Any:
    path = folder / ".metadata"
    try:
        with path.open("rb") as file:
            index = _Unpickler(file).load()
        _ = index.state_dict_metadata.items(), index.storage_data.items()
    except Exception:  # a damaged pickle can raise anything
        raise Damaged(path, "is damaged, or holds code beside its index. No code was run") from None
    return index
