"""Whether a model's stored tensors are those that its config describes."""

import torch

from megarl.errors import UsageError
from megarl.families.architecture import Architecture
from megarl.families.model_weights import model_weights, shapes
from megarl.families.weight_spec import SCORE, SCORE_BIAS
from megarl.weights.layouts import whole
from megarl.weights.sources import Source


def has_tower(source: Source, arch: Architecture) -> bool:
    """Whether the files hold a vision model's tower. One that was trained on text may have been saved without."""
    return any(key in source.tensors for key in shapes([weight for weight in model_weights(arch) if weight.in_tower]))


def check_tensors(source: Source, arch: Architecture, name: str, is_classifier: bool) -> None:
    stored = source.tensors
    arch = arch if has_tower(source, arch) else arch.text_only()
    wanted = shapes(model_weights(arch.with_value_head() if is_classifier else arch))
    wanted.pop(SCORE_BIAS, None)
    head_key = arch.names.head
    embedding_key = arch.names.embedding
    spare = (head_key, SCORE, SCORE_BIAS, "inv_freq")
    findings = {
        "lacks": [key for key in wanted if key not in stored],
        "has the wrong shape for": [k for k in wanted if k in stored and k != SCORE and stored[k].shape != wanted[k]],
        "is quantised in": [
            key
            for key, (_, dtype) in stored.items()
            if dtype.itemsize == 1 or (key in wanted and not dtype.is_floating_point)
        ],
        "has no place for": [
            key for key in stored if not (key in wanted or key.endswith(spare) or arch.names.is_untrained(key))
        ],
    }
    for finding, keys in findings.items():
        if keys:
            more = f" and {len(keys) - 1} more" if keys[1:] else ""
            raise UsageError(f"{name} {finding} {keys[0]}{more}. Its weights do not match its config.json.")
    if arch.tied and head_key in stored and not is_classifier:
        head, embedding = (source.read(whole(key, wanted[embedding_key])) for key in (head_key, embedding_key))
        if not torch.equal(head, embedding):
            raise UsageError(
                f"{name} says that its embeddings are tied, but stores a different {head_key}. "
                "Set tie_word_embeddings to false in its config.json."
            )
