"""A hub model's small files, complete.

Other programs leave part of a repository in the cache: loading a tokenizer fetches no generation config. So a file
that is not there is taken as absent from the model only if the cache shows that, or the hub does.
"""

from pathlib import PurePath

from megarl import console
from megarl.errors import UsageError
from megarl.weights import adapters, hub
from megarl.weights.hf_filenames import ASSETS, CONFIGS, PROCESSOR, has_tokenizer, has_weights

SMALL_FILES = (*ASSETS, adapters.CONFIG)
# Other forms of what a tokenizer.json holds, which a job can do without.
_VOCABULARIES = ("tokenizer.model*", "vocab.*", "merges.txt", "*.model", "tekken.json")


def fetch_assets(name: str, revision: str | None, setting: str) -> hub.Snapshot:
    """Downloads a model's small files. A cached snapshot is completed at its own commit, to keep its weights."""
    cached = hub.Snapshot.cached(name, revision)
    shown = f"{setting} {name} at revision {revision}" if revision else f"{setting} {name}"
    if not cached:
        return hub.download(name, SMALL_FILES, f"{shown} is no folder, and the hub did not serve it", revision)
    if not (missing := _missing(cached)):
        return cached
    if hub.answers(name, revision):
        hub.download(name, SMALL_FILES, f"{shown}: its cached copy could not be completed", cached.commit)
        missing = _missing(cached)
    folder = cached.folder
    if (folder / "tokenizer.json").exists():
        missing = [file for file in missing if not any(map(PurePath(file).match, _VOCABULARIES))]
    if not missing:
        return cached
    if cached.listed(SMALL_FILES) is not None or not (has_weights(folder) or has_weights(folder, "adapter_model")):
        raise UsageError(
            f"{shown}: its cached copy lacks {', '.join(missing)}, and the hub did not serve it. "
            f"Run `hf download {name}` where the hub can be reached; a gated model needs HF_TOKEN."
        )
    console.warn(
        f"{shown}: the hub cannot say whether the model has {' or '.join(missing)}, so the cached copy is used "
        f"as it is. `hf download {name}` settles that."
    )
    return cached


def _missing(snapshot: hub.Snapshot) -> list[str]:
    """The small files that the snapshot lacks. Without a listing, those that it may lack."""
    folder = snapshot.folder
    listed = snapshot.listed(SMALL_FILES)
    if listed is not None:
        return [file for file in listed if not (folder / file).exists()]
    if (folder / adapters.CONFIG).exists():  # only a listing says whether a base model lies beside it
        return ["files beside its adapter"]
    expected = [*CONFIGS, "tokenizer_config.json"]
    if not has_tokenizer(folder):
        expected.append("tokenizer.json")
    if not _names_key(snapshot, "tokenizer_config.json", "chat_template"):
        expected.append("chat_template.json" if (folder / "chat_template.json").exists() else "chat_template.jinja")
    if _names_key(snapshot, "config.json", "vision_config") and not any((folder / one).exists() for one in PROCESSOR):
        expected.append(PROCESSOR[0])
    return [file for file in expected if not snapshot.is_known(file)]


def _names_key(snapshot: hub.Snapshot, file: str, key: str) -> bool:
    path = snapshot.folder / file
    return path.exists() and f'"{key}"'.encode() in path.read_bytes()
