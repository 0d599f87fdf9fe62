"""Wire the reinforcement-learning loop together, handing each part what it needs and no more."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from megarl.data.prompts import Prompts
from megarl.planning.estimate import item_size
from megarl.planning.gpu_specs import of_this_job
from megarl.planning.measured_vs_predicted import StepCosts
from megarl.planning.shard_sizes import elements
from megarl.reporting.reporter import Reporter
from megarl.rl.buffer import RolloutBuffer, TaskLimits, run_state
from megarl.rl.evaluation import Evaluator
from megarl.rl.loop import TrainingLoop
from megarl.rl.update import Updater
from megarl.roles import POLICY, Role
from megarl.rollout.generator import Generator
from megarl.run.callbacks import Callbacks
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import Stop
from megarl.startup import build
from megarl.startup.build_bookkeeper import build_bookkeeper, restored_checkpointer
from megarl.startup.preparation import Prepared
from megarl.training.trainer import Trainer

MakeCallbacks = Callable[[Prepared[Any], Generator | None, dict[Role, Trainer]], Callbacks]


def build_loop(
    prepared: Prepared[dict[str, Prompts]],
    stop: Stop,
    ranks: RankGroup,
    cleanup: ExitStack,
    make_callbacks: MakeCallbacks | None,
) -> TrainingLoop:
    """Collective. Returns the training loop. `cleanup` closes the parts afterwards."""
    config = prepared.config
    inputs = prepared.inputs
    progress = prepared.progress
    estimate = prepared.estimate
    phases = Phases()
    offload = OffloadManager(config.weight_offload, phases)

    scorer = build.build_scorer(config, inputs, estimate.grid, ranks)
    generator = build.build_generator(config, inputs, estimate.grid, offload, ranks)
    with phases.guard("loading"):
        speeds = of_this_job(ranks, item_size(config) * elements(estimate.models[POLICY], estimate.grid, 0)[0])
    build.make_groups(estimate.grid, phases, ranks)
    trainers = build.build_trainers(
        config,
        inputs,
        prepared.sources,
        estimate.grid,
        offload,
        ranks,
        fingerprints=prepared.fingerprints,
        checkpoint=prepared.checkpoint,
    )
    build.attach_reward_models(scorer, trainers, inputs)
    teacher = build.build_teacher(config, trainers)
    checkpointer = restored_checkpointer(prepared, [trainer for role, trainer in trainers.items() if role.trains])
    reporter = Reporter(
        prepared.folder.path,
        progress.step,
        scorer.decode,
        ranks,
        run=config,
        rewards=config.by_task,
        recorded=config.plain(),
        has_teacher=bool(teacher),
    )
    for part in (generator, reporter, scorer):
        cleanup.callback(part.close)
    callbacks = make_callbacks(prepared, generator, trainers) if make_callbacks else Callbacks()

    assert prepared.mix
    limits = {
        name: TaskLimits(
            task.max_new_tokens, task.episode_tokens(task.max_new_tokens), task.retire_above if task.data else None
        )
        for name, task in config.by_task.items()
    }
    buffer = RolloutBuffer(
        generator,
        scorer,
        prepared.mix,
        limits,
        prepared.length,
        reporter,
        prepared.checkpoint,
        phases,
        ranks,
        rollout=config,
        algorithm=config,
    )
    updater = Updater(
        trainers,
        ranks,
        algorithm=config,
        optimizer=config,
        max_new_tokens=config.longest_response,
        schedule_steps=progress.schedule_steps,
        teacher=teacher,
        functions=inputs.functions,
        callbacks=callbacks,
        engine_uses_fp8=config.uses_fp8,
    )
    if config.kl_target and progress.kl_coef:
        updater.kl_coef = progress.kl_coef
    evaluate = None
    if prepared.held_out is not None:
        parts = (generator, scorer, teacher, partial(run_state, prepared.length), reporter, phases)
        evaluate = Evaluator(prepared.held_out, *parts, config.eval_samples, config.by_task).evaluate
    bookkeeper = build_bookkeeper(
        prepared, checkpointer, buffer.snapshot, evaluate, reporter, phases, stop, ranks, cleanup
    )
    bridge = trainers[POLICY].bridge
    costs = StepCosts(estimate, speeds, bridge.bytes_received if bridge else 0, phases, ranks)
    return TrainingLoop(generator, buffer, updater, reporter, bookkeeper, progress, phases, costs, callbacks)
