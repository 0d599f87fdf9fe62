"""Files of a model on the hub. The cache is tried first, since a compute node may have no network to wait for."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from megarl.errors import UsageError, first_line


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository in the cache, which holds any subset of its files."""

    name: str
    folder: Path

    @classmethod
    def cached(cls, name: str, revision: str | None) -> "Snapshot | None":
        try:
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, ignore_patterns="*", local_files_only=True
            )
        except (OSError, ValueError):  # not in the cache, or no valid name
            return None
        return cls(name, Path(folder))

    @property
    def commit(self) -> str:
        return self.folder.name

    def listed(self, patterns: tuple[str, ...]) -> list[str] | None:
        """The repository's files that match. None if the cache has no listing, as after fetching single files."""
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=self.commit)
        except CachedRepoTreeNotFoundError:
            return None
        return [
            file.path
            for file in files
            if any(PurePosixPath("/", file.path).match(f"/{pattern}") for pattern in patterns)
        ]

    def is_known(self, file: str) -> bool:
        """Whether the cache has the file, or has noted that the repository does not."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit) is not None


def answers(name: str, revision: str | None) -> bool:
    """Whether the hub serves this model now. Unlike a download, this is not repeated and has a time limit."""
    try:
        huggingface_hub.HfApi().model_info(name, revision=revision or "main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # the library raises many kinds
        return False
    return True


def download(name: str, patterns: tuple[str, ...], failure: str, revision: str | None = None) -> Snapshot:
    """Fetches the files that match. As in a folder's glob, and unlike in the library, a * stays within one folder."""
    deeper = [f"{one[:at]}*/{one[at:]}" for one in patterns for at, character in enumerate(one) if character == "*"]
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), ignore_patterns=deeper
        )
    except Exception as error:  # the library raises many kinds
        raise UsageError(f"{failure} ({first_line(error)}). Check the name; a gated model needs HF_TOKEN.") from None
    return Snapshot(name, Path(folder))
