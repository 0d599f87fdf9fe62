"""A model on the hub or on disk, as Hugging Face files or as a Megatron checkpoint."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import Manifest, is_checkpoint
from megarl.errors import UsageError, first_line
from megarl.families.architecture import Architecture
from megarl.families.catalog import catalog, shapes
from megarl.families.family import fp8_block
from megarl.families.registry import TOKENIZER_OPTIONS, describe, read_config
from megarl.families.weight import SCORE
from megarl.roles import CRITIC, POLICY, Role
from megarl.weights import adapters, hub
from megarl.weights.agreement import check_tensors
from megarl.weights.dist_files import DistFiles
from megarl.weights.fp8 import Dequantised
from megarl.weights.hf_files import HfFiles, weight_files
from megarl.weights.sources import Merged, Source, fingerprint_of

CONFIGS = ("config.json", "generation_config.json")
PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Those, the tokenizer and its chat templates.
ASSETS = (
    *(*CONFIGS, "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "tekken.json", "chat_template.*", "additional_chat_templates/*"),
    *PROCESSOR,
)


@dataclass
class ModelFiles:
    name: str  # as the user gave it
    folder: Path  # holds the config
    checkpoint: Path | None = None  # the Megatron checkpoint that the folder is part of
    adapter: Path | None = None  # the folder of a PEFT adapter that is part of the model
    base: "ModelFiles | None" = None  # the model that an adapter with no weights beside it names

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
            failure = f"{setting} {name} is no folder, and the hub did not serve it"
            path = hub.cached_or_downloaded(name, [*ASSETS, adapters.CONFIG], _has_small_files, failure)
        if (path / adapters.CONFIG).is_file():
            return cls._with_adapter(name, path, setting, role)
        if not (path / "config.json").is_file():
            hint = f" For a run's result, give {path / 'hf'}." if (path / "hf").is_dir() else ""
            raise UsageError(f"{setting} {name} is not a model folder: it has no config.json.{hint}")
        return cls(name, path)

    @classmethod
    def _with_adapter(cls, name: str, path: Path, setting: str, role: Role) -> "ModelFiles":
        named = adapters.read_config(path, name).get("base_model_name_or_path")
        if (path / "config.json").is_file() and (_has_weights(path) or not Path(name).expanduser().exists()):
            return cls(name, path, adapter=path)
        if not named or Path(named).expanduser().resolve() == path.resolve():
            raise UsageError(
                f"{setting} {name} holds an adapter and no base model. Put the base model's files beside it, or name "
                f"that model as base_model_name_or_path in {adapters.CONFIG}."
            )
        try:
            base = cls.find(named, f"{name}'s base model", role)
        except RecursionError:
            raise UsageError(f"{setting} {name}: its adapters name each other as their base model.") from None
        return cls(name, base.folder, adapter=path, base=base)

    @property
    def tokenizer_folder(self) -> Path:
        if self.adapter and _has_tokenizer(self.adapter):
            return self.adapter
        return self.base.tokenizer_folder if self.base else self.folder

    @property
    def is_plain(self) -> bool:
        """Whether Transformers finds all of the weights, as they are, under `name`."""
        return not self.checkpoint and not self.adapter

    @property
    def lasting_name(self) -> str:
        """One that holds from any working folder."""
        path = Path(self.name).expanduser()
        return str(path.resolve()) if path.exists() else self.name

    @cached_property
    def config(self) -> Any:
        try:
            return read_config(self.folder)
        except Exception as error:  # Transformers raises many kinds
            raise UsageError(f"{self.name}: cannot use its config.json: {first_line(error)}") from None

    @cached_property
    def architecture(self) -> Architecture:
        return describe(self.config, self.name)

    @property
    def is_classifier(self) -> bool:
        classes = self.config.architectures or ()
        return self.is_openrlhf_reward or any(name.endswith("Classification") for name in classes)

    @property
    def is_openrlhf_reward(self) -> bool:
        """OpenRLHF saves its own class, or that of the language model, and names the head in the config."""
        return hasattr(self.config, "value_head_prefix") or self.config.architectures == ["RewardModel"]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not _has_tokenizer(self.tokenizer_folder):
            raise UsageError(f"{self.name} has no tokenizer. Copy its tokenizer files into the folder.")
        try:
            return AutoTokenizer.from_pretrained(self.tokenizer_folder, trust_remote_code=False, **TOKENIZER_OPTIONS)
        except Exception as error:
            raise UsageError(f"{self.name}: cannot load its tokenizer: {first_line(error)}") from None

    @property
    def chat_tokenizer(self) -> Any:
        """A vision model's chat template may be its processor's alone."""
        if self.architecture.vision and self.has_processor and isinstance(self.processor.chat_template, str):
            self.tokenizer.chat_template = self.processor.chat_template
        return self.tokenizer

    @property
    def has_processor(self) -> bool:
        return any((self.folder / name).exists() for name in PROCESSOR)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        if not self.has_processor:
            raise UsageError(f"{self.name} has no {PROCESSOR[0]}. Copy its processor's files into the folder.")
        try:
            return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise UsageError(f"{self.name}: cannot load its processor: {first_line(error)}") from None

    @property
    def end_tokens(self) -> list[int]:
        """Every id that the tokenizer, the config or the generation config declares as an end."""
        generation = self.folder / "generation_config.json"
        declared = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        declared.append(getattr(text := self.config.get_text_config(), "eos_token_id", None))
        declared.append(json.loads(generation.read_text()).get("eos_token_id") if generation.exists() else None)
        ids = {token for entry in declared for token in (entry if isinstance(entry, list) else [entry])}
        return sorted(token for token in ids if token is not None and token < text.vocab_size)

    def download_weights(self, announce: Callable[[str], None] = lambda text: None) -> None:
        if self.base:
            self.base.download_weights(announce)
        if Path(self.name).expanduser().exists():
            return
        wanted = [] if self.base else [("model", "model*.safetensors*"), ("model", "pytorch_model*.bin*")]
        if self.adapter:
            wanted.append(("adapter_model", "adapter_model.*"))
        snapshot = self.adapter or self.folder
        for stem, pattern in wanted:
            if not _has_weights(snapshot, stem):
                announce(f"Downloading {self.name}.")
                hub.download(self.name, [pattern], f"Could not download {self.name}'s weights", snapshot.name)

    def weights(self) -> Source:
        """The stored tensors, checked against the config."""
        self.download_weights()
        source = self._stored()
        if self.adapter:
            source = adapters.Adapted(source, self.adapter, self.name, self.architecture)
        check_tensors(source, self.architecture, self.name, self.is_classifier)
        return source

    def _stored(self) -> Source:
        if self.base:
            return self.base.weights()
        if self.checkpoint is None:
            files = HfFiles(self.folder, self.architecture)
            files.rename(f"{getattr(self.config, 'value_head_prefix', 'score')}.weight", SCORE)
            return Dequantised(files, block) if (block := fp8_block(self.config)) else files
        role = CRITIC if self.folder.name == CRITIC.name else POLICY
        source, manifest = self.trained(role), Manifest.read(self.checkpoint)
        if not (adapter := manifest.adapters.get(role.name)):
            return source
        return Merged(
            self.adapters_base(role).weights(), source, adapter["lora_alpha"] / adapter["r"], self.architecture
        )

    def trained(self, role: Role) -> Source:
        """What a checkpoint holds. It stores a trained tensor of many dimensions as a matrix."""
        assert self.checkpoint
        source = DistFiles(self.checkpoint, f"{role}/")
        for key, shape in shapes([weight for weight in catalog(self.architecture) if weight.middle]).items():
            if key in source.tensors:
                source.tensors[key] = source.tensors[key]._replace(shape=shape)
        return source

    def adapters_base(self, role: Role) -> "ModelFiles":
        """For the checkpoint of a LoRA run, the model that it began from."""
        assert self.checkpoint
        manifest = Manifest.read(self.checkpoint)
        name = manifest.adapters[role.name]["base_model_name_or_path"]
        base = ModelFiles.find(name, "The adapter's base model", role)
        return base.as_first_read(manifest.fingerprints.get("model" if role == POLICY else role.name))

    def fingerprint(self, source: Source | None = None) -> str:
        """`source` is the model's weights, if they are open."""
        source = source or self.weights()
        if isinstance(source, adapters.Adapted):  # a few of the merged tensors might miss what it changes
            return fingerprint_of(source.files, list(source.files.tensors)) + fingerprint_of(source)
        return fingerprint_of(source)

    def as_first_read(self, fingerprint: str | None) -> "ModelFiles":
        """Release 0.1.0 ignored an adapter beside the weights. A run that it began keeps the bare base."""
        bare = replace(self, adapter=None)
        return bare if self.adapter and not self.base and fingerprint == bare.fingerprint() else self


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model", "tekken.json"))


def _has_weights(folder: Path, stem: str = "model") -> bool:
    try:
        return bool(weight_files(folder, stem))
    except UsageError:
        return False


def _has_small_files(folder: Path) -> bool:
    return (folder / adapters.CONFIG).is_file() or ((folder / "config.json").is_file() and _has_tokenizer(folder))
