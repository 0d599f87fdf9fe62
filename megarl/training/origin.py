"""Where a trained model came from: all that its checkpoints and exports need beside its trained weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.errors import UsageError
from megarl.families.architecture import Architecture
from megarl.runtime.ranks import RankGroup
from megarl.weights.assets import declare_reward_model, write_assets
from megarl.weights.layouts import Box, whole
from megarl.weights.model_files import ModelFiles
from megarl.weights.sources import Source, Stored


@dataclass(frozen=True)
class ModelOrigin:
    files: ModelFiles
    weights: Source  # of which those that never train are copied
    dtype: str
    chat_template: str | None  # if the user gave one
    end_tokens: list[int]
    max_pixels: int
    settings: dict[str, Any]  # these two are recorded in a checkpoint
    fingerprints: dict[str, str]
    score_config: dict[str, Any] = field(default_factory=dict)  # how a trained reward model reads its text

    def check_is_outside(self, target: Path) -> None:
        """Raises `UsageError` if replacing `target` would delete the model's own files."""
        for folder in (self.files.folder, self.files.tokenizer_folder):
            if folder.resolve().is_relative_to(target):
                raise UsageError(f"{target} holds the model that this job reads. Choose another folder.")

    def write_assets(self, arch: Architecture, folder: Path) -> None:
        write_assets(self.files, arch, self.dtype, self.chat_template, self.end_tokens, folder, self.max_pixels)
        if arch.scores_sequences:
            declare_reward_model(folder, self.files, self.score_config)


def own_share(tensors: dict[str, Stored], ranks: RankGroup) -> list[Box]:
    """Returns the tensors that this rank copies."""
    return [whole(key, tensors[key].shape) for key in sorted(tensors)[ranks.rank :: ranks.size]]
