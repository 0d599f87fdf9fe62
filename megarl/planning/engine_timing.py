"""How long generation takes: prefill, and decoding as the batch drains."""

import math
from dataclasses import dataclass

import numpy as np

from megarl.families.attention import LatentAttention
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts
from megarl.planning.estimate import Estimate, item_size
from megarl.planning.gpu_specs import ACTIVATION_PASSES, ATTENTION_SHARE, Speeds
from megarl.planning.links import Links
from megarl.planning.shard_sizes import block_kinds
from megarl.planning.workload import Workload
from megarl.roles import POLICY

# Host overheads, counted in operations started from Python.
ENGINE_BLOCK = 60  # a block in an eager engine
ENGINE_STEP = 300  # vLLM's own work in a step
GRAPHED_BLOCK = 20e-6  # seconds for a block's half a dozen kernels in a CUDA graph, however little they do
SAMPLER_PASSES = 12  # how often each logit that is sampled from is read or written


@dataclass
class EngineTiming:
    """The time of one attention replica. Those of an engine step together, and are taken to be equally full."""

    estimate: Estimate
    speeds: Speeds
    work: Workload

    def __post_init__(self) -> None:
        self.config = self.estimate.config
        self.grid = self.estimate.grid
        self.arch = self.estimate.models[POLICY]
        self.size = item_size(self.config)
        self.links = Links(self.speeds, self.estimate.hardware.gpus_per_node)

    def seconds(self) -> float:
        return self.prefill() + self.decoding()

    def prefill(self) -> float:
        """Returns the seconds of prefill.

        A group's prompt is computed once, but for its last cache block, which each sample computes.
        """
        work = self.work
        prompts = math.ceil(work.prompts / self.grid.engines)
        block = self.estimate.block_tokens
        others = (work.samples - work.prompts) / self.grid.engines
        unshared = work.prompt_tokens if work.prompt_tokens <= block else (block + 1) / 2  # on average
        tokens = prompts * work.prompt_tokens + others * unshared
        steps = math.ceil(tokens / self.estimate.engine_limits.batched_tokens)
        each = np.array([tokens / steps])
        return steps * float(self._step(each, work.prompt_context, decodes=False)[0])

    def decoding(self) -> float:
        """Returns the seconds of decoding. The engine stays full while samples wait for a place, and then drains."""
        work = self.work
        estimate = self.estimate
        samples = math.ceil(work.samples / self.grid.engines)
        lengths = work.lengths
        context = work.response_context
        held = estimate.kv_bytes / estimate.sequence_bytes * self.config.sequence_tokens / context
        if estimate.prefill_bytes:  # with windows or states, the cache is not in proportion to the length
            held = (estimate.kv_bytes - estimate.prefill_bytes) / estimate.cache_bytes(math.ceil(context))
        batch = max(1.0, min(samples, estimate.engine_limits.sequences, held))
        if staleness := self.config.max_staleness:  # it never drains, but a group at the limit is awaited
            steps = max(samples * work.new_tokens / batch, lengths[-1] / (staleness + 1))
            return steps * float(self._step(np.array([samples * work.new_tokens / steps]), context)[0])
        spans = np.diff(lengths, prepend=0)
        running = batch * (1 - np.arange(len(lengths)) / len(lengths))
        steps_at = np.append(spans, (samples - batch) * work.new_tokens / batch)  # as it drains, and while it is full
        contexts = np.append(work.unfinished_prompts + lengths - spans / 2, context)
        return float(steps_at @ self._step(np.append(running, batch), contexts))

    def _step(self, running: np.ndarray, context: np.ndarray | float, decodes: bool = True) -> np.ndarray:
        """Returns the seconds of an engine step over so many of a replica's tokens, each after `context` others."""
        arch = self.arch
        tp = self.grid.rollout_tp
        speeds = self.speeds
        tokens = np.maximum(1, running)  # the slowest replica's
        all_tokens = np.maximum(1, running * self.grid.rollout_dp)
        sampled = tokens * decodes
        graphed = bool(self.estimate.hardware.gpu_bytes) and not self.config.engine_options.get("enforce_eager")
        head = arch.vocab * arch.hidden / tp
        seconds = sampled * (2 * head / speeds.matmul + SAMPLER_PASSES * 4 * arch.vocab / speeds.memory)
        seconds += head * self.size / speeds.decoding + ENGINE_STEP * speeds.operation
        seconds += 2 * self.links.gather(self.grid.rollout_dp, tp, 0.0)  # the replicas agree on the step's size
        each = GRAPHED_BLOCK if graphed else ENGINE_BLOCK * speeds.operation
        for block, count in block_kinds(arch):
            moved = ACTIVATION_PASSES * tokens * (block.activations(tp) + 2 * arch.hidden) * self.size
            ranks = 1 if block.has_whole_projections else tp
            summed = self.links.gather(ranks, 1, 2 * tokens * arch.hidden * self.size)
            seconds += count * (
                each + moved / speeds.memory + summed + self._attention(block, tokens, context, decodes)
            )
            if isinstance(block, Experts):
                seconds += count * self._experts(block, tokens, all_tokens)
            else:
                seconds += count * self._products(block.multiplies / ranks * tokens, block.multiplies / ranks)
        return seconds

    def _products(self, multiplies: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
        """Returns the seconds of so many multiplies by projections, which read so many weights."""
        in_fp8 = self.arch.engine_fp8
        rate = self.speeds.matmul * (self.speeds.fp8_gain if in_fp8 else 1)
        return 2 * multiplies / rate + weights * (1 if in_fp8 else self.size) / self.speeds.decoding

    def _attention(self, block: Block, tokens: np.ndarray, context: np.ndarray | float, decodes: bool) -> np.ndarray:
        """Returns the seconds of attention, or of reading and writing a recurrent state."""
        tp = self.grid.rollout_tp
        pairs = tokens * np.minimum(context, getattr(block, "window", None) or np.inf)
        multiplies = block.pair_multiplies
        if decodes and isinstance(block, LatentAttention):  # each head reads the latent itself, as its key and value
            multiplies = block.heads * (block.engine_cache(tp) + block.latent)
        key_size = 1 if self.config.kv_cache_dtype == "fp8" else self.size
        read = (pairs if decodes else tokens) * block.engine_cache(tp) * key_size
        read = read + decodes * tokens * 2 * block.state_bytes(tp, self.size)
        return 2 * multiplies / tp * pairs / ATTENTION_SHARE / self.speeds.matmul + read / self.speeds.decoding

    def _experts(self, block: Experts, tokens: np.ndarray, all_tokens: np.ndarray) -> np.ndarray:
        """Returns the seconds of a block's experts. A rank reads only those that some token of the engine chose."""
        grid = self.grid
        expert = block.expert_multiplies
        shared = (block.multiplies - block.per_token * expert) / grid.rollout_tp
        chosen = 1 - (1 - block.per_token / block.count) ** all_tokens  # the share of the experts
        held = block.count / grid.engine_size
        read = held * chosen
        if grid.rollout_dp > 1:  # they are whole, so all wait for the rank that has the most: the expected maximum
            spread = np.sqrt(2 * math.log(grid.engine_size) * held * chosen * (1 - chosen))
            read = np.clip(read + spread, 1, held)
        multiplies = all_tokens * block.per_token * expert / grid.engine_size + tokens * shared
        exchange = self.links.gather(grid.rollout_dp, grid.rollout_tp, all_tokens * block.expert_hidden * self.size)
        return self._products(multiplies, read * expert + shared) + 2 * exchange
