"""`megarl eval`: an engine that reads its weights from the model's files, and no trainer."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from megarl import console
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.credentials import hiding_credentials
from megarl.config.loading import load_config
from megarl.config.process_grid import ProcessGrid
from megarl.config.settings import Config, ResolvedConfig
from megarl.errors import UsageError
from megarl.planning.auto_settings import resolved_config, this_hardware, without_training
from megarl.reporting import records
from megarl.rewards.items import Context
from megarl.roles import POLICY, TEACHER, Role
from megarl.runtime import device, failure, stopping, world
from megarl.startup import preflight
from megarl.startup.preflight import Inputs
from megarl.startup.preparation import open_weights, tokenized

# What a run's config.yaml may say of training, and what stands for no training at all.
_NO_TRAINING: dict[str, Any] = {
    "data": [],
    "data_weights": [],
    "algo": "grpo",
    "advantage": "group_norm",
    "loss": "clipped",
}
_NO_TRAINING |= {"critic_model": "", "critic_warmup": 0, "reference_model": "", "kl_coef": 0, "kl_target": 0}
_NO_TRAINING |= {
    "lora_rank": 0,
    "lora_targets": [],
    "train_vision": False,
    "routing_replay": False,
    "resample_rounds": 0,
}
_NO_TRAINING |= {"resume_from": "", "keep_best": "", "tensorboard": False, "wandb_project": ""}
# A recipe's layout is the trainer's. Flags can still give one, for a teacher or a reward model.
_ONE_STAGE: dict[str, Any] = {"pp": 1, "cp": 1, "ep": 1, "virtual_stages": 1, "stage_layers": []}


def exam(given: dict[str, Any]) -> Path:
    config, problems = load_config(
        _ONE_STAGE | given | _NO_TRAINING, required=("model", "eval_data", "reward", "out"), trains=False
    )
    folder = RunFolder(Path(config.out).expanduser())
    with hiding_credentials(dict(config)), console.diverted() as log_to, ExitStack() as cleanup:
        cleanup.enter_context(stopping.ending_with_the_launcher())
        world.start(config.timeout_minutes, config.save_timeout_minutes)
        device.select(world.local_rank())
        if config.out and (folder.steps() or folder.result or records.read(folder.path / "metrics.jsonl")):
            problems.append(f"--out {folder.path} already holds results. Choose a new folder.")
        inputs = preflight.check(config, problems, trains=False)
        chosen, grid = _planned(config, inputs)
        world.on_first(folder.lock)
        cleanup.callback(folder.unlock)
        log_to(folder.path / "logs" / f"rank_{world.rank()}.log")
        with failure.together(on_error=lambda: folder.set_status("failed")):
            metrics = _examine(chosen, grid, inputs, folder, cleanup)
        world.on_first(
            lambda: write_atomically(folder.path / "config.yaml", yaml.safe_dump(chosen.plain(), sort_keys=False))
        )
        world.on_first(lambda: folder.set_status("finished"))
        for name in (name for name in sorted(metrics) if f"{name}/stderr" in metrics):
            console.say(f"{name:40} {metrics[name]:9.4f} +- {metrics[f'{name}/stderr']:.4f}")
        if failures := metrics["eval/reward/failures"]:
            console.say(f"{failures} responses failed, and count with the lowest reward. errors.jsonl has the causes.")
        console.say(f"The responses are in {folder.path / 'eval'}.")
    return folder.path


def _planned(config: Config, inputs: Inputs) -> tuple[ResolvedConfig, ProcessGrid]:
    estimate = without_training(config, inputs.models.architectures, this_hardware())
    if estimate.shortfalls and config.memory_check:
        raise UsageError(
            f"This evaluation does not fit: {', and '.join(estimate.shortfalls)}. Use more GPUs with a larger "
            "--rollout-tp, or lower the lengths. To try it regardless, pass --no-memory-check."
        )
    return resolved_config(estimate), estimate.grid


def _examine(
    config: ResolvedConfig, grid: ProcessGrid, inputs: Inputs, folder: RunFolder, cleanup: ExitStack
) -> dict[str, float]:
    from megarl.reporting.reporter import Reporter  # these import Megatron's layers, which need the device first
    from megarl.run.evaluate import Examiner
    from megarl.runtime.offload import OffloadManager
    from megarl.runtime.phases import Phases
    from megarl.startup import build
    from megarl.training.assembly import build_models
    from megarl.weights.bridge import load_engine

    sources, held_out = open_weights(inputs, {}), tokenized(config, inputs, folder)["--eval-data"]
    offload, models = OffloadManager(config.weight_offload, Phases()), inputs.models.architectures

    def load(role: Role, model: Any) -> None:
        model.load(build.as_stored(role, inputs, sources[role], config.seed))
        build.attach_image_processor(role, model, inputs)
        world.barrier()

    with offload.phases.guard("loading"):
        scorer, sampler = build.build_scorer(config, inputs, grid), build.build_sampler(config, inputs, grid)
        for close in (sampler.engine.close, scorer.close, sampler.close):
            cleanup.callback(close)
        world.split(grid)
        others = {role: arch for role, arch in models.items() if role != POLICY}
        _, frozen = build_models(others, grid, offload, load, memory=config, optimizer=config, balance_coef=0)
    dtype = getattr(torch, config.dtype)
    offload.connect(sampler.engine, partial(load_engine, models[POLICY], grid.rollout_tp, dtype, sources[POLICY]))
    build.attach_reward_models(scorer, frozen, inputs, offload, config.micro_batch_tokens)
    reporter = Reporter(folder.path, 0, scorer.texts.decode, run=config, algorithm=config, rewards=config, recorded={})
    cleanup.callback(reporter.close)
    context = Context(
        max_new_tokens=config.max_new_tokens, columns=tuple(sorted(inputs.data["--eval-data"][1].columns))
    )
    metrics = Examiner(config, offload, sampler, scorer, reporter, frozen.get(TEACHER)).examine(held_out, context)
    world.on_first(lambda: records.append(folder.path / "metrics.jsonl", [{"step": 0} | dict(sorted(metrics.items()))]))
    return metrics
