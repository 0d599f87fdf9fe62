"""The `Generator`: requests go in and trajectories come out, on all of a job's vLLM engines."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.errors import MisuseError
from megarl.rollout.dispatcher import Dispatcher, OnFinish, Submission
from megarl.rollout.driver import EngineDriver, EngineStats
from megarl.rollout.engine import Engine
from megarl.rollout.episode_state import EpisodeConfig
from megarl.rollout.request_checks import checked_requests
from megarl.rollout.sampled_turns import History
from megarl.runtime.offload import OffloadManager
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import RolloutRequest, SampleKey, Trajectory, TrajectoryHeader


class WeightSource(Protocol):
    """A `Trainer`, or a model's files."""

    @property
    def weights_version(self) -> int: ...

    def write_into(self, parameters: dict[str, torch.Tensor]) -> None: ...


class Generator:
    """Every rank makes the same calls. `generate`, `update_weights` and `tokenizer` are public.

    The engines give up their memory whenever a trainer needs the GPU, and read their weights again when they wake.
    """

    def __init__(
        self,
        engine: Engine,
        tasks: Mapping[str, EpisodeConfig],
        temperature: float,
        seed: int,
        grid: ProcessGrid,
        offload: OffloadManager,
        ranks: RankGroup,
    ) -> None:
        self.engine = engine
        self.tasks = tasks
        self.temperature = temperature
        self.seed = seed
        self.grid = grid
        self.offload = offload
        self.ranks = ranks
        self.version = 0  # with which sampled tokens are marked
        self._source: WeightSource | None = None
        self._source_version = 0
        self._polling: ExitStack | None = None
        self._unseeded = itertools.count(1)
        self._dispatcher = self._new_dispatcher()

    @property
    def tokenizer(self) -> Any:
        return next(iter(self.tasks.values())).chat_tokenizer.tokenizer

    def generate(self, requests: Iterable[RolloutRequest]) -> list[Trajectory]:
        """Returns a trajectory for each request, in their order, on every rank."""
        given, completed, digest, problems = checked_requests(requests, self.tasks, self.engine.vocab)
        if self._source and self._source.weights_version != self._source_version:
            problems.append(
                "the trainer's weights have changed since the generator got them. "
                "Call generator.update_weights(trainer) after optim_step or load_state."
            )
        self.ranks.check_same_call("generator.generate", digest, problems)
        headers = self.generate_headers([self._seeded(request) for request in completed])
        mine = {
            number: replace(header.trajectory, request=RolloutRequest())
            for number, header in enumerate(headers)
            if header.trajectory
        }
        everything = {number: one for theirs in self.ranks.all_gather(mine) for number, one in theirs.items()}
        return [replace(everything[number], request=request) for number, request in enumerate(given)]

    def update_weights(self, trainer: WeightSource, version: int | None = None) -> None:
        """Streams the trainer's present weights into the engines. Later tokens are marked with `version`."""
        problems = [] if hasattr(trainer, "write_into") else [f"it takes the trainer, not a {type(trainer).__name__}."]
        self.ranks.check_same_call("generator.update_weights", problems=problems)
        if trainer is not self._source or trainer.weights_version != self._source_version:
            self.offload.sleep_engine()
        self._source = trainer
        self._source_version = trainer.weights_version
        self.version = trainer.weights_version if version is None else version
        self.offload.wake_engine(self.engine, trainer.write_into)

    # megarl's own loops use the calls below, which leave each trajectory's tokens on the rank that sampled them.

    def generate_headers(
        self, requests: list[RolloutRequest], on_finish: OnFinish = lambda trajectory: None, greedy: bool = False
    ) -> list[TrajectoryHeader]:
        """Runs these requests to their ends. Any that were submitted and paused stay as they are."""
        dispatcher = self._new_dispatcher()
        submissions = [Submission(request, on_finish) for request in requests]
        dispatcher.add(submissions, balance=True)
        self._run_until_finished(dispatcher, 0.0 if greedy else self.temperature)
        return [submission.result for submission in submissions if submission.result]

    @property
    def has_room(self) -> bool:
        """Whether some engine would start another request at once."""
        return self._dispatcher.has_room

    def submit(self, requests: list[RolloutRequest], on_finish: OnFinish, balance: bool = False) -> list[Submission]:
        """Each submission gets its `result` in some later `poll`. `balance` suits requests that are all waited for."""
        submissions = [Submission(request, on_finish) for request in requests]
        self._dispatcher.add(submissions, balance)
        return submissions

    def resubmit(self, stored: list[tuple[RolloutRequest, int, History]], on_finish: OnFinish) -> list[Submission]:
        """Takes up a checkpoint's requests, each with its engine and history, and replays them as far as that goes."""
        submissions = []
        for request, engine, history in stored:
            engine %= self.grid.engines
            is_owner = self._dispatcher.owner_of(engine) == self.ranks.rank
            submissions.append(Submission(request, on_finish, history if is_owner else []))
            self._dispatcher.start(submissions[-1], engine)
        self._dispatcher.replay_histories()
        return submissions

    def poll(self, until_finished: bool = False) -> None:
        """Runs the engines for a few steps, or until all that was submitted has finished."""
        if until_finished:
            self._run_until_finished(self._dispatcher, self.temperature)
            return
        if not self._polling:  # once until the pause, since the end of a phase waits for the device
            self._polling = ExitStack()
            self._polling.enter_context(self._generating(self._dispatcher, self.temperature))
        with self.offload.phases.guard("rollout"):
            self._dispatcher.run_some_steps()

    def pause(self) -> None:
        """Empties the engines, so that a trainer may have the GPU. The next `poll` goes on from there."""
        self._dispatcher.pause()
        if self._polling:
            self._polling.close()
            self._polling = None

    def collect_metrics(self) -> dict[str, float]:
        """Returns what the engines have done for submitted requests since the last call."""
        driver = self._dispatcher.driver
        engines = self.ranks.all_gather(driver.stats, after_io=False)[:: self.grid.rollout_tp]
        driver.stats = EngineStats()
        slots = sum(stats.steps for stats in engines) * self.engine.limits.sequences
        prompt_tokens = sum(stats.prompt_tokens for stats in engines)
        return {
            "rollout/engine_steps": max(stats.steps for stats in engines),
            "rollout/occupancy": sum(stats.sequences for stats in engines) / max(1, slots),
            "rollout/cached_share": sum(stats.cached_tokens for stats in engines) / max(1, prompt_tokens),
        }

    def close(self) -> None:
        """A job's last act, since vLLM destroys every process group."""
        for task in self.tasks.values():
            if task.environments:
                task.environments.close()
        self.offload.release_models()
        self.engine.close()

    def _new_dispatcher(self) -> Dispatcher:
        return Dispatcher(EngineDriver(self.engine, self.tasks), self.grid, self.ranks)

    def _seeded(self, request: RolloutRequest) -> RolloutRequest:
        """Returns a script's request with the seeds that it left out."""
        if request.seed is None:
            request = replace(request, seed=self.seed, key=SampleKey(row=next(self._unseeded)))
        assert request.seed is not None
        if request.environment_seed is None:
            request = replace(request, environment_seed=request.key.group_seed(request.seed))
        return request

    def _run_until_finished(self, dispatcher: Dispatcher, temperature: float) -> None:
        # Progress is in tokens, since no request finishes for a long while.
        unfinished = itertools.chain(dispatcher.running, *dispatcher.queue)
        tokens = -(-sum(self.tasks[one.request.task].max_new_tokens for one in unfinished) // self.grid.engines)
        with self._generating(dispatcher, temperature), console.progress("generating tokens", tokens) as advance:
            dispatcher.run_until_finished(advance)

    @contextmanager
    def _generating(self, dispatcher: Dispatcher, temperature: float) -> Iterator[None]:
        if not self._source or self._source.weights_version != self._source_version:
            raise MisuseError("The generator's weights are out of date. Call generator.update_weights(trainer).")
        self.offload.wake_engine(self.engine, self._source.write_into)
        self.engine.temperature = temperature
        dispatcher.driver.version = self.version
        with self.offload.phases.phase("rollout"):
            yield
