"""What a job needs, by phase and part. Stored state is exact, from the weight layouts; activations come from a
formula, which a trace can replace; the rest are the allowances below."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

from megarl.config.process_grid import ProcessGrid
from megarl.config.rollout import EngineLimits
from megarl.config.root_config import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.families.model_weights import parameter_count
from megarl.planning import engine_sizes, offline_sizes
from megarl.planning.activations import MicroBatchSize, forward_bytes, training_bytes
from megarl.planning.communicators import communicators
from megarl.planning.shard_sizes import adapted_tensors, elements, trainer_grid
from megarl.roles import POLICY, Role
from megarl.runtime import cpu
from megarl.runtime.offload import is_offloaded, syncs_from_host
from megarl.training.packing import KEYS_PER_BUDGET_TOKEN

GIB = 2**30
CUDA_CONTEXT = 0.75 * GIB
CUDA_GRAPHS = 1.0 * GIB
# Reports from H100 nodes: 0.47 GiB each in vLLM (vllm#46234), and 7 to 10 GB for all of a Megatron job's (verl#6266).
COMMUNICATOR = 0.75 * GIB
FRAGMENTATION = 0.04  # of all that the allocators hold in a phase, unless a trace finds more
HEADROOM = 0.04  # of the card, which the KV cache leaves free
TIGHT = 0.05  # of the card. A plan that leaves less gets a warning
HOST_PROCESS = 4 * GIB  # Python, the libraries, staging buffers and reward workers, for each rank
CPU_PROCESS = 0.9 * GIB  # the same without CUDA

Models = dict[Role, Architecture]
Parts = dict[str, float]


@dataclass(frozen=True)
class Traced:
    """Peak bytes on one rank, by phase."""

    tensors: dict[str, int]
    held: dict[str, int]  # those, and the free parts of the allocator's segments that they lie in


@dataclass(frozen=True)
class Hardware:
    nodes: int
    gpus_per_node: int
    gpu_bytes: float  # 0 without GPUs: the ranks then share the host's memory
    host_bytes: float
    card: str = ""  # its name in the table of rates, if it has one

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node


def item_size(config: ResolvedConfig) -> int:
    return 2 if config.dtype == "bfloat16" else 4


def pass_tokens(config: ResolvedConfig) -> int:
    """Returns the most tokens in a micro-batch: the budget, unless a sample is larger or the whole step is smaller.

    A step may be all of one task.
    """
    if config.is_offline:
        return offline_sizes.pass_tokens(config)
    whole_step = max(
        (config.samples_per_step if environment else config.prompts_per_step) * prompt
        + config.samples_per_step * response
        for prompt, response, environment in config.of_tasks("max_prompt_tokens", "max_new_tokens", "environment")
    )
    if _has_agent(config):  # which may begin any number of sequences
        whole_step = config.micro_batch_tokens
    return max(config.sequence_tokens, min(config.micro_batch_tokens, whole_step))


def pass_keys(config: ResolvedConfig, tokens: int) -> int:
    """Returns the most keys that attention gathers for a micro-batch, in which each answer copies its prompt's."""
    if config.is_offline:
        return offline_sizes.pass_keys(config, tokens)
    if _has_agent(config):
        return KEYS_PER_BUDGET_TOKEN * tokens
    prompt_copies = min(config.samples_per_prompt * tokens, config.samples_per_step * config.longest_prompt)
    return min(KEYS_PER_BUDGET_TOKEN * tokens, tokens + prompt_copies)


def _has_agent(config: ResolvedConfig) -> bool:
    return any(map(any, config.of_tasks("agent", "agent_command")))


def fullest_stages(grid: ProcessGrid) -> list[int]:
    """Returns the pipeline stages that can have the highest peak.

    The first has the most in flight and the last has the head. Others count only if the user made them deeper.
    """
    return list(range(grid.pp)) if grid.stage_layers else sorted({0, grid.pp - 1})


@cache
def _first_equal(arch: Architecture) -> Architecture:
    """Returns one object for all equal architectures, which the planner's caches then need not compare by block."""
    return arch


@cache
def _stages_of_nodes(grid: ProcessGrid, per_node: int) -> set[tuple[int, ...]]:
    """Returns the stages of a node's ranks, for each distinct node."""
    return {tuple(map(grid.stage, range(first, first + per_node))) for first in range(0, grid.size, per_node)}


@dataclass
class Estimate:
    """The memory of a job whose trainers take turns with an engine. `OfflineEstimate` is that of one without."""

    config: ResolvedConfig
    grid: ProcessGrid
    models: dict[Role, Architecture]
    hardware: Hardware
    traced: dict[int, Traced] | None = None  # by stage
    trains: bool = True

    def __post_init__(self) -> None:
        self.models = {role: _first_equal(arch) for role, arch in self.models.items()}
        self._known: dict[tuple[str, int], Parts] = {}  # most plans that are tried are asked for one phase only

    def changed(self, **settings: Any) -> Self:
        """Returns the plan with other memory settings."""
        return replace(self, config=self.config.replace(**settings))

    @cached_property
    def sharded(self) -> dict[Role, Architecture]:
        """The models that Megatron holds."""
        return {role: arch for role, arch in self.models.items() if self.trains or role != POLICY}

    @property
    def syncs_from_host(self) -> bool:
        return self.trains and syncs_from_host(self.config.weight_offload, bool(self.models[POLICY].lora))

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(["rollout", *(role.phase for role in self.sharded), "sync"]))

    @property
    def stages(self) -> dict[int, dict[str, Parts]]:
        """The parts of each phase, on each stage that can have the highest peak."""
        return {stage: {name: self.parts(name, stage) for name in self.phases} for stage in fullest_stages(self.grid)}

    def parts(self, phase: str, stage: int) -> Parts:
        if (phase, stage) not in self._known:
            self._known[phase, stage] = self._completed(self._tensors(phase, stage), phase, stage)
        return self._known[phase, stage]

    def peak(self, phase: str | None = None) -> float:
        """Returns the highest peak in this phase, or in any, without the KV cache."""
        names = [phase] if phase else self.phases
        return max(sum(self.parts(name, stage).values()) for stage in fullest_stages(self.grid) for name in names)

    def expected(self, phase: str) -> float:
        """Returns what a run should measure in a phase: the whole card, or without one the whole process."""
        cache = self.kv_bytes if phase == "rollout" else 0
        return self.peak(phase) + cache + (0 if self.hardware.gpu_bytes else CPU_PROCESS)

    @cached_property
    def communicators(self) -> dict[str, int]:
        balances_experts = bool(self.config.moe_balance_coef)
        return communicators(self.grid, self.models, balances_experts, with_engine=not self.config.is_offline)

    @property
    def nccl_bytes(self) -> float:
        return COMMUNICATOR * sum(self.communicators.values())

    @cached_property
    def runtime_parts(self) -> Parts:
        """What a card holds outside torch's allocator."""
        return {"CUDA, NCCL, graphs": CUDA_CONTEXT + CUDA_GRAPHS + self.nccl_bytes}

    @cached_property
    def engine_limits(self) -> EngineLimits:
        return self.config.engine_limits(self.grid.engines)

    @cached_property
    def engine_bytes(self) -> int:
        """The engine's weights on a rank."""
        grid = self.grid
        size = item_size(self.config)
        return engine_sizes.engine_weight_bytes(self.models[POLICY], grid.rollout_tp, grid.rollout_dp, size)

    @property
    def block_tokens(self) -> int:
        """The tokens in a block of vLLM's cache."""
        config = self.config
        default = engine_sizes.GPU_BLOCK_TOKENS if self.hardware.gpu_bytes else cpu.BLOCK_TOKENS
        base = config.engine_options.get("block_size") or default
        shard = (self.models[POLICY], self.grid.rollout_tp, item_size(config))
        return engine_sizes.cache_block_tokens(*shard, base, config.kv_cache_dtype == "fp8")

    @cached_property
    def sequence_bytes(self) -> int:
        return self.cache_bytes(self.config.sequence_tokens)

    @cached_property
    def prefill_bytes(self) -> int:
        """What windows and recurrent states take beyond that while a prompt is prefilled. A cache needs it once."""
        return self.cache_bytes(self.config.sequence_tokens, self.engine_limits.batched_tokens) - self.sequence_bytes

    def cache_bytes(self, tokens: int, step_tokens: int = 1) -> int:
        """Returns what a sequence of so many tokens takes of a rank's cache."""
        config = self.config
        shard = (self.models[POLICY], self.grid.rollout_tp, item_size(config))
        in_fp8 = config.kv_cache_dtype == "fp8"
        return engine_sizes.sequence_cache_bytes(*shard, self.block_tokens, tokens, in_fp8, step_tokens)

    @cached_property
    def kv_bytes(self) -> float:
        """The KV cache's size: what is left, but no more than the engine's sequences can fill.

        One spare sequence covers vLLM's reserved block.
        """
        if self.config.kv_cache_gib:
            return self.config.kv_cache_gib * GIB
        useful = (self.engine_limits.sequences + 1) * self.sequence_bytes + self.prefill_bytes
        return max(0.0, min(useful, self._capacity - self.peak("rollout")))

    @property
    def kv_sequences(self) -> int:
        """The full-length sequences in the cache of one attention replica."""
        return self.sequences_held(self.config.sequence_tokens)

    def sequences_held(self, tokens: int) -> int:
        return int(max(0, self.kv_bytes * 0.999 - self.prefill_bytes) // self.cache_bytes(tokens))

    @property
    def _capacity(self) -> float:
        """The usable bytes of one device. Without GPUs, the cache gets at most half of a rank's share of the host."""
        hardware = self.hardware
        if hardware.gpu_bytes:
            return (1 - HEADROOM) * hardware.gpu_bytes
        return (hardware.host_bytes / hardware.gpus_per_node + self.peak("rollout")) / 2

    @cached_property
    def host_bytes(self) -> float:
        """The host memory that the fullest node needs."""
        config = self.config
        grid = trainer_grid(self.grid)
        process = HOST_PROCESS if self.hardware.gpu_bytes else max(map(self.expected, self.phases))
        by_stage = [process] * grid.pp
        for role, arch in self.sharded.items():
            weight_bytes = item_size(config) * is_offloaded(config.weight_offload, role)
            optimizer_bytes = 12 * (role.trains and config.optimizer_offload == "on")
            for stage in range(grid.pp) if weight_bytes or optimizer_bytes else ():
                held = elements(arch, grid, stage)
                by_stage[stage] += weight_bytes * held.weights + optimizer_bytes * held.optimized
        nodes = _stages_of_nodes(grid, self.hardware.gpus_per_node)
        return max(sum(by_stage[stage] for stage in stages) for stages in nodes)

    @property
    def checkpoint_bytes(self) -> int:
        trained = sum(parameter_count(arch, trained_only=True) for role, arch in self.models.items() if role.trains)
        return trained * (14 if self.config.dtype == "bfloat16" else 12)

    @cached_property
    def shortfalls(self) -> list[str]:
        hardware = self.hardware
        found = []
        if hardware.gpu_bytes and self.peak() > hardware.gpu_bytes:
            phase = max(self.phases, key=self.peak)
            found.append(
                f"the {phase} phase needs {self.peak() / GIB:.1f} GiB of a {hardware.gpu_bytes / GIB:.1f} GiB GPU"
            )
        else:
            found += self._cache_shortfalls()
        if self.host_bytes > hardware.host_bytes:
            found.append(
                f"a node needs {self.host_bytes / GIB:.1f} GiB of host memory and has {hardware.host_bytes / GIB:.0f}"
            )
        return found

    def _cache_shortfalls(self) -> list[str]:
        card = self.hardware.gpu_bytes
        if card and self.peak("rollout") + self.kv_bytes > card + 2**20:
            return [
                f"a {self.kv_bytes / GIB:.1f} GiB KV cache does not fit beside {self.peak('rollout') / GIB:.1f} GiB"
            ]
        if self.kv_sequences < 1:
            needed = self.sequence_bytes + self.prefill_bytes
            return [f"the KV cache cannot hold one full sequence of {needed / GIB:.3g} GiB"]
        return []

    @property
    def is_tight(self) -> bool:
        """Whether it fits the card with less to spare than the allowances may be off by."""
        card = self.hardware.gpu_bytes
        return bool(card) and 0 <= card - self.peak() < TIGHT * card

    def _tensors(self, phase: str, stage: int) -> Parts:
        """Returns the parts of a phase that a trace shows too."""
        if phase in ("rollout", "sync"):
            parts = self._stored(stage, POLICY if phase == "sync" and not self.syncs_from_host else None)
            parts["engine weights"] = float(self.engine_bytes)
            if phase == "sync" and (adapted := adapted_tensors(self.models[POLICY])):
                largest = max(adapted) / max(self.grid.tp, self.grid.rollout_tp)
                parts["activations"] = largest * (8 + 8 + item_size(self.config))  # a shard, merged in float64
            if phase == "sync" and self.syncs_from_host:  # or the vocabulary's shard, which is fetched whole
                arch = self.models[POLICY]
                fetched = arch.vocab * arch.hidden * item_size(self.config) / self.grid.tp
                parts["activations"] = max(parts["activations"], fetched)
        else:
            turns = (turn for role in self.sharded if role.phase == phase for turn in self._turns(role, stage))
            parts = max(turns, key=lambda turn: sum(turn.values()))
        if self.grid.size > 1:
            parts["bridge buffers"] = 4 * min(self.config.bucket_mib * 2**20, self.engine_bytes)
        return parts

    def _turns(self, role: Role, stage: int) -> list[Parts]:
        """Returns the parts of a role's own pass, and of its pass over the teacher's prompts if it has one."""
        turns = [self._stored(stage, role, role.trains) | {"activations": self.activations(role, stage)}]
        if self.config.teacher_prompt_column and role == self.config.teacher_role:
            turns.append(self._stored(stage, role) | {"activations": self.activations(role, stage, as_teacher=True)})
        return turns

    def _completed(self, parts: Parts, phase: str, stage: int) -> Parts:
        """Replaces the activations with the trace's, if there is one, and adds what no trace shows."""
        if self.traced:
            parts.pop("activations", None)
            parts["activations"] = max(0, self.traced[stage].tensors[phase] - sum(parts.values()))
        if tower := self._tower_activations(phase, stage):
            parts["tower activations"] = tower
        if phase == "rollout":
            parts["engine workspace"] = self._engine_workspace()
        if self.hardware.gpu_bytes:
            stuck = self.traced[stage].held[phase] - self.traced[stage].tensors[phase] if self.traced else 0
            parts["fragmentation"] = max(FRAGMENTATION * sum(parts.values()), stuck)
            parts |= self.runtime_parts
        return parts

    def _stored(self, stage: int, turn: Role | None = None, training: bool = False) -> Parts:
        config = self.config
        parts = {}
        for role, arch in self.sharded.items():
            held = elements(arch, trainer_grid(self.grid), stage)
            if role == turn or not is_offloaded(config.weight_offload, role):
                parts[f"{role} weights"] = float(held.weights * item_size(config))
            if role.trains and config.optimizer_offload == "off":
                parts[f"{role} optimizer"] = held.optimized * self._optimizer_bytes
            if role == turn and training:
                parts["gradients"] = 4.0 * held.trained
        return parts

    @property
    def _optimizer_bytes(self) -> int:
        """On the device, for a parameter: two moments, and a master weight unless the weight is float32 itself."""
        return 12 if item_size(self.config) == 2 else 8

    @cached_property
    def _micro_batch(self) -> MicroBatchSize:
        return self._micro_batch_of(self.config)

    def _micro_batch_of(self, sizes: ResolvedConfig) -> MicroBatchSize:
        tokens = pass_tokens(sizes)
        return MicroBatchSize(tokens, pass_keys(sizes, tokens), item_size(sizes), bool(self.hardware.gpu_bytes))

    def activations(self, role: Role, stage: int, as_teacher: bool = False) -> float:
        """Returns the bytes of a role's own pass, or of its forward pass over the teacher's prompts."""
        arch = self.models[role]
        grid = trainer_grid(self.grid)
        if as_teacher:
            return forward_bytes(arch, grid, stage, self._micro_batch_of(self.config.for_teacher_prompts()))
        if not role.trains:
            return forward_bytes(arch, grid, stage, self._micro_batch)
        return training_bytes(arch, grid, stage, self._micro_batch, self.config.recomputed(arch.layers))

    def _tower_activations(self, phase: str, stage: int) -> float:
        """Returns the bytes of the vision tower's activations."""
        role = POLICY if phase == "rollout" else next((role for role in self.models if role.phase == phase), None)
        if role is None or not (vision := self.models[role].vision) or (stage and phase != "rollout"):
            return 0.0
        inputs, layer = vision.activations
        size = item_size(self.config)
        in_an_image, in_a_pass = self._image_tokens()
        working = size * layer * in_an_image
        if phase == "rollout" or not vision.trained:
            return working
        kept = vision.depth * (inputs if self.config.recomputed(1) else layer)
        return working + size * kept * self.grid.pp * in_a_pass

    def _image_tokens(self) -> tuple[int, int]:
        """Returns the most tokens of one image, and of a micro-batch's images. At worst a prompt is one image."""
        config = self.config
        tokens = self._micro_batch.tokens
        has_episodes = any(map(any, config.of_tasks("tools", "environment", "agent", "agent_command")))
        prompts = min(tokens, config.prompts_per_step * config.longest_prompt)
        return config.longest_prompt, tokens if has_episodes else prompts

    def _engine_workspace(self) -> float:
        """Returns the bytes of one layer's activations in a full engine step, and of the sampler's float32 logits."""
        arch = self.models[POLICY]
        limits = self.engine_limits
        width = 6 * arch.hidden + engine_sizes.engine_activations(arch, self.grid.rollout_tp, self.grid.rollout_dp)
        return limits.batched_tokens * width * item_size(self.config) + 6 * 4 * limits.sequences * arch.vocab
