"""`megarl eval`: an engine that reads its weights from the model's files, and no trainer."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import yaml

from megarl import console
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.loading import load_config
from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import Config, ResolvedConfig
from megarl.errors import UsageError
from megarl.planning.auto_settings import resolved_config
from megarl.reporting import records
from megarl.reporting.reporter import Reporter
from megarl.reward_types import RewardContext
from megarl.rewards.validation import reward_names
from megarl.roles import POLICY
from megarl.runtime import failure
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.startup import preflight
from megarl.startup.job_plan import plan_evaluation
from megarl.startup.preflight import Inputs
from megarl.startup.preparation import open_weights
from megarl.startup.process_setup import job_process
from megarl.startup.tokenization import tokenized
from megarl.weights.vllm_bridge import FileWeights

# The training settings that a run's config.yaml may hold, and the values that turn them off.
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
    "retire_above": None,
}
_NO_TRAINING |= {"resume_from": "", "keep_best": "", "tensorboard": False, "wandb_project": ""}
# A recipe's layout is the trainer's. Flags can still give one, for a teacher or a reward model.
_ONE_STAGE: dict[str, Any] = {"pp": 1, "cp": 1, "ep": 1, "virtual_stages": 1, "stage_layers": []}


def launch_eval(given: dict[str, Any]) -> Path:
    if (method := load_config(given)[0].method) != "rl":
        raise UsageError(
            f"megarl eval generates and scores responses, and this recipe is for megarl {method}. Give --model, "
            "--eval-data and --reward without it. A run's own --eval-data gives its held-out loss."
        )
    config, problems = load_config(
        _ONE_STAGE | given | _NO_TRAINING, required=("model", "eval_data", "reward", "out"), trains=False
    )
    config = _with_recipes_teacher(config, given)
    config = _with_evaluated_tasks(config)
    folder = RunFolder(Path(config.out).expanduser())
    with job_process(config) as (ranks, cleanup, log_in):
        if config.out and (folder.steps() or folder.result or records.read(folder.path / "metrics.jsonl")):
            problems.append(f"--out {folder.path} already holds results. Choose a new folder.")
        inputs = preflight.check(config, problems, ranks, trains=False)
        estimate = plan_evaluation(config, inputs.models.architectures, ranks)
        resolved = resolved_config(estimate)
        ranks.run_on_first(folder.lock)
        cleanup.callback(folder.unlock)
        log_in(folder.path)
        with failure.together(ranks, on_error=lambda: folder.set_status("failed")):
            metrics = _evaluate(resolved, estimate.grid, inputs, folder, ranks, cleanup)
        ranks.run_on_first(
            lambda: write_atomically(folder.path / "config.yaml", yaml.safe_dump(resolved.plain(), sort_keys=False))
        )
        ranks.run_on_first(lambda: folder.set_status("finished"))
        for name in (name for name in sorted(metrics) if f"{name}/stderr" in metrics):
            console.say(f"{name:40} {metrics[name]:9.4f} +- {metrics[f'{name}/stderr']:.4f}")
        if failures := metrics["eval/reward/failures"]:
            console.say(f"{failures} responses failed, and count with the lowest reward. errors.jsonl has the causes.")
        console.say(f"The responses are in {folder.path / 'eval'}.")
    return folder.path


def _with_evaluated_tasks(config: Config) -> Config:
    """Returns the config without the tasks that have no held-out data, so that their code and models are not loaded."""
    if not config.tasks or not config.has_eval_data:
        return config
    kept = config.replace(tasks=[one.without(_NO_TRAINING) for one in config.tasks if one.settings.get("eval_data")])
    before, after = ({name for task in one.by_task.values() for name in reward_names(task)} for one in (config, kept))
    return kept.replace(
        reward_kwargs={name: own for name, own in config.reward_kwargs.items() if name not in before - after}
    )


def _with_recipes_teacher(config: Config, given: dict[str, Any]) -> Config:
    """Returns the config with the recipe's starting model as the teacher, where --model names what it became."""
    if config.teacher_model or not config.teacher_prompt_column:
        return config
    start = load_config({"config": given.get("config")})[0].model
    return config if start == config.model else config.replace(teacher_model=start)


def _evaluate(
    config: ResolvedConfig, grid: ProcessGrid, inputs: Inputs, folder: RunFolder, ranks: RankGroup, cleanup: ExitStack
) -> dict[str, float]:
    from megarl.rl.evaluation import Evaluator  # these import Megatron's layers, which need the device first
    from megarl.startup import build

    sources = open_weights(inputs, {}, ranks)
    prompts = tokenized(config, inputs, folder, ranks)["--eval-data"]
    offload = OffloadManager(config.weight_offload, Phases())
    scorer = build.build_scorer(config, inputs, grid, ranks)
    generator = build.build_generator(config, inputs, grid, offload, ranks)
    reporter = Reporter(folder.path, 0, scorer.decode, ranks, run=config, rewards=config.by_task, recorded={})
    for part in (generator, reporter, scorer):
        cleanup.callback(part.close)
    build.make_groups(grid, offload.phases, ranks)
    trainers = build.build_trainers(config, inputs, sources, grid, offload, ranks, fingerprints={}, without=[POLICY])
    build.attach_reward_models(scorer, trainers, inputs)
    policy = inputs.models.architectures[POLICY]
    dtype = getattr(torch, config.dtype)
    generator.update_weights(FileWeights(policy, grid.rollout_tp, dtype, sources[POLICY], ranks, dp=grid.rollout_dp))
    parts = (generator, scorer, build.build_teacher(config, trainers), RewardContext, reporter, offload.phases)
    metrics = Evaluator(prompts, *parts, config.eval_samples, config.by_task).evaluate()
    ranks.run_on_first(
        lambda: records.append(folder.path / "metrics.jsonl", [{"step": 0} | dict(sorted(metrics.items()))])
    )
    return metrics
