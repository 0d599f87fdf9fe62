"""The parts of a running job. build.py makes them, and loop.py says in what order they act."""

from dataclasses import dataclass

from megarl.checkpoint.manifest import Progress
from megarl.config.settings import Settled
from megarl.planning.cards import Speeds
from megarl.reporting.reporter import Reporter
from megarl.rewards.scorer import Scorer
from megarl.rollout.sampler import Sampler
from megarl.run.deadline import Deadline
from megarl.run.preparation import Prepared
from megarl.run.saver import Saver
from megarl.run.store import Store
from megarl.runtime.phases import Phases
from megarl.runtime.residency import Residency
from megarl.runtime.stopping import Stop
from megarl.training.trainer import Trainer
from megarl.weights.bridge import Bridge


@dataclass
class Job:
    prepared: Prepared
    phases: Phases
    residency: Residency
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
    def config(self) -> Settled:
        return self.prepared.config

    @property
    def progress(self) -> Progress:
        return self.prepared.progress

    def close(self) -> None:
        self.saver.close()
        self.sampler.close()
        self.scorer.close()
        self.reporter.close()
        self.residency.clear()
        self.sampler.engine.close()
