"""The parts of a running job. build.py makes them, and loop.py says in what order they act."""

from dataclasses import dataclass

from megarl.checkpoint.manifest import Progress
from megarl.config.settings import ResolvedConfig
from megarl.planning.gpu_specs import Speeds
from megarl.reporting.reporter import Reporter
from megarl.rewards.scorer import Scorer
from megarl.rollout.sampler import Sampler
from megarl.run.deadline import Deadline
from megarl.run.saver import Saver
from megarl.run.store import Store
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phases import Phases
from megarl.runtime.stopping import Stop
from megarl.startup.preparation import Prepared
from megarl.training.trainer import Trainer
from megarl.weights.bridge import Bridge


@dataclass
class Job:
    prepared: Prepared
    phases: Phases
    offload: OffloadManager
    sampler: Sampler
    scorer: Scorer
    trainer: Trainer
    bridge: Bridge
    store: Store
    saver: Saver
    stop: Stop
    reporter: Reporter
    deadline: Deadline
    speeds: Speeds

    @property
    def config(self) -> ResolvedConfig:
        return self.prepared.config

    @property
    def progress(self) -> Progress:
        return self.prepared.progress

    def close(self) -> None:
        self.saver.close()
        self.sampler.close()
        self.scorer.close()
        self.reporter.close()
        self.offload.clear()
        self.sampler.engine.close()
