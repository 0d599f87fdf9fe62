"""What supervised training, DPO or a reward model needs: one model at a time, and no engine."""

from megarl.planning.estimate import CUDA_CONTEXT, Estimate, Parts, item_size, pass_tokens
from megarl.planning.offline_sizes import longest_example
from megarl.planning.shard_sizes import elements


class OfflineEstimate(Estimate):
    """Its phases are the policy's and, for DPO, that of a reference which is let go before the policy is loaded."""

    @property
    def runtime_parts(self) -> Parts:
        return {"CUDA, NCCL": CUDA_CONTEXT + self.nccl_bytes}

    @property
    def kv_bytes(self) -> float:
        return 0.0

    def _cache_shortfalls(self) -> list[str]:
        return []

    @property
    def _pass_size_flag(self) -> str:
        return "--micro-batch-tokens" if pass_tokens(self.config) > longest_example(self.config) else "--max-tokens"

    def _phases(self, stage: int) -> dict[str, Parts]:
        size = item_size(self.config)
        phases = {}
        for role, arch in self.models.items():
            weights, trained, kept = elements(arch, self.grid, stage)
            parts = {f"{role} weights": float(weights * size), "activations": self.activations(role, stage)}
            if role.trains:
                parts["gradients"] = 4.0 * trained
            if role.trains and self.config.optimizer_offload == "off":
                parts[f"{role} optimizer"] = kept * self._optimizer_bytes
            self._complete(parts, role.phase, stage)
            phases[role.phase] = parts
        return phases

    def _image_tokens(self) -> tuple[int, int]:
        return self.config.max_tokens, pass_tokens(self.config)
