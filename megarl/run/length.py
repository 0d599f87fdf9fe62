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
        """Those that have not been started. A run measured in steps never lacks any."""
        if self.settings.steps:
            return math.inf
        return max(0, math.ceil((self.settings.epochs or 1) * self.prompts) - self.progress.position)

    @property
    def total_steps(self) -> int:
        """With dynamic sampling, a run measured in epochs may end sooner."""
        left = self.prompts_left + self.progress.carried
        return self.settings.steps or self.progress.step + math.ceil(left / self.prompts_per_step)

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.total_steps
