"""Run one rank's real step on fake tensors and count their bytes.

`meta` plays the GPU, so host and device memory stay apart, and a tensor on the wrong side is an error.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from megarl.config.process_grid import ProcessGrid
from megarl.config.settings import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.planning.delta_rule import stand_in_for_the_kernel
from megarl.planning.estimate import Traced, pass_keys, pass_tokens
from megarl.planning.memory_tracker import MemoryTracker
from megarl.planning.routing import assume_imbalance
from megarl.roles import POLICY, Role
from megarl.runtime import device, world
from megarl.runtime.offload import Allocation, OffloadManager
from megarl.runtime.phases import Phases
from megarl.samples import Key, Prompt, Sample, Tokens


class EngineWeights:
    """The memory of vLLM's parameters. What else the engine needs is an allowance."""

    def __init__(self, shapes: dict[str, tuple[int, int]], dtype: torch.dtype, phases: Phases) -> None:
        self.parameters = {
            name: torch.zeros(shape, dtype=dtype, device=device.current()) for name, shape in shapes.items()
        }
        if isinstance(phases, MemoryTracker):
            phases.give_to_the_engine(self.parameters.values())
        self.memory = Allocation(list(self.parameters.values()), keep_contents=False)
        self.sleep()

    def sleep(self) -> None:
        self.memory.leave()

    def wake_weights(self) -> dict[str, torch.Tensor]:
        self.memory.enter()
        return self.parameters

    def wake_cache(self) -> None:
        """The cache takes what the plan leaves, so it is not part of the plan."""


def fullest_steps(config: ResolvedConfig, grid: ProcessGrid) -> list[list[Sample]]:
    """A few long answers fill a micro-batch, and so do many short ones, each of which copies its prompt's keys."""
    tokens, prompt = pass_tokens(config), config.max_prompt_tokens
    room = max(2, tokens - prompt)
    few = max(2, -(-room // config.max_new_tokens))
    many = min(room // 2, (pass_keys(config, tokens) - tokens) // prompt)
    return [_full_batches(grid, prompt, room, answers) for answers in sorted({few, max(few, many)})]


def _full_batches(grid: ProcessGrid, prompt_tokens: int, room: int, answers: int) -> list[Sample]:
    """A group for each micro-batch, and as many as a pipeline ever has in flight."""
    prompt, samples = Prompt(0, [0] * prompt_tokens), []
    for group in range(grid.dp * grid.pp * min(2, grid.virtual_stages)):
        for number in range(answers):
            length = (room + number) // answers
            tokens = Tokens.drawn([0] * length, [0.0] * length)
            reward = number % 2  # none equals the mean, so none skips the pass
            samples.append(Sample(Key(group=group), prompt, length=length, chosen=length, held=tokens, reward=reward))
    return samples


def rehearse(config: ResolvedConfig, grid: ProcessGrid, models: dict[Role, Architecture], phases: Phases) -> None:
    """The fullest steps, through the passes that training runs, with no particular weights."""
    from megarl.training import pipeline
    from megarl.training.assembly import build_models, connect_engine
    from megarl.training.batches import distribute
    from megarl.training.trainer import Trainer
    from megarl.weights.layouts import engine_layout

    tokens, steps = pass_tokens(config), fullest_steps(config, grid)
    config = config.replace(updates_per_step=1, passes_per_step=1, max_logprob_gap=0)
    offload = OffloadManager(config.weight_offload, phases)
    layout = engine_layout(models[POLICY], grid.rollout_tp, world.rank() % grid.rollout_tp)
    engine = EngineWeights(layout.shapes, getattr(torch, config.dtype), phases)
    learners, frozen = build_models(
        models, grid, offload, lambda *_: None, memory=config, optimizer=config, balance_coef=config.moe_balance_coef
    )
    trainer = Trainer(config, config, tokens, offload, learners, frozen)
    connect_engine(engine, trainer.policy.model, offload, config.bucket_mib)
    for samples in steps:
        for role, model in frozen.items():
            if role.reward_index is not None:
                with offload.using(role):
                    pipeline.infer(model, distribute([samples], model, tokens)[0], "value")
        lesson = trainer.pack(samples)
        trainer.reference_logprobs(lesson)
        trainer.teacher_logprobs(lesson)
        trainer.old_logprobs(lesson)
        trainer.critic_values(lesson)
        trainer.advantages(lesson)
        trainer.update_critic(lesson, config.critic_lr)
        trainer.update_policy(lesson, config.lr)
    offload.hand_to_engine()


def trace(config: ResolvedConfig, grid: ProcessGrid, models: dict[Role, Architecture], stage: int) -> Traced:
    """The peaks of one rank of a stage. It takes over the process, so call it in a new one."""
    from megarl.runtime.cpu.fake import join_fake_world

    device.select(stand_in="meta")
    join_fake_world(stage * grid.stage_size, grid.size)
    world.split(grid)
    assume_imbalance()
    stand_in_for_the_kernel()
    ledger = MemoryTracker()
    ledger.watch_torch()
    with FakeTensorMode(allow_non_fake_inputs=True), ledger:
        rehearse(config, grid, models, ledger)
    return Traced(dict(ledger.peaks), dict(ledger.held))
