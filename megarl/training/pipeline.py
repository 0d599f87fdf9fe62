"""Micro-batches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.schedules import _build_default_pg_collection

from megarl.console import progress
from megarl.models import context_parallel
from megarl.models.model_shard import ShardedModel
from megarl.runtime import device, fusing
from megarl.training import image_inputs, routing_replay
from megarl.training.logprobs import sharded_logprobs
from megarl.training.micro_batch import MicroBatch
from megarl.training.stage_communicator import StageCommunicator

# From a micro-batch and the model's outputs for its response tokens (log-probs and entropy, or values)
# to its share of the update's loss and a record to keep.
BatchLoss = Callable[..., tuple[torch.Tensor, Any]]
# Whose experts a pass takes: the model's own, those while noting where the engine's differ, or the engine's.
Routing = Literal["own", "compared", "replayed"]


def run(
    model: ShardedModel,
    batches: list[MicroBatch],
    loss_of: BatchLoss,
    temperature: float,
    wrapped: list[Any] | None = None,
    routing: Routing = "own",
) -> list[Any]:
    """Runs forward, and backward too if given the chunks `wrapped` in DDP. The last stage gets the records."""
    grid, training = model.grid, wrapped is not None
    lengths = [batch.padded_tokens(model) for batch in batches]
    # The schedule divides by the number of micro-batches and DDP by the number of ranks. The loss has its
    # global denominator already, so both are undone. The schedule itself undoes the context-parallel ranks.
    scale = len(batches) * grid.dp

    def forward_step(remaining: Iterator[MicroBatch], module: Any) -> tuple[torch.Tensor, Any]:
        batch, records = next(remaining), []
        tokens = batch.padded_tokens(model)
        mine = context_parallel.own_run(tokens)
        # Another model's vocabulary may have less padding than the policy's, from which a token is rarely sampled.
        ids = device.upload(F.pad(batch.ids, (0, tokens - len(batch.ids)))[mine].clamp(max=model.arch.vocab - 1))[None]

        def head(hidden_states: torch.Tensor, output_layer: Any, output_weight: Any, **_: Any) -> torch.Tensor:
            outputs = _outputs(model, batch, mine, hidden_states, output_layer, output_weight, temperature)
            loss, record = loss_of(batch, *outputs)
            records.append(record)
            return loss * scale

        rows = torch.arange(mine.start, mine.stop, device=ids.device)[None]
        segments = batch.segments(model, tokens)
        segments.ids = ids
        if model.arch.vision and getattr(module, "module", module).pre_process:
            segments.image_features = image_inputs.features(batch.by_prompt, model, tokens)
        if routing != "own":
            segments.routes = routing_replay.of_batch(batch.by_prompt, model, tokens, replay=routing == "replayed")
        output = module(
            ids,
            None,
            None,
            packed_seq_params=segments,
            padding_mask=rows >= (len(batch.ids) if batch.sequences else 0)
            if model.config.moe_aux_loss_coeff
            else None,
            output_processor=head,
        )
        return output, lambda loss: (loss, records[0])

    for chunk in model.chunks:
        chunk.train(training)
    with (
        torch.set_grad_enabled(training),
        fusing.raised_recompile_limit(),
        progress("training" if training else "scoring", len(batches)) as advance,
    ):

        def counted() -> Iterator[MicroBatch]:
            for batch in batches:
                yield batch
                advance(1)

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[counted(), *(iter(batches) for _ in model.chunks[1:])],
            model=wrapped or model.chunks,
            num_microbatches=len(batches),
            seq_length=max(lengths),
            micro_batch_size=1,
            forward_only=not training,
            p2p_communicator=StageCommunicator(model, [length // (grid.tp * grid.cp) for length in lengths]),
            pg_collection=_build_default_pg_collection(),
        )


def _outputs(
    model: ShardedModel, batch: MicroBatch, mine: slice, hidden: torch.Tensor, layer: Any, tied: Any, temperature: float
) -> list[torch.Tensor]:
    """For all response tokens. hidden is [rows / tp, 1, width]: this TP rank's part of the rows that are `mine`."""
    places, gather = batch.scored_in(mine), tensor_parallel.gather_from_sequence_parallel_region
    rows = device.upload(batch.scored_rows[places] - mine.start)
    outputs: tuple[torch.Tensor, ...]
    if model.arch.value_head:  # every TP rank then computes the same loss, so backward must not sum over them
        outputs = (gather(layer(hidden), tensor_parallel_output_grad=False).flatten().index_select(0, rows),)
    else:
        scored = gather(hidden).squeeze(1).index_select(0, rows)
        targets = device.upload(batch.targets[places].clamp(max=model.arch.vocab - 1))
        weight, group = layer.weight if tied is None else tied, parallel_state.get_tensor_model_parallel_group()
        divisor = temperature * model.arch.logit_divisor
        outputs = sharded_logprobs(scored, weight, targets, model.arch.vocab, divisor, group, model.arch.logit_cap)
    return context_parallel.joined(outputs, places, len(batch.targets))
