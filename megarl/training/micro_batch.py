"""One micro-batch as tensors: each prompt once, followed by its responses."""

from bisect import bisect_left
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from megarl.models import context_parallel
from megarl.models.model_shard import ShardedModel
from megarl.models.packed_attention import Segments
from megarl.runtime import device
from megarl.runtime.tp_parts import wanted_parts
from megarl.training import image_inputs
from megarl.training.train_sequence import TrainSequence


class MicroBatch:
    """A response's last token is predicted but never fed in. With `targets_only`, the others' outputs are 0."""

    def __init__(self, by_prompt: list[list[TrainSequence]], targets_only: bool = False) -> None:
        self.by_prompt = by_prompt
        self.targets_only = targets_only
        self.sequences = [sequence for shared in by_prompt for sequence in shared]
        self.lengths = [sequence.length for sequence in self.sequences]
        self.query_lengths: list[int] = []
        self.key_lengths: list[int] = []
        self.prompts: list[int | None] = []  # for each segment, the one that it continues
        self._scored_runs: list[tuple[int, int]] = []
        ids, positions, key_rows = [], [], []
        nothing = torch.zeros(0, dtype=torch.long)
        at = 0

        def add(tokens: torch.Tensor, before: torch.Tensor, continues: int | None = None) -> torch.Tensor:
            nonlocal at
            rows = torch.arange(at, at + len(tokens))
            at += len(tokens)
            if len(tokens):
                ids.append(tokens)
                positions.append(torch.arange(len(before), len(before) + len(tokens)))
                key_rows.extend([before, rows])
                self.prompts.append(continues)
                self.query_lengths.append(len(tokens))
                self.key_lengths.append(len(before) + len(tokens))
            return rows

        targets = []
        for shared in by_prompt:
            prompt = add(torch.from_numpy(shared[0].prompt).long(), nothing)
            last_of_prompt = (at - 1, at)
            segment = len(self.prompts) - 1
            for sequence in shared:
                self._scored_runs += [last_of_prompt, (at, at + sequence.length - 1)]
                targets.append(torch.from_numpy(sequence.ids).long())
                add(targets[-1][:-1], prompt, segment)
        if not by_prompt:  # a rank with nothing to do still takes part in every collective
            add(torch.zeros(1, dtype=torch.long), nothing)
        self.ids = torch.cat(ids)
        self.positions = torch.cat(positions)
        self.key_rows = torch.cat(key_rows)
        # The row that predicts each response token.
        self.scored_rows = torch.cat([nothing, *(torch.arange(*run) for run in self._scored_runs)])
        self.targets = torch.cat([nothing, *targets])

    def padded_tokens(self, model: ShardedModel) -> int:
        """Returns its length in a pass, which the tensor- and context-parallel ranks must share evenly."""
        multiple = model.grid.tp * model.grid.cp
        if model.config.tp_overlap:  # and cut into equal parts
            multiple *= wanted_parts(len(self.ids) // model.grid.cp, model.arch.hidden)
        return -(-len(self.ids) // multiple) * multiple

    def scored_in(self, run: slice) -> torch.Tensor:
        """Which response tokens are predicted from these rows."""
        places, at = [np.zeros(0, np.int64)], 0
        for first, stop in self._scored_runs:
            low, high = max(first, run.start), min(stop, run.stop)
            if low < high:
                places.append(np.arange(at + low - first, at + high - first))
            at += stop - first
        found = np.concatenate(places)
        if self.targets_only and self.sequences:
            found = found[np.concatenate([sequence.loss_mask for sequence in self.sequences])[found]]
        return torch.from_numpy(found)

    def split(self, values: torch.Tensor) -> dict[int, torch.Tensor]:
        """Cuts [response tokens] into each sequence's part, by its number."""
        parts = values.split(self.lengths) if self.sequences else ()
        return {sequence.index: part for sequence, part in zip(self.sequences, parts, strict=True)}

    def segments(self, model: ShardedModel, padded: int) -> Segments:
        """Padding is a segment of its own. That costs less than cutting it off in every layer."""
        padding, mine = torch.arange(len(self.ids), padded), context_parallel.own_run(padded)
        runs = [len(padding)] if len(padding) else []
        positions = image_inputs.positions(self.by_prompt) if model.arch.vision else None
        positions = self.positions if positions is None else positions
        positions = torch.cat([positions, positions.new_zeros(len(padding), *positions.shape[1:])])
        return _segments(
            self.query_lengths + runs,
            self.key_lengths + runs,
            torch.cat([self.key_rows, padding]),
            prompts=self.prompts + [None] * len(runs),
            rotations=model.rotations(device.upload(positions[mine])),
            images=self._image_segments(image_inputs.bidirectional_rows(self.by_prompt, model.arch.vision)),
        )

    def _image_segments(self, images: list[range]) -> Segments | None:
        """Returns a segment for each of these runs of rows, with the keys of the one that holds it, up to its end."""
        if not images:
            return None
        query_stops = list(accumulate(self.query_lengths))
        keys_by_segment = self.key_rows.split(self.key_lengths)
        keys = []
        for rows in images:
            segment = bisect_left(query_stops, rows.stop)
            keys.append(keys_by_segment[segment][: self.key_lengths[segment] - (query_stops[segment] - rows.stop)])
        query_rows = device.upload(torch.tensor([row for rows in images for row in rows]))
        return _segments(list(map(len, images)), list(map(len, keys)), torch.cat(keys), query_rows=query_rows)


def _segments(query_lengths: list[int], key_lengths: list[int], key_rows: torch.Tensor, **fields: Any) -> Segments:
    def starts(lengths: list[int]) -> torch.Tensor:
        return device.upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

    return Segments(
        qkv_format="thd",
        cu_seqlens_q=starts(query_lengths),
        cu_seqlens_kv=starts(key_lengths),
        max_seqlen_q=max(query_lengths),
        max_seqlen_kv=max(key_lengths),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        key_rows=device.upload(key_rows),
        **fields,
    )
