"""What a job needs, by phase and part. Stored state is exact, from the weight layouts; activations come from a
formula, which a trace can replace; the rest are the allowances below."""

import math
from dataclasses import dataclass
from functools import cache

from megarl.config.grid import Grid
from megarl.config.settings import Config
from megarl.families.architecture import Architecture
from megarl.families.catalog import catalog, shapes
from megarl.runtime.residency import parks
from megarl.training.logprobs import CHUNK_ENTRIES, KEPT_LOGITS
from megarl.weights.layouts import engine_layout, held_by, trainer_layout

GIB = 2**30
CUDA_CONTEXT, NCCL, CUDA_GRAPHS = 0.75 * GIB, 1.5 * GIB, 1.0 * GIB
FRAGMENTATION = 0.04  # of all that the allocators hold in a phase
HEADROOM = 0.04  # of the card, which the KV cache leaves free
HOST_PROCESS = 4 * GIB  # Python, the libraries, staging buffers and reward workers, for each rank
CPU_PROCESS = 0.9 * GIB  # the same without CUDA

Parts = dict[str, float]


@dataclass(frozen=True)
class Hardware:
    nodes: int
    gpus_per_node: int
    gpu_bytes: float  # 0 without GPUs: the ranks then share the host's memory
    host_bytes: float

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node


def item_size(config: Config) -> int:
    return 2 if config.dtype == "bfloat16" else 4


def engine_limits(config: Config, engines: int) -> tuple[int, int]:
    """The most sequences, and tokens, in one engine step."""
    samples = max(-(-config.samples_per_step // engines), 64 if config.eval_data else 1)
    sequences = config.engine_options.get("max_num_seqs", min(256, samples))
    tokens = max(sequences, min(8192, sequences * config.max_tokens))
    return sequences, config.engine_options.get("max_num_batched_tokens", tokens)


def pass_tokens(config: Config, grid: Grid) -> int:
    """The most tokens in one micro-batch: the budget, unless one sample is larger or the whole step is smaller."""
    whole_step = config.prompts_per_step * config.max_prompt_tokens + config.samples_per_step * config.max_new_tokens
    return max(config.max_tokens, min(config.micro_batch_tokens, whole_step))


@cache
def _elements(arch: Architecture, grid: Grid, stage: int) -> tuple[int, int, float]:
    """On one rank of a stage: all weights, trained weights, and those whose optimizer state it keeps."""
    rank = stage * grid.tp * grid.dp
    sizes = {name: rows * cols for name, (rows, cols) in trainer_layout(arch, grid, rank).shapes.items()}
    trained = [weight for weight in held_by(arch, grid, rank) if weight.trained]
    kept = sum(sizes[weight.name] / grid.dp * (1 if weight.expert is None else grid.ep) for weight in trained)
    return sum(sizes.values()), sum(sizes[weight.name] for weight in trained), kept


@cache
def _engine_elements(arch: Architecture, tp: int) -> int:
    return engine_layout(arch, tp, 0).elements


def parameter_count(arch: Architecture, trained_only: bool = False) -> int:
    return sum(map(math.prod, shapes([w for w in catalog(arch) if w.trained or not trained_only]).values()))


def training_flops(arch: Architecture) -> float:
    """For one token's matrix multiplies, forward and backward. Attention and recompute are left out."""
    flops = 0.0
    for weight in catalog(arch)[1:]:  # the embedding is a lookup
        used = 1 if weight.expert is None else arch.experts_per_token / arch.experts
        flops += used * (6 if weight.trained else 4) * weight.cols * sum(rows for _, rows in weight.parts)
    return flops


@dataclass
class Estimate:
    config: Config
    grid: Grid
    models: dict[str, Architecture]
    hardware: Hardware
    traced: dict[int, dict[str, int]] | None = None  # [stage][phase] -> the peak of torch's tensors

    def __post_init__(self) -> None:
        self.stages = {stage: self._phases(stage) for stage in self.traced or range(self.grid.pp)}

    def peak(self, phase: str | None = None) -> float:
        """Without the KV cache."""
        return max(
            sum(parts.values())
            for phases in self.stages.values()
            for name, parts in phases.items()
            if phase in (None, name)
        )

    def expected(self, phase: str) -> float:
        """What a run should measure in a phase: the whole card, or without one the whole process."""
        return self.peak(phase) + self.kv_bytes * (phase == "rollout") + CPU_PROCESS * (not self.hardware.gpu_bytes)

    @property
    def sequence_bytes(self) -> int:
        arch = self.models["policy"]
        heads, blocks = max(1, arch.kv_heads // self.grid.rollout_tp), -(-self.config.max_tokens // 16)
        return 2 * arch.layers * heads * arch.head_size * item_size(self.config) * 16 * blocks

    @property
    def kv_bytes(self) -> float:
        """What is left, but no more than the engine's sequences can fill. One spare covers vLLM's reserved block."""
        if self.config.kv_cache_gib:
            return self.config.kv_cache_gib * GIB
        useful = (engine_limits(self.config, self.grid.engines)[0] + 1) * self.sequence_bytes
        return max(0.0, min(useful, self._capacity - self.peak("rollout")))

    @property
    def kv_sequences(self) -> int:
        return int(self.kv_bytes * 0.999 // self.sequence_bytes)

    @property
    def _capacity(self) -> float:
        """Of one device. Without GPUs, half of a rank's share of the host goes to the cache at most."""
        hardware = self.hardware
        return (1 - HEADROOM) * hardware.gpu_bytes or (
            hardware.host_bytes / hardware.gpus_per_node + self.peak("rollout")
        ) / 2

    @property
    def host_bytes(self) -> float:
        """On the fullest node."""
        config, on_gpu, by_stage = self.config, bool(self.hardware.gpu_bytes), []
        for stage in range(self.grid.pp):
            total = HOST_PROCESS if on_gpu else CPU_PROCESS + max(self.peak(), self.peak("rollout") + self.kv_bytes)
            for role, arch in self.models.items():
                weights, _, kept = _elements(arch, self.grid, stage)
                total += weights * item_size(config) * parks(config.weight_offload, role)
                total += 12 * kept * (role in ("policy", "critic") and config.optimizer_offload == "on")
            by_stage.append(total)
        ranks, size = [by_stage[self.grid.stage(rank)] for rank in range(self.grid.size)], self.hardware.gpus_per_node
        return max(sum(ranks[first : first + size]) for first in range(0, len(ranks), size))

    @property
    def checkpoint_bytes(self) -> int:
        trained = sum(parameter_count(self.models[role], True) for role in ("policy", "critic") if role in self.models)
        return trained * (14 if self.config.dtype == "bfloat16" else 12)

    @property
    def shortfalls(self) -> list[str]:
        hardware, found = self.hardware, []
        if hardware.gpu_bytes and self.peak() > hardware.gpu_bytes:
            phase = max(next(iter(self.stages.values())), key=self.peak)
            found.append(
                f"the {phase} phase needs {self.peak() / GIB:.1f} GiB of a {hardware.gpu_bytes / GIB:.1f} GiB GPU"
            )
        elif hardware.gpu_bytes and self.peak("rollout") + self.kv_bytes > hardware.gpu_bytes + 2**20:
            found.append(
                f"a {self.kv_bytes / GIB:.1f} GiB KV cache does not fit beside {self.peak('rollout') / GIB:.1f} GiB"
            )
        elif self.kv_sequences < 1:
            found.append(f"the KV cache cannot hold one full sequence of {self.sequence_bytes / GIB:.3g} GiB")
        if self.host_bytes > hardware.host_bytes:
            found.append(
                f"a node needs {self.host_bytes / GIB:.1f} GiB of host memory and has {hardware.host_bytes / GIB:.0f}"
            )
        return found

    def _phases(self, stage: int) -> dict[str, Parts]:
        config, size, policy = self.config, item_size(self.config), self.models["policy"]
        turns = {role: role.split()[0] for role in self.models}
        phases: dict[str, Parts] = {}
        for turn, phase in {"rollout": "rollout", **turns, "sync": "sync"}.items():
            parts = self._stored(stage, "policy" if turn == "sync" else turn, training=turn in ("policy", "critic"))
            if self.grid.size > 1:
                parts["bridge buffers"] = min(
                    4 * config.bucket_mib * 2**20, 4 * size * _engine_elements(policy, self.grid.rollout_tp)
                )
            if turn in ("rollout", "sync"):
                parts["engine weights"] = size * _engine_elements(policy, self.grid.rollout_tp)
            if self.traced:
                parts["activations"] = max(0, self.traced[stage][phase] - sum(parts.values()))
            elif turn in self.models:
                parts["activations"] = self.activations(turn, stage)
            phases[phase] = max(phases.get(phase, {}), parts, key=lambda candidate: sum(candidate.values()))
        for phase, parts in phases.items():
            if phase == "rollout":
                parts["engine workspace"] = self._engine_workspace()
            if self.hardware.gpu_bytes:
                parts["fragmentation"] = FRAGMENTATION * sum(parts.values())
                parts["CUDA, NCCL, graphs"] = CUDA_CONTEXT + NCCL * (self.grid.size > 1) + CUDA_GRAPHS
        return phases

    def _stored(self, stage: int, turn: str, training: bool) -> Parts:
        config, size, parts = self.config, item_size(self.config), {}
        for role, arch in self.models.items():
            weights, trained, kept = _elements(arch, self.grid, stage)
            if role == turn or not parks(config.weight_offload, role):
                parts[f"{role} weights"] = float(weights * size)
            if role in ("policy", "critic") and config.optimizer_offload != "on":
                parts[f"{role} optimizer"] = kept * (12 if size == 2 else 8)
            if role == turn and training:
                parts["gradients"] = 4.0 * trained
        return parts

    def activations(self, role: str, stage: int) -> float:
        arch, grid, size = self.models[role], self.grid, item_size(self.config)
        tokens, fanout = pass_tokens(self.config, grid), max(1, arch.experts_per_token)
        trains, residual = role in ("policy", "critic"), arch.hidden / grid.tp  # sequence parallelism splits it
        attention = (4 * arch.heads + 8 * max(arch.kv_heads, grid.tp)) * arch.head_size / grid.tp
        routed = 4 * fanout * arch.hidden + 4 * arch.experts if arch.experts else 0
        layer = tokens * size * (5 * residual + attention + 3 * fanout * arch.mlp / grid.tp + routed)
        working = layer + 3 * tokens * size * arch.hidden
        if stage == grid.pp - 1 and not arch.value_head:
            entries = arch.vocab / grid.tp
            working += 8 * tokens * min(CHUNK_ENTRIES, entries) + 4 * min(KEPT_LOGITS, tokens * entries) * trains
        if not trains:
            return working
        layers = len(grid.layers_on(stage, arch.layers))
        in_flight = grid.pp - stage if grid.virtual_stages == 1 else grid.pp * (1 + 1 / grid.virtual_stages)
        kept = in_flight * layers * (tokens * size * residual if self.config.recompute == "on" else layer)
        # One weight's gradient exists whole before it is added to the buffer; the vocabulary's is the largest.
        widest = max(2 * arch.mlp * size, arch.vocab * (4 + size) * (stage in (0, grid.pp - 1)))
        return kept + working + (0 if arch.lora else widest * arch.hidden / grid.tp)

    def _engine_workspace(self) -> float:
        """One layer's activations for a full engine step, and the sampler's float32 copies of the logits."""
        arch, (sequences, tokens) = self.models["policy"], engine_limits(self.config, self.grid.engines)
        width = 6 * arch.hidden + max(1, arch.experts_per_token) * (3 * arch.mlp / self.grid.rollout_tp + arch.hidden)
        return tokens * width * item_size(self.config) + 6 * 4 * sequences * arch.vocab
