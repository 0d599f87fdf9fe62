"""Check a script's data, and turn its lists and tensors into arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from megarl.datum import Datum
from megarl.errors import UsageError
from megarl.families.architecture import Architecture


class CheckedData(NamedTuple):
    data: dict[int, Datum]  # numbered from 0, with those of tuples in a row
    tuples: list[list[int]] | None  # the numbers in each, if the data came as tuples
    digest: str  # equal on ranks that passed equal data
    problems: list[str]


def checked_data(given: Any, arch: Architecture, max_tokens: int) -> CheckedData:
    """It returns the first problem and never raises it, so that all ranks can raise together."""
    if not isinstance(given, Iterable):
        return CheckedData({}, None, "", [f"it takes a list of megarl.Datum, not a {type(given).__name__}."])
    entries = list(given)
    as_tuples = bool(entries) and isinstance(entries[0], tuple | list)
    data: dict[int, Datum] = {}
    tuples: list[list[int]] = []
    digest = xxhash.xxh3_128()
    for number, entry in enumerate(entries):
        members = entry if as_tuples else [entry]
        try:
            if not isinstance(members, tuple | list) or not members:
                raise UsageError("is not a tuple of data, as the first is. Give all as tuples, or none.")
            checked = [_checked(member, arch, max_tokens) for member in members]
        except UsageError as error:
            return CheckedData({}, None, "", [f"data[{number}] {error}"])
        tuples.append(list(range(len(data), len(data) + len(checked))))
        data.update(zip(tuples[-1], checked, strict=True))
        for datum in checked:
            names = sorted(datum.inputs)
            outline = (number, len(datum.ids), datum.prompt_length, names, [image.key for image in datum.images])
            digest.update(repr(outline).encode())
            for values in (datum.ids, datum.loss_mask, *(datum.inputs[name] for name in names)):
                digest.update(values.tobytes())
    return CheckedData(data, tuples if as_tuples else None, digest.hexdigest(), [])


def _checked(datum: Any, arch: Architecture, max_tokens: int) -> Datum:
    if not isinstance(datum, Datum):
        raise UsageError(f"is a {type(datum).__name__}. Give a megarl.Datum(ids=..., loss_mask=...).")
    ids = _array(datum.ids, "ids")
    if ids.ndim != 1 or len(ids) < 2 or ids.dtype != np.int64:
        raise UsageError("has ids that are not one flat list of at least two whole numbers.")
    if not 0 <= ids.min() <= ids.max() < arch.vocab:
        raise UsageError(f"has an id outside the vocabulary of {arch.vocab}. Use the model's own tokenizer.")
    if len(ids) > (limit := min(max_tokens, arch.context)):
        cause = "the model's context" if limit == arch.context else "what memory was planned for"
        raise UsageError(
            f"has {len(ids)} tokens, and {cause} is {limit}. Shorten it, or raise max_prompt_tokens or max_new_tokens."
        )
    mask = _per_token(datum.loss_mask, "loss_mask", len(ids))
    if not np.isin(mask, (0, 1)).all():
        raise UsageError("has a loss_mask with other values than 0 and 1. Give weights as an input of the loss.")
    if mask[0]:
        raise UsageError("has its first token as a target, but nothing predicts that one. Begin its loss_mask with 0.")
    if not isinstance(datum.inputs, Mapping) or not all(isinstance(name, str) for name in datum.inputs):
        raise UsageError("has inputs that are not a dict from names to values for each token.")
    inputs = {name: _per_token(values, f"inputs[{name!r}]", len(ids)) for name, values in datum.inputs.items()}
    first_target = int(mask.argmax()) or len(ids) - 1
    start = first_target if datum.prompt_length is None else datum.prompt_length
    if not isinstance(start, int) or not 0 < start <= first_target:
        raise UsageError(f"has the prompt_length {start!r:.40}. Give 1 to {first_target}, which is its first target.")
    if datum.routed_experts is not None and len(datum.routed_experts) != len(ids) - 1:
        raise UsageError("has the routed_experts of another sequence. Leave them out where the ids have changed.")
    return replace(datum, ids=ids.astype(np.int32), loss_mask=mask.astype(np.bool_), inputs=inputs, prompt_length=start)


def _per_token(values: Any, name: str, length: int) -> np.ndarray:
    array = _array(values, name)
    if array.ndim == 0:
        return np.full(length, array)
    if len(array) != length or (array.ndim > 1 and name == "loss_mask"):
        raise UsageError(
            f"has {length} ids, and {name} of the shape {list(array.shape)}. Give one entry for each token, the "
            "prompt's included."
        )
    return array


def _array(values: Any, name: str) -> np.ndarray:
    """Returns a copy in bool, int64 or float32."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    try:
        array = np.asarray(values)
        return array.astype({"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}[array.dtype.kind])
    except (KeyError, ValueError, TypeError, RuntimeError):
        raise UsageError(f"has {name} with something else than numbers. Give a list, an array or a tensor.") from None
