"""How long each phase of a step takes, from its operations, bytes and messages."""

from dataclasses import dataclass, replace

from megarl.config.root_config import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.planning.engine_timing import EngineTiming
from megarl.planning.estimate import Estimate, item_size, pass_tokens
from megarl.planning.gpu_specs import Speeds
from megarl.planning.links import Links
from megarl.planning.shard_sizes import adapted_share, elements, trainer_grid
from megarl.planning.trainer_timing import TrainerTiming
from megarl.planning.workload import Workload
from megarl.roles import POLICY, TEACHER, Role
from megarl.runtime.offload import is_offloaded

LOW, HIGH = 0.7, 2.0  # the range around a prediction for a GPU
# For each weight that has an adapter, in float64: widening it, the copy and the product of addmm, and narrowing it.
MERGE_BYTES = 8 + 16 + 16 + 8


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
        found = {"rollout": EngineTiming(self.estimate, self.speeds, self.work).seconds()}
        found |= self.trainer_phases()
        found["sync"] = self._sync() if self.estimate.trains else 0.0
        return found | {"step": sum(found.values())}

    def trainer_phases(self) -> dict[str, float]:
        """Returns the seconds of those phases that Megatron's models have."""
        config = self.config
        found: dict[str, float] = {}
        for role in self.estimate.sharded:
            trainer = self._trainer(role)
            seconds = self._offload(role)
            if role == config.teacher_role:
                seconds += self._starting_model(role, bool(config.teacher_prompt_column)).forward_pass()
            if role == POLICY and config.kl_coef and not config.has_own_reference:
                seconds += self._starting_model(role).forward_pass()
            if role.trains:
                updates = config.updates_per_step * config.passes_per_step
                seconds += config.passes_per_step * trainer.training_pass(updates_followed=1 - 1 / updates)
                if role != POLICY or updates > 1 or (config.kl_coef and config.kl_in == "reward"):
                    seconds += trainer.forward_pass()  # for the values, or the old log-probs
            elif role != TEACHER:
                seconds += self.work.reward_shares.get(role.reward_index, 1.0) * trainer.forward_pass()
            found[role.phase] = found.get(role.phase, 0.0) + seconds
        return found

    def _trainer(self, role: Role) -> TrainerTiming:
        return self._timing(self.estimate.models[role], self.config, self.work)

    def _starting_model(self, role: Role, teacher_prompts: bool = False) -> TrainerTiming:
        """Returns the timing of a role's model with any adapters off, as a reference or a teacher."""
        arch = replace(self.estimate.models[role], lora=None)
        if teacher_prompts:
            return self._timing(arch, self.config.for_teacher_prompts(), self.work.for_teacher_prompts())
        return self._timing(arch, self.config, self.work)

    def _timing(self, arch: Architecture, config: ResolvedConfig, work: Workload) -> TrainerTiming:
        tokens = self._batch_tokens(pass_tokens(config))
        return TrainerTiming(arch, config, self.grid, self.estimate.hardware, self.speeds, work, tokens)

    def _batch_tokens(self, most: int) -> float:
        """Returns the tokens of a full micro-batch, given the `most` that one can have."""
        return most

    def _offload(self, role: Role) -> float:
        if not is_offloaded(self.config.weight_offload, role):
            return 0.0
        held = elements(self.estimate.models[role], trainer_grid(self.grid), 0)
        return (held.weights + role.trains * held.trained) * self.size / self.speeds.host_copy

    def _sync(self) -> float:
        """Returns the seconds of a weight sync.

        What a rank's engine needs and its trainer lacks comes from other stages, or else from its own node. Every rank
        reads as much as it receives, and merges the adapters into that.
        """
        grid = self.grid
        arch = self.estimate.models[POLICY]
        needed = self.estimate.engine_bytes
        weights = needed / (1 if arch.engine_fp8 else self.size)
        moved = 4 * needed + weights * adapted_share(arch) * (MERGE_BYTES + self.size)
        at_hand = min(1, grid.rollout_tp / grid.tp) / grid.pp / grid.ep
        reading = moved / self.speeds.memory
        if self.estimate.syncs_from_host:  # FP8 reads a weight once more, for its scales
            reading += weights * self.size * (1 + arch.engine_fp8) / self.speeds.host_copy
        if at_hand == 1:
            return reading
        stride = grid.size // 2 if grid.pp > 1 else grid.tp * grid.ep // 2
        links = Links(self.speeds, self.estimate.hardware.gpus_per_node)
        return reading + links.send(stride, needed * (1 - at_hand))
