"""How long each phase of a step takes, from its operations, bytes and messages. Nothing is taken to overlap."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from megarl.families.architecture import Architecture
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts
from megarl.planning.estimate import Estimate, item_size, pass_tokens
from megarl.planning.gpu_specs import Speeds
from megarl.planning.shard_sizes import elements, engine_elements
from megarl.planning.workload import Workload
from megarl.roles import POLICY, TEACHER, Role
from megarl.runtime.offload import is_offloaded
from megarl.training.logprobs import KEPT_LOGITS

# Host overheads, counted in operations started from Python.
TRAINER_BLOCK = 60  # a block's forward pass in the trainer, with the code around it
ENGINE_BLOCK = 60  # the same in an eager engine
ROUTING = 60  # what routing and dispatch add to a block of experts
ENGINE_STEP = 300  # vLLM's own work in a step
GRAPHED_BLOCK = 20e-6  # seconds for a block's half a dozen kernels in a CUDA graph, however little they do
# How often a forward pass reads or writes each activation, each logit of the head, and each logit that is sampled from.
ACTIVATION_PASSES = 2
HEAD_PASSES = 5
SAMPLER_PASSES = 12
ATTENTION_SHARE = 0.6  # of the matmul rate
OPTIMIZER_BYTES = 36  # for a parameter: its gradient's norm, the update, and the copy to the working weights
LOW, HIGH = 0.7, 2.0  # the range around a prediction for a GPU


@cache
def _kinds(arch: Architecture) -> list[tuple[Block, int]]:
    return list(Counter(replace(block, layer=0) for block in arch.blocks).items())


@dataclass
class Timing:
    estimate: Estimate
    speeds: Speeds
    work: Workload

    def __post_init__(self) -> None:
        self.config = self.estimate.config
        self.grid = self.estimate.grid
        self.size = item_size(self.estimate.config)

    def phases(self) -> dict[str, float]:
        """Returns each phase's seconds, by the name that a run logs. Rewards other than sharded models are left out."""
        config = self.config
        found = {"rollout": self._prefill() + self._decoding()}
        updates = config.updates_per_step * config.passes_per_step
        for role in self.estimate.models:
            seconds = self._offload(role)
            if role == config.teacher_role:
                seconds += self._pass(role, training=False, teacher_prompts=bool(config.teacher_prompt_column))
            if not role.trains and role != TEACHER:
                seconds += self._pass(role, training=False)
            elif role.trains:
                seconds += config.passes_per_step * self._pass(role, training=True) + updates * self._update(role)
                seconds += self._forward_passes(role) * self._pass(role, training=False)
            found[role.phase] = found.get(role.phase, 0.0) + seconds
        found["sync"] = self._sync()
        return found | {"step": sum(found.values())}

    def _forward_passes(self, role: Role) -> int:
        """Returns the number of passes before training: for values, old log-probs, and with LoRA the reference's."""
        config = self.config
        if role != POLICY:
            return 1
        in_reward = bool(config.kl_coef) and config.kl_in == "reward"
        return (config.updates_per_step * config.passes_per_step > 1 or in_reward) + bool(
            config.kl_coef and not config.has_own_reference
        )

    def _collective(self, ranks: int, stride: int, whole: float | np.ndarray) -> float | np.ndarray:
        """Returns the seconds of an all-gather, reduce-scatter or all-to-all of `whole` bytes.

        Its ranks are `stride` apart.
        """
        if ranks == 1:
            return 0.0
        on_a_node = min(ranks, max(1, self.estimate.hardware.gpus_per_node // stride))
        rate = self.speeds.link if on_a_node == ranks else min(self.speeds.link, on_a_node * self.speeds.network)
        return self.speeds.message * (1 if on_a_node == ranks else 2) + whole * (ranks - 1) / ranks / rate

    def _engine_step(self, tokens: np.ndarray, sampled: np.ndarray, pairs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns the seconds of an engine step. `keys` is how many cached tokens the step reads."""
        arch = self.estimate.models[POLICY]
        tp = self.grid.rollout_tp
        speeds = self.speeds
        size = self.size
        graphed = bool(self.estimate.hardware.gpu_bytes) and not self.config.engine_options.get("enforce_eager")
        head = arch.vocab * arch.hidden / tp
        seconds = 2 * head * sampled / speeds.matmul + head * size / speeds.decoding + ENGINE_STEP * speeds.operation
        seconds = seconds + SAMPLER_PASSES * 4 * arch.vocab * sampled / speeds.memory
        for block, count in _kinds(arch):
            read: float | np.ndarray = block.multiplies
            if isinstance(block, Experts):  # only the experts that some token chose
                read = read * block.count / block.per_token * (1 - (1 - block.per_token / block.count) ** tokens)
            near = np.minimum(1, (getattr(block, "window", None) or np.inf) * tokens / pairs)
            flops = 2 * (block.multiplies * tokens + block.pair_multiplies * pairs * near / ATTENTION_SHARE) / tp
            seconds = seconds + count * (
                flops / speeds.matmul
                + (read / tp + keys * near * block.engine_cache(tp)) * size / speeds.decoding
                + ACTIVATION_PASSES * tokens * (block.activations(tp) + 2 * arch.hidden) * size / speeds.memory
                + (GRAPHED_BLOCK if graphed else ENGINE_BLOCK * speeds.operation)
                + self._collective(tp, 1, 2 * tokens * arch.hidden * size)
            )
        return seconds

    def _prefill(self) -> float:
        """Returns the seconds of prefill.

        A group's prompt is computed once, but for its last cache block, which each sample computes.
        """
        work = self.work
        limits = self.config.engine_limits(self.grid.engines)
        prompts = math.ceil(work.prompts / self.grid.engines)
        block = self.estimate.block_tokens
        others = (work.samples - work.prompts) / self.grid.engines
        unshared = work.prompt_tokens if work.prompt_tokens <= block else (block + 1) / 2  # on average
        tokens = prompts * work.prompt_tokens + others * unshared
        steps = math.ceil(tokens / limits.batched_tokens)
        each = np.array([tokens / steps])
        return steps * float(self._engine_step(each, 0 * each, each * work.prompt_tokens / 2, each)[0])

    def _decoding(self) -> float:
        """Returns the seconds of decoding. The engine stays full while samples wait for a place, and then drains."""
        work = self.work
        estimate = self.estimate
        samples = math.ceil(work.samples / self.grid.engines)
        lengths = work.lengths
        context = work.prompt_tokens + float((lengths**2).mean()) / 2 / work.new_tokens  # of a token, on average
        held = estimate.kv_bytes / estimate.sequence_bytes * self.config.sequence_tokens / context
        batch = max(1.0, min(samples, self.config.engine_limits(self.grid.engines).sequences, held))

        def steps_of(running: np.ndarray, contexts: np.ndarray | float) -> np.ndarray:
            return self._engine_step(running, running, running * contexts, running * contexts)

        if staleness := self.config.max_staleness:  # it never drains, but a group at the limit is awaited
            steps = max(samples * work.new_tokens / batch, lengths[-1] / (staleness + 1))
            return steps * float(steps_of(np.array([samples * work.new_tokens / steps]), context)[0])
        full = (samples - batch) * work.new_tokens / batch * float(steps_of(np.array([batch]), context)[0])
        spans = np.diff(lengths, prepend=0)
        running = batch * (1 - np.arange(len(lengths)) / len(lengths))
        drain = steps_of(np.maximum(1, running), work.prompt_tokens + lengths - spans / 2)
        return full + float(spans @ drain)

    def _pass(self, role: Role, training: bool, teacher_prompts: bool = False) -> float:
        """Returns the seconds of a step's micro-batches in the slowest stage, which has the head, plus the bubble."""
        arch = self.estimate.models[role]
        config = self.config.for_teacher_prompts() if teacher_prompts else self.config
        grid = self.grid
        work = self.work.for_teacher_prompts() if teacher_prompts else self.work
        speeds = self.speeds
        share = work.trained_share / config.updates_per_step / grid.dp
        updates = config.updates_per_step
        tokens = share * work.tokens
        scored = share * work.samples * work.new_tokens
        cut = grid.tp * grid.cp
        count = max(1, math.ceil(tokens / self._batch_tokens(pass_tokens(config))))
        if grid.pp > 1:
            count = max(count, min(2 * grid.pp, math.floor(share * work.prompts)))
        layers = max(grid.chunk_layers(arch.layers))
        again = config.recomputed(layers) / layers if training else 0
        # In forward passes: the products, attention, and everything else.
        products, attention, rest = (
            1 + again + (extra if training else 0) for extra in (1 if arch.lora else 2, 2.5, 2)
        )
        body = 0.0
        for block, number in _kinds(arch):
            pairs = share * work.pairs(getattr(block, "window", None)) if block.pair_multiplies else 0
            flops = 2 * (
                products * block.multiplies * tokens + attention * block.pair_multiplies * pairs / ATTENTION_SHARE
            )
            moved = ACTIVATION_PASSES * tokens / grid.cp * (block.activations(grid.tp) + 2.5 * arch.hidden / grid.tp)
            each = (TRAINER_BLOCK + ROUTING * isinstance(block, Experts)) * speeds.operation
            each += self._exchanges(block, tokens / count / grid.cp)
            body += number * (flops / cut / speeds.matmul + rest * (moved * self.size / speeds.memory + count * each))
        body *= layers * grid.virtual_stages / arch.layers
        weights, trained, _ = elements(arch, grid, grid.pp - 1)
        body += count * (products * weights * self.size + training * 8 * trained) / speeds.memory
        if grid.pp > 1:
            sent = tokens / count / cut * arch.hidden * self.size
            body += count * (1 + training) * grid.virtual_stages * float(self._collective(2, grid.stage_size, 2 * sent))
        logits = 0.0 if arch.value_head else scored * arch.vocab / cut
        twice = training * max(0.0, 1 - KEPT_LOGITS * count / max(1, logits))
        head = logits * (2 * arch.hidden * (products - again + twice) / speeds.matmul)
        head += logits * (1 + training) * HEAD_PASSES * 4 / speeds.memory
        return updates * (body * (1 + (grid.pp - 1) / grid.virtual_stages / count) + head)

    def _batch_tokens(self, most: int) -> float:
        """Returns the tokens of a full micro-batch, given the `most` that one can have."""
        return most

    def _exchanges(self, block: Block, tokens: float) -> float:
        """Returns the seconds of one block's collectives in a forward pass with so many tokens on this rank."""
        grid = self.grid
        row = tokens * self.size
        copies = block.per_token if isinstance(block, Experts) and grid.ep > 1 else 1
        seconds = 2 * self._collective(grid.tp, 1, row * copies * block.hidden)
        if exchanged := block.exchanged(grid.tp, grid.cp):
            seconds += 3 * self._collective(grid.cp, grid.tp, row * exchanged / 3)
        if isinstance(block, Experts):
            seconds += 2 * self._collective(grid.ep, grid.tp, row * copies * block.hidden / grid.tp)
        return float(seconds)

    def _update(self, role: Role) -> float:
        """Returns the seconds to clear and sum the gradients, step the optimizer and gather the new weights."""
        grid = self.grid
        speeds = self.speeds
        arch = self.estimate.models[role]
        _, trained, kept = max(elements(arch, grid, stage) for stage in {0, grid.pp - 1})
        seconds = 4 * trained / speeds.memory
        shared = (trained - kept) * grid.copies / max(1, grid.copies - 1)  # an expert may have no other copy
        seconds += float(self._collective(grid.copies, grid.tp, shared * (4 + self.size)))
        if arch.tied and not arch.lora and grid.pp > 1:
            seconds += float(self._collective(2, grid.size // 2, 8 * arch.vocab * arch.hidden / grid.tp))
        if self.config.optimizer_offload == "on":  # copies overlap the arithmetic
            return seconds + kept * max(1 / speeds.host_optimizer, (4 + self.size) / speeds.host_copy)
        return seconds + kept * OPTIMIZER_BYTES / speeds.memory

    def _offload(self, role: Role) -> float:
        if not is_offloaded(self.config.weight_offload, role):
            return 0.0
        weights = elements(self.estimate.models[role], self.grid, 0)[0] * self.size
        return weights * (1 + role.trains) / self.speeds.host_copy

    def _sync(self) -> float:
        """Returns the seconds of a weight sync.

        What a rank's engine needs and its trainer lacks comes from other stages, or else from its own node.
        """
        grid = self.grid
        arch = self.estimate.models[POLICY]
        needed = engine_elements(arch, grid.rollout_tp) * self.size
        at_hand = min(1, grid.rollout_tp / grid.tp) / grid.pp / grid.ep
        span = grid.size // 2 if grid.pp > 1 else grid.tp * grid.ep // 2 or 1
        return 4 * needed / self.speeds.memory + float(self._collective(2, span, 2 * needed * (1 - at_hand))) * (
            at_hand < 1
        )
