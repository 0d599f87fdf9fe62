"""How long a run is, by --steps or by --epochs, and how much of it is left."""

import math
from dataclasses import dataclass

from megarl.checkpoint.manifest import Progress
from megarl.config.run import RunSettings


@dataclass(frozen=True)
class RunLength:
    settings: RunSettings
    progress: Progress
    prompts: int  # in an epoch
    prompts_per_step: int

    @property
    def prompts_left(self) -> float:
        """Those that have not been started. A run measured in steps lacks none until all have retired."""
        if self.progress.is_dry:
            return 0
        if self.settings.steps:
            return math.inf
        drawn = self.progress.position - self.progress.forgotten
        return max(0, math.ceil((self.settings.epochs or 1) * self.prompts) - drawn)

    @property
    def total_steps(self) -> int:
        """With dynamic sampling, a run measured in epochs may end sooner. So may any whose prompts retire."""
        if self.settings.steps and not self.progress.is_dry:
            return self.settings.steps
        total = self.progress.step + math.ceil((self.prompts_left + self.progress.carried) / self.prompts_per_step)
        return min(total, self.settings.steps or total)

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.total_steps
