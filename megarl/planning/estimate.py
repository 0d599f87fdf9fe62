"""What a job needs, by phase and part. Stored state is exact, from the weight layouts; activations come from a
formula, which a trace can replace; the rest are the allowances below."""

from dataclasses import dataclass
from functools import cached_property

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.families.model_weights import parameter_count
from megarl.planning import offline_sizes
from megarl.planning.communicators import communicators
from megarl.planning.shard_sizes import (
    GPU_BLOCK_TOKENS,
    cache_block_tokens,
    elements,
    engine_activations,
    engine_elements,
    layer_tokens,
    sequence_cache_bytes,
    widest_in_a_block,
)
from megarl.roles import POLICY, Role
from megarl.runtime import cpu
from megarl.runtime.offload import is_offloaded
from megarl.training.logprobs import KEPT_LOGITS, chunk_entries
from megarl.training.packing import KEYS_PER_BUDGET_TOKEN

GIB = 2**30
CUDA_CONTEXT = 0.75 * GIB
CUDA_GRAPHS = 1.0 * GIB
# Reports from H100 nodes: 0.47 GiB each in vLLM (vllm#46234), and 7 to 10 GB for all of a Megatron job's (verl#6266).
COMMUNICATOR = 0.75 * GIB
FRAGMENTATION = 0.04  # of all that the allocators hold in a phase, unless a trace finds more
HEADROOM = 0.04  # of the card, which the KV cache leaves free
TIGHT = 0.05  # of the card. A plan that leaves less gets a warning
IMBALANCE = 1.5  # the tokens that the busiest expert-parallel rank gets, over its even share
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

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node


def item_size(config: ResolvedConfig) -> int:
    return 2 if config.dtype == "bfloat16" else 4


def pass_tokens(config: ResolvedConfig) -> int:
    """Returns the most tokens in a micro-batch: the budget, unless a sample is larger or the whole step is smaller."""
    if config.is_offline:
        return offline_sizes.pass_tokens(config)
    prompts = config.samples_per_step if config.makes_own_prompts else config.prompts_per_step
    whole_step = prompts * config.max_prompt_tokens + config.samples_per_step * config.max_new_tokens
    if config.has_agent:  # which may begin any number of sequences
        whole_step = config.micro_batch_tokens
    return max(config.sequence_tokens, min(config.micro_batch_tokens, whole_step))


def pass_keys(config: ResolvedConfig, tokens: int) -> int:
    """Returns the most keys that attention gathers for a micro-batch, in which each answer copies its prompt's."""
    if config.is_offline:
        return offline_sizes.pass_keys(config, tokens)
    if config.has_agent:
        return KEYS_PER_BUDGET_TOKEN * tokens
    prompt_copies = min(config.samples_per_prompt * tokens, config.samples_per_step * config.max_prompt_tokens)
    return min(KEYS_PER_BUDGET_TOKEN * tokens, tokens + prompt_copies)


def fullest_stages(grid: ProcessGrid) -> list[int]:
    """Returns the pipeline stages that can have the highest peak.

    The first has the most in flight and the last has the head. Others count only if the user made them deeper.
    """
    return list(range(grid.pp)) if grid.stage_layers else sorted({0, grid.pp - 1})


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
        self.stages = {stage: self._phases(stage) for stage in fullest_stages(self.grid)}

    @property
    def sharded(self) -> dict[Role, Architecture]:
        """The models that Megatron holds."""
        return {role: arch for role, arch in self.models.items() if self.trains or role != POLICY}

    def peak(self, phase: str | None = None) -> float:
        """Returns the highest peak in this phase, or in any, without the KV cache."""
        return max(
            sum(parts.values())
            for phases in self.stages.values()
            for name, parts in phases.items()
            if phase in (None, name)
        )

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

    @property
    def runtime_parts(self) -> Parts:
        """What a card holds outside torch's allocator."""
        return {"CUDA, NCCL, graphs": CUDA_CONTEXT + CUDA_GRAPHS + self.nccl_bytes}

    @property
    def block_tokens(self) -> int:
        """The tokens in a block of vLLM's cache."""
        default = GPU_BLOCK_TOKENS if self.hardware.gpu_bytes else cpu.BLOCK_TOKENS
        base = self.config.engine_options.get("block_size") or default
        return cache_block_tokens(self.models[POLICY], self.grid.rollout_tp, item_size(self.config), base)

    @property
    def sequence_bytes(self) -> int:
        arch = self.models[POLICY]
        size = item_size(self.config)
        return sequence_cache_bytes(arch, self.grid.rollout_tp, size, self.block_tokens, self.config.sequence_tokens)

    @property
    def kv_bytes(self) -> float:
        """The KV cache's size: what is left, but no more than the engine's sequences can fill.

        One spare sequence covers vLLM's reserved block.
        """
        if self.config.kv_cache_gib:
            return self.config.kv_cache_gib * GIB
        useful = (self.config.engine_limits(self.grid.engines).sequences + 1) * self.sequence_bytes
        return max(0.0, min(useful, self._capacity - self.peak("rollout")))

    @property
    def kv_sequences(self) -> int:
        return int(self.kv_bytes * 0.999 // self.sequence_bytes)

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
        on_gpu = bool(self.hardware.gpu_bytes)
        by_stage = []
        for stage in range(self.grid.pp):
            total = HOST_PROCESS if on_gpu else max(map(self.expected, self.stages[0]))
            for role, arch in self.sharded.items():
                weights, _, kept = elements(arch, self.grid, stage)
                if is_offloaded(config.weight_offload, role):
                    total += weights * item_size(config)
                if role.trains and config.optimizer_offload == "on":
                    total += 12 * kept
            by_stage.append(total)
        ranks = [by_stage[self.grid.stage(rank)] for rank in range(self.grid.size)]
        size = self.hardware.gpus_per_node
        return max(sum(ranks[first : first + size]) for first in range(0, len(ranks), size))

    @property
    def checkpoint_bytes(self) -> int:
        trained = sum(parameter_count(arch, trained_only=True) for role, arch in self.models.items() if role.trains)
        return trained * (14 if self.config.dtype == "bfloat16" else 12)

    @property
    def shortfalls(self) -> list[str]:
        hardware = self.hardware
        found = []
        if hardware.gpu_bytes and self.peak() > hardware.gpu_bytes:
            phase = max(next(iter(self.stages.values())), key=self.peak)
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
            return [f"the KV cache cannot hold one full sequence of {self.sequence_bytes / GIB:.3g} GiB"]
        return []

    @property
    def warning(self) -> str | None:
        spare = self.hardware.gpu_bytes - self.peak()
        card = self.hardware.gpu_bytes
        if not 0 <= spare < TIGHT * card:
            return None
        offload = "--optimizer-offload on, " * (self.config.optimizer_offload != "on")
        return (
            f"The plan leaves only {spare / GIB:.1f} GiB of the {card / GIB:.1f} GiB card, and its allowances are "
            f"estimates. For more room, try {offload}a lower {self._pass_size_flag} or another layout."
        )

    @property
    def _pass_size_flag(self) -> str:
        return "--micro-batch-tokens"

    def _phases(self, stage: int) -> dict[str, Parts]:
        size = item_size(self.config)
        engine = {"engine weights": float(size * engine_elements(self.models[POLICY], self.grid.rollout_tp))}
        phases = {"rollout": self._stored(stage) | engine}
        for role in self.sharded:
            parts = self._stored(stage, role, role.trains) | {"activations": self.activations(role, stage)}
            phases[role.phase] = max(phases.get(role.phase, {}), parts, key=lambda found: sum(found.values()))
            if role == self.config.teacher_role and self.config.teacher_prompt_column:
                parts = self._stored(stage, role) | {"activations": self.activations(role, stage, as_teacher=True)}
                phases[role.phase] = max(phases[role.phase], parts, key=lambda found: sum(found.values()))
        phases["sync"] = self._stored(stage, POLICY) | engine
        for phase, parts in phases.items():
            if self.grid.size > 1:
                parts["bridge buffers"] = 4 * min(self.config.bucket_mib * 2**20, engine["engine weights"])
            self._complete(parts, phase, stage)
        return phases

    def _complete(self, parts: Parts, phase: str, stage: int) -> None:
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

    def _stored(self, stage: int, turn: Role | None = None, training: bool = False) -> Parts:
        config = self.config
        size = item_size(self.config)
        parts = {}
        for role, arch in self.sharded.items():
            weights, trained, kept = elements(arch, self.grid, stage)
            if role == turn or not is_offloaded(config.weight_offload, role):
                parts[f"{role} weights"] = float(weights * size)
            if role.trains and config.optimizer_offload == "off":
                parts[f"{role} optimizer"] = kept * self._optimizer_bytes
            if role == turn and training:
                parts["gradients"] = 4.0 * trained
        return parts

    @property
    def _optimizer_bytes(self) -> int:
        """On the device, for a parameter: two moments, and a master weight unless the weight is float32 itself."""
        return 12 if item_size(self.config) == 2 else 8

    def activations(self, role: Role, stage: int, as_teacher: bool = False) -> float:
        """Returns the bytes of a role's own pass, or of its forward pass over the teacher's prompts."""
        sizes = self.config.for_teacher_prompts() if as_teacher else self.config
        trains = role.trains and not as_teacher
        arch = self.models[role]
        grid = self.grid
        size = item_size(self.config)
        tokens = -(-pass_tokens(sizes) // grid.cp)
        keys = pass_keys(sizes, pass_tokens(sizes))
        residual = tokens * size * arch.hidden / grid.tp  # sequence parallelism splits it
        kinds = layer_tokens(arch, grid, stage, IMBALANCE)
        layers = sorted((size * (tokens * own + keys * key) for own, key in kinds.elements()), reverse=True)
        copied_keys = size * keys * max(key for _, key in kinds)
        working = layers[0] + 3 * tokens * size * arch.hidden
        if stage == grid.pp - 1 and not arch.value_head:
            entries = arch.vocab / grid.tp
            working += (
                (8 if size == 4 else 10) * tokens * min(chunk_entries(tokens, bool(self.hardware.gpu_bytes)), entries)
            )
            if trains:
                working += 4 * min(KEPT_LOGITS, tokens * entries)
        if not trains:
            return working
        in_flight = grid.pp - stage if grid.virtual_stages == 1 else grid.pp * (1 + 1 / grid.virtual_stages)
        longest = max(grid.chunk_layers(arch.layers))
        again = min(len(layers), self.config.recomputed(longest) * grid.virtual_stages)
        inputs = 1 if self.config.recomputed(longest) == longest else 2  # of a layer, or of each of its blocks
        kept = again * inputs * residual + sum(layers[: len(layers) - again])
        return in_flight * kept + working + copied_keys + self._widest_gradient(arch, stage)  # keys have one too

    def _widest_gradient(self, arch: Architecture, stage: int) -> float:
        """Returns the bytes of the largest temporary gradient.

        One weight's gradient exists whole before it is added to the buffer; the vocabulary's is the largest.
        """
        if arch.lora:
            return 0.0
        size = item_size(self.config)
        widest = widest_in_a_block(arch, self.grid.ep)
        vocabulary = arch.vocab * arch.hidden * (4 + size) if stage in (0, self.grid.pp - 1) else 0
        return max(widest * size, vocabulary) / self.grid.tp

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
        prompts = min(pass_tokens(config), config.prompts_per_step * config.max_prompt_tokens)
        return config.max_prompt_tokens, pass_tokens(config) if config.has_episodes else prompts

    def _engine_workspace(self) -> float:
        """Returns the bytes of one layer's activations in a full engine step, and of the sampler's float32 logits."""
        arch = self.models[POLICY]
        limits = self.config.engine_limits(self.grid.engines)
        width = 6 * arch.hidden + engine_activations(arch, self.grid.rollout_tp)
        return limits.batched_tokens * width * item_size(self.config) + 6 * 4 * limits.sequences * arch.vocab
