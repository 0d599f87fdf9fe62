"""Run one rank's real step on fake tensors and count their bytes.

`meta` plays the GPU, so host and device memory stay apart, and a tensor on the wrong side is an error.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.planning.estimate import Traced, pass_keys, pass_tokens
from megarl.planning.memory_tracker import MemoryTracker
from megarl.planning.offline_trace import run_fullest_batches
from megarl.planning.routing import assume_imbalance
from megarl.planning.scan_kernels import stand_in_for_the_kernels
from megarl.roles import POLICY, Role
from megarl.runtime import device, world
from megarl.runtime.offload import Allocation, OffloadManager
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.training.packing import state_tokens
from megarl.trajectories import (
    Prompt,
    RolloutRequest,
    SampleKey,
    ScoredTrajectory,
    Tokens,
    TokenSequence,
    Trajectory,
    TrajectoryHeader,
)
from megarl.weights.engine_fp8 import engine_parameters
from megarl.weights.sources import Stored
from megarl.weights.sync_plan import Transfer


class EngineWeights:
    """The memory of vLLM's parameters. What else the engine needs is an allowance."""

    def __init__(self, specs: Mapping[str, Stored], phases: Phases) -> None:
        self.parameters = {
            name: torch.zeros(spec.shape, dtype=spec.dtype, device=device.current()) for name, spec in specs.items()
        }
        if isinstance(phases, MemoryTracker):
            phases.give_to_the_engine(self.parameters.values())
        self.memory = Allocation(list(self.parameters.values()), keep_contents=False)
        self.sleep()

    def sleep(self) -> None:
        self.memory.release()

    def wake_weights(self) -> dict[str, torch.Tensor]:
        self.memory.restore()
        return self.parameters

    def wake_cache(self) -> None:
        """The cache takes what the plan leaves, so it is not part of the plan."""


class TracedRanks(RankGroup):
    """One rank of a job whose others do not exist. Fake tensors have no contents, so no object can travel."""

    def all_to_all[T](self, outgoing: Sequence[T]) -> list[T]:
        return [outgoing[self.rank]]


def join_as_stage(grid: ProcessGrid, stage: int) -> RankGroup:
    """Makes this process the first rank of a stage, for good."""
    from megarl.runtime.cpu.fake_process_group import join_fake_world

    ranks = TracedRanks(stage * grid.stage_size, grid.size)
    device.select(stand_in="meta")
    join_fake_world(ranks.rank, ranks.size)
    world.split(grid, ranks.timeout)
    _wait_for_host_steps()
    _sync_only_the_largest_transfers()
    return ranks


def _wait_for_host_steps() -> None:
    """Keeps the host optimizer's thread from running beside the main one, which fake tensors do not survive."""
    from megarl.training.host_step import HostStep

    begin = HostStep.step

    def step(self: HostStep, lr: float, count: int) -> None:
        begin(self, lr, count)
        self.wait_for_state()

    HostStep.step = step  # type: ignore[method-assign]


def _sync_only_the_largest_transfers() -> None:
    """Keeps the largest transfer of each kind of parameter, once the bridge has made its buffers for all.

    A transfer frees what it allocates, so the peak is the same. A model with experts has tens of thousands.
    """
    from megarl.weights.vllm_bridge import Bridge

    sync = Bridge.sync

    def largest(transfers: Iterable[Transfer]) -> list[Transfer]:
        by_size = sorted(transfers, key=lambda transfer: transfer.box.size)
        return list({re.sub(r"\d+\.", "", transfer.source.parameter): transfer for transfer in by_size}.values())

    def shortened(self: Bridge, read: Any, parameters: dict[str, torch.Tensor]) -> None:
        self.plan.local = largest(self.plan.local)
        for peers in (self.plan.sends, self.plan.receives):
            for peer, buckets in peers.items():
                peers[peer] = [[transfer] for transfer in largest(chain.from_iterable(buckets))]
        self.rounds = max(map(len, [*self.plan.sends.values(), *self.plan.receives.values()]), default=0)
        sync(self, read, parameters)

    Bridge.sync = shortened  # type: ignore[method-assign]


def _budget(config: ResolvedConfig, per_run: int) -> int:
    """With room for the recurrent states of a prompt and two answers, since the longest sample may exceed a budget."""
    return pass_tokens(config) + 3 * per_run


def fullest_steps(config: ResolvedConfig, grid: ProcessGrid, per_run: int = 0) -> list[list[ScoredTrajectory]]:
    """Returns the steps that need the most memory: one of a few long answers, and one of many short ones.

    Each answer copies its prompt's keys, and its recurrent state counts as `per_run` tokens.
    """
    tokens = pass_tokens(config)
    longest = max(config.by_task.values(), key=lambda task: task.sequence_tokens)

    def room(prompt: int, answers: int = 0) -> int:
        return max(2, answers, _budget(config, per_run) - prompt - per_run * (1 + answers))

    few = max(2, -(-room(longest.max_prompt_tokens) // (longest.max_new_tokens + per_run)))
    prompt = config.longest_prompt
    many = max(2, min(room(prompt) // (2 + per_run), max(few, (pass_keys(config, tokens) - tokens) // prompt)))
    shapes = dict.fromkeys([(longest.max_prompt_tokens, few), (prompt, many)])
    return [_full_batches(grid, length, room(length, answers), answers) for length, answers in shapes]


def _full_batches(grid: ProcessGrid, prompt_tokens: int, room: int, answers: int) -> list[ScoredTrajectory]:
    """A group for each micro-batch, and as many as a pipeline ever has in flight. Every rank owns all of them."""
    prompt = Prompt(0, [0] * prompt_tokens)
    samples = []
    for group in range(grid.dp * grid.pp * min(2, grid.virtual_stages)):
        for number in range(answers):
            length = (room + number) // answers
            sequence = TokenSequence(prompt, Tokens.sampled([0] * length, [0.0] * length))
            header = TrajectoryHeader.of(Trajectory(RolloutRequest(key=SampleKey(group=group)), (sequence,)), owner=0)
            reward = float(number % 2)  # none equals the mean, so none skips the pass
            samples.append(ScoredTrajectory(**vars(header), reward=reward))
    return samples


def run_fullest_steps(
    config: ResolvedConfig, grid: ProcessGrid, models: dict[Role, Architecture], phases: Phases, ranks: RankGroup
) -> None:
    """Trains on the fullest steps, with no particular weights, and then syncs."""
    from megarl.rl.teacher import Teacher
    from megarl.rl.train_batch import pack_samples
    from megarl.rl.update import Updater
    from megarl.training.trainer_factory import build_trainers
    from megarl.weights.layouts import engine_layout

    per_run = max(map(state_tokens, models.values()))
    steps = fullest_steps(config, grid, per_run)
    teacher_sizes = config.for_teacher_prompts()
    config = config.replace(micro_batch_tokens=_budget(config, per_run), max_logprob_gap=0)
    config = config.replace(updates_per_step=1, passes_per_step=1, critic_warmup=0)
    offload = OffloadManager(config.weight_offload, phases)
    layout = engine_layout(models[POLICY], grid.rollout_tp, ranks.rank, grid.rollout_dp)
    engine = EngineWeights(engine_parameters(models[POLICY], layout, getattr(torch, config.dtype)), phases)
    trainers = build_trainers(
        models,
        grid,
        offload,
        ranks,
        lambda role, model: None,
        memory=config,
        optimizer=config,
        max_tokens=config.sequence_tokens,
        temperature=config.temperature,
        balance_coef=config.moe_balance_coef,
        routing_replay=config.routing_replay,
    )
    # Fake log-probs cannot move between ranks, so a teacher's own prompts get steps of their own, with no update.
    role = config.teacher_role
    teacher = Teacher(trainers[role], micro_batch_tokens=_budget(teacher_sizes, per_run)) if role else None
    updater = Updater(
        trainers,
        ranks,
        algorithm=config,
        optimizer=config,
        max_new_tokens=config.longest_response,
        schedule_steps=1,
        teacher=teacher,
    )
    for samples in steps:
        for trainer in (trainer for role, trainer in trainers.items() if role.reward_index is not None):
            trainer.forward_packed(pack_samples(samples, trainer).micro_batches)
        updater.update(samples, step=1)
    if teacher and config.teacher_prompt_column:
        for samples in fullest_steps(teacher_sizes, grid, per_run):
            teacher.forward(teacher.pack(samples).micro_batches)
    offload.wake_engine(engine, updater.policy.write_into)


def trace(config: ResolvedConfig, grid: ProcessGrid, models: dict[Role, Architecture], stage: int) -> Traced:
    """Returns the peaks of one rank of a stage. It takes over the process, so call it in a new one."""
    ranks = join_as_stage(grid, stage)
    assume_imbalance()
    stand_in_for_the_kernels()
    tracker = MemoryTracker()
    tracker.watch_torch()
    run = run_fullest_batches if config.is_offline else run_fullest_steps
    with FakeTensorMode(allow_non_fake_inputs=True), tracker:
        run(config, grid, models, tracker, ranks)
    return Traced(dict(tracker.peaks), dict(tracker.held))
