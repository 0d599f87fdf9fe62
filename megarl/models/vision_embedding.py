"""Images in a Megatron model: a tower on the first stage, whose features take the place of tokens' embeddings."""

from functools import partial
from typing import Any, NamedTuple

import torch

from megarl.families.vision import Vision
from megarl.models.parts import sum_over_tp
from megarl.runtime import device


class ImageFeatures(NamedTuple):
    """The vision tower's output for one rank's tokens of a micro-batch."""

    rows: torch.Tensor
    features: torch.Tensor  # [rows, width x (1 + later layers)]
    # The later layers' part, cut off from the tower. Recompute runs a backward for each layer, and the tower needs one.
    later: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor, features: torch.Tensor, width: int) -> "ImageFeatures":
        return cls(rows, features, features[:, width:].detach().requires_grad_(features.requires_grad))


def attach(chunk: Any, vision: Vision, dtype: torch.dtype, recomputes: bool) -> None:
    with torch.device(device.current()):
        chunk.tower = vision.build(dtype)
    for weight in chunk.tower.parameters():  # every rank runs the tower, and uses its own tokens' features
        sum_over_tp(weight)
    if vision.trained and recomputes:
        for name in vision.modules:
            if getattr(module := getattr(chunk.tower, name), "supports_gradient_checkpointing", False):
                module.gradient_checkpointing_enable({"use_reentrant": False})
    chunk.decoder.register_forward_pre_hook(_replace, with_kwargs=True)
    for level in range(vision.later_layers):
        chunk.decoder.layers[2 * level + 1].register_forward_hook(partial(_add, level), with_kwargs=True)


def _replace(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (images := kwargs["packed_seq_params"].image_features) is None:
        return None
    return args, kwargs | {"hidden_states": _Replaced.apply(kwargs["hidden_states"], images.features, images)}


def _add(level: int, _: Any, __: Any, kwargs: dict[str, Any], output: tuple[torch.Tensor, Any]) -> Any:
    if (images := kwargs["packed_seq_params"].image_features) is None:
        return output
    hidden = output[0]
    width = output[0].shape[-1]
    return hidden.index_add(0, images.rows, images.later[:, None, level * width : (level + 1) * width]), *output[1:]


class _Replaced(torch.autograd.Function):
    """Puts image features in place of token embeddings.

    Its backward is the last of the chunk's layers', so the later features have their gradient by then.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, features: torch.Tensor, images: ImageFeatures) -> torch.Tensor:
        ctx.rows = images.rows
        ctx.later = images.later
        return hidden.index_copy(0, images.rows, features[:, None, : hidden.shape[-1]])

    @staticmethod
    def backward(ctx: Any, d_hidden: torch.Tensor) -> Any:
        d_later = torch.zeros_like(ctx.later) if ctx.later.grad is None else ctx.later.grad
        d_features = torch.cat([d_hidden.index_select(0, ctx.rows)[:, 0], d_later], 1)
        return d_hidden.index_fill(0, ctx.rows, 0), d_features, None
