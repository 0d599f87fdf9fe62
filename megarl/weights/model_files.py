"""A model on the hub or on disk, as Hugging Face files or as a Megatron checkpoint."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import Manifest, is_checkpoint
from megarl.checkpoint.run_folder import RunFolder
from megarl.errors import UsageError, first_line
from megarl.families import tiktoken_files
from megarl.families.architecture import Architecture
from megarl.families.family import fp8_block, is_mxfp4
from megarl.families.model_weights import model_weights, shapes
from megarl.families.registry import TOKENIZER_OPTIONS, describe, read_config
from megarl.families.weight_spec import SCORE
from megarl.roles import CRITIC, POLICY, Role
from megarl.weights import adapters, hub, stacked_experts
from megarl.weights.dist_checkpoint import DistCheckpoint
from megarl.weights.fp8 import Dequantised
from megarl.weights.hf_filenames import PROCESSOR, WEIGHTS, has_tokenizer, has_weights
from megarl.weights.hf_files import HfFiles, tensor_names
from megarl.weights.hub_assets import fetch_assets
from megarl.weights.mxfp4 import Unpacked
from megarl.weights.sources import Merged, Source, fingerprint_of, fingerprint_of_every_kind
from megarl.weights.validation import check_tensors

EVERY_KIND = "/every_kind"


@dataclass
class ModelFiles:
    name: str  # as the user gave it
    folder: Path  # holds the config
    checkpoint: Path | None = None  # the Megatron checkpoint that the folder is part of
    adapter: Path | None = None  # the folder of a PEFT adapter that is part of the model
    base: "ModelFiles | None" = None  # the model that an adapter with no weights beside it names
    snapshot: hub.Snapshot | None = None  # for a name on the hub

    @classmethod
    def find(
        cls, name: str, setting: str = "--model", role: Role = POLICY, revision: str | None = None
    ) -> "ModelFiles":
        """Locates a model. Only a hub model's small files are fetched, so that a refusal comes before a long wait."""
        path = Path(name).expanduser()
        if is_checkpoint(path):
            Manifest.read(path)
            return cls(name, path / role.name if (path / role.name).exists() else path / POLICY.name, path)
        if (run := RunFolder(path)).is_run:
            return cls.find(str(_trained_model(run, role, f"{setting} {name}")), setting, role)
        snapshot = None
        if not path.exists():
            if name.startswith((".", "/", "~")) or name.count("/") > 1:
                raise UsageError(f"{setting} {name}: no such folder.")
            snapshot = fetch_assets(name, revision, setting)
            path = snapshot.folder
        if (path / adapters.CONFIG).is_file():
            return cls._with_adapter(name, path, snapshot, setting, role)
        if not (path / "config.json").is_file():
            hint = f" For a run's result, give {path / 'hf'}." if (path / "hf").is_dir() else ""
            raise UsageError(f"{setting} {name} is not a model folder: it has no config.json.{hint}")
        return cls(name, path, snapshot=snapshot)

    @classmethod
    def _with_adapter(
        cls, name: str, path: Path, snapshot: hub.Snapshot | None, setting: str, role: Role
    ) -> "ModelFiles":
        config = adapters.read_config(path, name)
        if (path / "config.json").is_file() and (has_weights(path) or (snapshot and snapshot.listed(WEIGHTS))):
            return cls(name, path, adapter=path, snapshot=snapshot)
        named = config.get("base_model_name_or_path")
        if not named or Path(named).expanduser().resolve() == path.resolve():
            raise UsageError(
                f"{setting} {name} holds an adapter and no base model. Put the base model's files beside it, or name "
                f"that model as base_model_name_or_path in {adapters.CONFIG}."
            )
        try:
            base = cls.find(named, f"{name}'s base model", role, config.get("revision"))
        except RecursionError:
            raise UsageError(f"{setting} {name}: its adapters name each other as their base model.") from None
        return cls(name, base.folder, adapter=path, base=base, snapshot=snapshot)

    @property
    def tokenizer_folder(self) -> Path:
        """The folder from which Transformers and vLLM read the tokenizer, and an export copies it."""
        folder = self.adapter if self.adapter and has_tokenizer(self.adapter) else self.folder
        if self.base and folder == self.folder:
            return self.base.tokenizer_folder
        try:
            return Path(tiktoken_files.converted(folder).name) if tiktoken_files.needs_conversion(folder) else folder
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise UsageError(f"{self.name}: cannot load its tokenizer: {first_line(error)}. Copy it again.") from None

    @property
    def is_plain(self) -> bool:
        """Whether Transformers finds all of the weights, as they are, under `name`."""
        return not self.checkpoint and not self.adapter

    @property
    def lasting_name(self) -> str:
        """The model's name in a form that holds from any working folder."""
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
        arch = describe(self.config, self.name)
        if (other := arch.names.other_spelling) and any(re.match(other.pattern, key) for key in self._stored_names()):
            return replace(arch, names=other.names)
        return arch

    def _stored_names(self) -> list[str]:
        """Returns the names of the tensors in those of the model's files that are at hand."""
        with suppress(UsageError):
            if self.base or self.lora_config:
                return (self.base or self.lora_base)._stored_names()
            return list(
                DistCheckpoint(self.checkpoint, f"{self.role}/").tensors
                if self.checkpoint
                else tensor_names(self.folder)
            )
        return []

    @property
    def is_classifier(self) -> bool:
        classes = self.config.architectures or ()
        return self.is_openrlhf_reward or any(name.endswith("Classification") for name in classes)

    @property
    def is_openrlhf_reward(self) -> bool:
        """Whether OpenRLHF trained it. It saves its own class or the language model's, and names the head."""
        return hasattr(self.config, "value_head_prefix") or self.config.architectures == ["RewardModel"]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not has_tokenizer(self.tokenizer_folder):
            raise UsageError(f"{self.name} has no tokenizer. Copy its tokenizer files into the folder.")
        try:
            return AutoTokenizer.from_pretrained(self.tokenizer_folder, trust_remote_code=False, **TOKENIZER_OPTIONS)
        except Exception as error:
            raise UsageError(f"{self.name}: cannot load its tokenizer: {first_line(error)}") from None

    @property
    def processor_template(self) -> str:
        """The chat template of a vision model's processor, which may be its only one. Empty for other models."""
        template = self.processor.chat_template if self.architecture.vision and self.has_processor else None
        return template if isinstance(template, str) else ""

    @property
    def chat_tokenizer(self) -> Any:
        if self.processor_template:
            self.tokenizer.chat_template = self.processor_template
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
        if not self.snapshot:
            return
        wanted = [] if self.base else [("model", pattern) for pattern in WEIGHTS]
        if self.adapter:
            wanted.append(("adapter_model", "adapter_model.*"))
        for stem, pattern in wanted:
            if not has_weights(self.snapshot.folder, stem) and self.snapshot.listed((pattern,)) != []:
                announce(f"Downloading {self.name}.")
                hub.download(self.name, (pattern,), f"Could not download {self.name}'s weights", self.snapshot.commit)

    def weights(self) -> Source:
        """Returns the stored tensors, checked against the config."""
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
            if is_mxfp4(self.config):
                return Unpacked(files, self.architecture)
            return Dequantised(files, block) if (block := fp8_block(self.config)) else files
        source = self.trained(self.role)
        if not (lora := self.lora_config):
            return source
        return Merged(self.lora_base.weights(), source, lora["lora_alpha"] / lora["r"], self.architecture)

    @cached_property
    def stacking(self) -> stacked_experts.Stacking:
        """How its experts are stacked, if an export is to keep that."""
        blocks = self.architecture.expert_blocks
        if blocks and blocks[0].transposed:
            return stacked_experts.transposed_stacking(blocks[0])
        if not (blocks and self.architecture.names.keeps_stacks):
            return {}
        if self.base:
            return self.base.stacking
        if self.checkpoint:
            record = self.folder / stacked_experts.RECORD
            return json.loads(record.read_bytes()) if record.exists() else {}
        return HfFiles(self.folder, self.architecture).stacking

    @property
    def stacked_places(self) -> dict[str, stacked_experts.Place]:
        return stacked_experts.places(self.architecture, self.stacking)

    def trained(self, role: Role) -> Source:
        """Returns a role's tensors in the checkpoint, which stores those of many dimensions as matrices."""
        assert self.checkpoint
        source = DistCheckpoint(self.checkpoint, f"{role}/")
        for key, shape in shapes([weight for weight in model_weights(self.architecture) if weight.middle]).items():
            if key in source.tensors:
                source.tensors[key] = source.tensors[key]._replace(shape=shape)
        return source

    @property
    def role(self) -> Role:
        """Which of its checkpoint's models this is."""
        return CRITIC if self.folder.name == CRITIC.name else POLICY

    @cached_property
    def lora_config(self) -> dict[str, Any]:
        """PEFT's config if this is the checkpoint of a LoRA run, and otherwise empty."""
        return Manifest.read(self.checkpoint).adapters.get(self.role.name, {}) if self.checkpoint else {}

    @cached_property
    def lora_base(self) -> "ModelFiles":
        """For the checkpoint of a LoRA run, the model that it began from."""
        name = self.lora_config["base_model_name_or_path"]
        revision = self.lora_config.get("revision")
        return ModelFiles.find(name, "The adapter's base model", self.role, revision)

    def fingerprints(self, name: str, source: Source | None = None) -> dict[str, str]:
        """Returns the hashes that a checkpoint keeps of this model, under `name`. Earlier ones have only the first."""
        source = source or self.weights()
        return {name: self.fingerprint(source), name + EVERY_KIND: fingerprint_of_every_kind(source, self.architecture)}

    def fingerprint(self, source: Source | None = None) -> str:
        """Returns a hash that identifies the weights. `source` holds them, if they are open."""
        source = source or self.weights()
        if isinstance(source, adapters.Adapted):  # a few of the merged tensors might miss what it changes
            return fingerprint_of(source.files, list(source.files.tensors)) + fingerprint_of(source)
        return fingerprint_of(source)


def _trained_model(run: RunFolder, role: Role, given: str) -> Path:
    """Returns a finished run's last export, or for a critic the checkpoint that has one."""
    steps = run.steps()
    if run.result and run.status == "finished":  # the export of a run that has gone on since is out of date
        if role == CRITIC and steps and (run.checkpoint(steps[-1]) / CRITIC.name).is_dir():
            return run.checkpoint(steps[-1])
        only_adapter = run.settings.get("lora_export") == "adapter"
        return run.path / "adapter" if only_adapter and (run.path / "adapter").exists() else run.result
    instead = f", or give its checkpoint {run.checkpoint(steps[-1])}" if steps else ""
    raise UsageError(f"{given} is a run with no finished model. Let it finish{instead}.")
