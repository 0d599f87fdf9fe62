"""A model on the hub or on disk, as Hugging Face files or as a Megatron checkpoint."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from megarl.checkpoint.manifest import Manifest, is_checkpoint
from megarl.errors import UsageError, first_line
from megarl.families.architecture import Architecture
from megarl.families.catalog import catalog, shapes
from megarl.families.registry import describe
from megarl.families.weight import EMBEDDING, HEAD, SCORE, SCORE_BIAS
from megarl.roles import CRITIC, POLICY, Role
from megarl.weights.dist_files import DistFiles
from megarl.weights.hf_files import HfFiles, weight_files
from megarl.weights.layouts import whole
from megarl.weights.sources import Merged, Source

# Config, generation config, tokenizer and chat templates.
ASSETS = (
    *("config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "tekken.json", "chat_template.*", "additional_chat_templates/*"),
)


@dataclass
class ModelFiles:
    name: str  # as the user gave it
    folder: Path  # holds the config and the tokenizer
    checkpoint: Path | None = None  # the Megatron checkpoint that the folder is part of

    @classmethod
    def find(cls, name: str, setting: str = "--model", role: Role = POLICY) -> "ModelFiles":
        """Fetches a hub model's small files only, so that a refusal comes before a long download."""
        path = Path(name).expanduser()
        if is_checkpoint(path):
            Manifest.read(path)
            return cls(name, path / role.name if (path / role.name).exists() else path / POLICY.name, path)
        if not path.exists():
            if name.startswith((".", "/", "~")) or name.count("/") > 1:
                raise UsageError(f"{setting} {name}: no such folder.")
            path = _download(name, list(ASSETS), f"{setting} {name} is no folder, and the hub did not serve it")
        if not (path / "config.json").is_file():
            hint = f" For a run's result, give {path / 'hf'}." if (path / "hf").is_dir() else ""
            raise UsageError(f"{setting} {name} is not a model folder: it has no config.json.{hint}")
        return cls(name, path)

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # Transformers raises many kinds
            raise UsageError(f"{self.name}: cannot use its config.json: {first_line(error)}") from None

    @cached_property
    def architecture(self) -> Architecture:
        return describe(self.config, self.name)

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("Classification") for name in self.config.architectures or ())

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not any(
            any(self.folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model", "tekken.json")
        ):
            raise UsageError(f"{self.name} has no tokenizer. Copy its tokenizer files into the folder.")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise UsageError(f"{self.name}: cannot load its tokenizer: {first_line(error)}") from None

    @property
    def end_tokens(self) -> list[int]:
        """Every id that the tokenizer, the config or the generation config declares as an end."""
        generation = self.folder / "generation_config.json"
        declared = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        declared.append(json.loads(generation.read_text()).get("eos_token_id") if generation.exists() else None)
        ids = {token for entry in declared for token in (entry if isinstance(entry, list) else [entry])}
        return sorted(token for token in ids if token is not None and token < self.config.vocab_size)

    def download_weights(self, announce: Callable[[str], None] = lambda text: None) -> None:
        if Path(self.name).expanduser().exists():
            return
        for patterns in (["model*.safetensors", "model.safetensors.index.json"], ["pytorch_model*.bin*"]):
            with suppress(UsageError):
                weight_files(self.folder)
                return
            announce(f"Downloading {self.name}.")
            _download(self.name, patterns, f"Could not download {self.name}'s weights", self.folder.name)

    def weights(self) -> Source:
        """The stored tensors, checked against the config."""
        self.download_weights()
        source: Source
        if self.checkpoint is None:
            source = HfFiles(self.folder, self.architecture)
        else:
            role = CRITIC if self.folder.name == CRITIC.name else POLICY
            source = DistFiles(self.checkpoint, f"{role}/")
            if adapter := Manifest.read(self.checkpoint).adapters.get(role.name):
                base = ModelFiles.find(adapter["base_model_name_or_path"], "The adapter's base model", role)
                source = Merged(base.weights(), source, adapter["lora_alpha"] / adapter["r"])
        self._check(source)
        return source

    def _check(self, source: Source) -> None:
        arch, stored = self.architecture, source.tensors
        wanted = shapes(catalog(arch.with_value_head() if self.is_classifier else arch))
        wanted.pop(SCORE_BIAS, None)
        spare = (HEAD, SCORE, SCORE_BIAS, "inv_freq")
        findings = {
            "lacks": [key for key in wanted if key not in stored],
            "has the wrong shape for": [
                k for k in wanted if k in stored and k != SCORE and stored[k].shape != wanted[k]
            ],
            "is quantised in": [key for key in wanted if key in stored and not stored[key].dtype.is_floating_point],
            "has no place for": [key for key in stored if key not in wanted and not key.endswith(spare)],
        }
        for finding, keys in findings.items():
            if keys:
                more = f" and {len(keys) - 1} more" if keys[1:] else ""
                raise UsageError(f"{self.name} {finding} {keys[0]}{more}. Its weights do not match its config.json.")
        if arch.tied and HEAD in stored and not self.is_classifier:
            head, embedding = (source.read(whole(key, wanted[EMBEDDING])) for key in (HEAD, EMBEDDING))
            if not torch.equal(head, embedding):
                raise UsageError(
                    f"{self.name} says that its embeddings are tied, but stores a different {HEAD}. "
                    "Set tie_word_embeddings to false in its config.json."
                )


def _download(name: str, patterns: list[str], failure: str, revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise UsageError(f"{failure} ({first_line(error)}). Check the name; a gated model needs HF_TOKEN.") from None
