"""Build the generator, the trainers and the scorer from a job's checked inputs. Every function is collective."""

from collections.abc import Collection, Mapping
from pathlib import Path

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import ResolvedConfig
from megarl.data.end_of_turn import closing_text
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments.process_pool import EnvironmentPool
from megarl.families.model_weights import model_weights, shapes
from megarl.images import FROZEN
from megarl.models import delta_net, mamba
from megarl.models.model_shard import ShardedModel
from megarl.planning.estimate import pass_tokens
from megarl.reward_types import RewardInfo
from megarl.rewards.scorer import Scorer
from megarl.rewards.task_scorer import TaskFacts, TaskScorer
from megarl.rewards.validation import reward_specs
from megarl.rl.reward_model import ShardedReward
from megarl.rl.teacher import Teacher
from megarl.roles import POLICY, Role
from megarl.rollout.engine import Engine
from megarl.rollout.episode_state import EpisodeConfig
from megarl.rollout.generator import Generator
from megarl.runtime import device, world
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.startup.preflight import Inputs
from megarl.training import trainer_factory
from megarl.training.origin import ModelOrigin
from megarl.training.trainer import Trainer
from megarl.weights.dist_checkpoint import DistCheckpoint
from megarl.weights.sources import Fresh, Source


def build_generator(
    config: ResolvedConfig, inputs: Inputs, grid: ProcessGrid, offload: OffloadManager, ranks: RankGroup
) -> Generator:
    """Builds the generator. Call it before the trainers, since vLLM checks free memory when it starts."""
    reads_text = any(
        task.stop or task.has_agent or closing_text(inputs.tasks[name].template)
        for name, task in config.by_task.items()
    )
    with offload.phases.guard("loading"):
        engine = Engine(
            inputs.models.files[POLICY],
            config,
            config,
            config.engine_limits(grid.engines),
            grid.rollout_tp,
            inputs.end_tokens,
            ranks.timeout,
            reads_text=reads_text,
            image_processor=inputs.image_processor,
            dp=grid.rollout_dp,
        )
    device.share_cores(ranks.local_size)
    tasks = {
        name: EpisodeConfig(
            task,
            MultiTurnTokenizer(inputs.tasks[name].template, inputs.end_tokens),
            task.max_prompt_tokens,
            task.max_new_tokens,
            copies_environments=any(reward.needs_environments for reward in inputs.tasks[name].rewards),
            environments=EnvironmentPool(task) if task.has_episodes and ranks.rank % grid.rollout_tp == 0 else None,
            replays_routing=config.routing_replay,
            max_teacher_prompt_tokens=task.teacher_prompt_limit,
        )
        for name, task in config.by_task.items()
    }
    return Generator(engine, tasks, config.temperature, config.seed, grid, offload, ranks)


def make_groups(grid: ProcessGrid, phases: Phases, ranks: RankGroup) -> None:
    """Makes Megatron's process groups. Call it once, after the generator is built and before any trainer."""
    with phases.guard("loading"):
        world.split(grid, ranks.timeout)


def build_trainers(
    config: ResolvedConfig,
    inputs: Inputs,
    sources: Mapping[Role, Source],
    grid: ProcessGrid,
    offload: OffloadManager,
    ranks: RankGroup,
    *,
    fingerprints: dict[str, str],
    checkpoint: Path | None = None,
    without: Collection[Role] = (),
) -> dict[Role, Trainer]:
    """Builds a trainer for each role.

    Trained weights come from the `checkpoint`, if there is one, and all others from the original model.
    """
    files = inputs.models.files
    loaded: dict[Role, ShardedModel] = {}

    def load(role: Role, model: ShardedModel) -> None:
        copy_from = None
        if POLICY in loaded and not checkpoint and files[role] == files[POLICY]:
            copy_from = loaded[POLICY]  # each weight is read from disk once
            offload.bring_weights(POLICY)
        saved = [DistCheckpoint(checkpoint, f"{role}/")] if checkpoint and role.trains else []
        original = initial_weights(role, inputs, sources[role], config.seed, without=saved[0].tensors if saved else ())
        with console.progress(f"loading the {role}", len(model.layout.pieces)) as advance:
            for source in [*saved, original]:
                model.load(source, advance, copy_from)
        if inputs.image_processor and model.arch.vision:
            model.image_processor = inputs.image_processor.for_tower(model.arch.vision)
            model.tower_name = FROZEN if files[role] == files[POLICY] else role.name
        loaded[role] = model
        offload.release_models()
        for recurrent in (delta_net, mamba):
            recurrent.autotune(model.arch, model.grid, model.dtype, role.trains)
        ranks.barrier()  # disks differ in speed, and the next collective has the shorter timeout

    def origin(role: Role) -> ModelOrigin:
        assets = (config.dtype, inputs.template.custom, inputs.end_tokens, config.max_pixels)
        return ModelOrigin(files[role], sources[role], *assets, config.plain(), fingerprints, inputs.score_config)

    models = {role: arch for role, arch in inputs.models.architectures.items() if role not in without}
    with offload.phases.guard("loading"):
        return trainer_factory.build_trainers(
            models,
            grid,
            offload,
            ranks,
            load,
            memory=config.replace(micro_batch_tokens=min(config.micro_batch_tokens, pass_tokens(config))),  # as planned
            optimizer=config,
            max_tokens=max(config.sequence_tokens, config.micro_batch_tokens),
            temperature=config.temperature,
            balance_coef=config.moe_balance_coef,
            routing_replay=config.routing_replay,
            with_bridge=not config.is_offline,
            origins={role: origin(role) for role in models},
        )


def initial_weights(role: Role, inputs: Inputs, source: Source, seed: int, without: Collection[str] = ()) -> Source:
    """Returns the model's weights with the adapters and the head that a first start adds."""
    every = shapes(model_weights(inputs.models.architectures[role]))
    label = inputs.models.reward_label(role)
    wanted = {key: shape for key, shape in every.items() if key not in without}
    return Fresh(source, wanted, seed, label, random_head=inputs.models.architectures[role].scores_sequences)


def build_teacher(config: ResolvedConfig, trainers: Mapping[Role, Trainer]) -> Teacher | None:
    if not (role := config.teacher_role):
        return None
    return Teacher(trainers[role], bool(config.teacher_prompt_column), config.for_teacher_prompts().micro_batch_tokens)


def build_scorer(config: ResolvedConfig, inputs: Inputs, grid: ProcessGrid, ranks: RankGroup) -> Scorer:
    scorers = {}
    for name, task in config.by_task.items():
        own = inputs.tasks[name]
        facts = TaskFacts(name, task.max_new_tokens, own.columns("--data"), own.columns("--eval-data"))
        specs = enumerate(reward_specs(task))
        unsharded = {index: spec for index, spec in specs if (name, index) not in inputs.models.reward_roles}
        episodes = RewardInfo(task.episode_kind) if task.has_episodes else None
        tokenizer = own.template.tokenizer
        scorers[name] = TaskScorer(facts, task, own.rewards, unsharded, tokenizer, grid.engines, ranks, episodes)
    return Scorer(scorers)


def attach_reward_models(scorer: Scorer, trainers: Mapping[Role, Trainer], inputs: Inputs) -> None:
    for (task, index), role in inputs.models.reward_roles.items():
        scorer.tasks[task].sharded[index] = ShardedReward(trainers[role], inputs.models.rewards[task][index])
