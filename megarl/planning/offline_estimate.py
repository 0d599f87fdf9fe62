"""What supervised training, DPO or a reward model needs: one model at a time, and no engine."""

from functools import cached_property

from megarl.planning.estimate import CUDA_CONTEXT, Estimate, Parts, item_size, pass_tokens
from megarl.planning.shard_sizes import elements, trainer_grid


class OfflineEstimate(Estimate):
    """Its phases are the policy's and, for DPO, that of a reference which is let go before the policy is loaded."""

    @property
    def phases(self) -> list[str]:
        return [role.phase for role in self.models]

    @cached_property
    def runtime_parts(self) -> Parts:
        return {"CUDA, NCCL": CUDA_CONTEXT + self.nccl_bytes}

    @cached_property
    def kv_bytes(self) -> float:
        return 0.0

    def _cache_shortfalls(self) -> list[str]:
        return []

    def _tensors(self, phase: str, stage: int) -> Parts:
        role = next(role for role in self.models if role.phase == phase)
        held = elements(self.models[role], trainer_grid(self.grid), stage)
        parts = {f"{role} weights": float(held.weights * item_size(self.config))}
        parts["activations"] = self.activations(role, stage)
        if role.trains:
            parts["gradients"] = 4.0 * held.trained
        if role.trains and self.config.optimizer_offload == "off":
            parts[f"{role} optimizer"] = held.optimized * self._optimizer_bytes
        return parts

    def _image_tokens(self) -> tuple[int, int]:
        return self.config.max_tokens, pass_tokens(self.config)
