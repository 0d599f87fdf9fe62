"""Start the engine, load the models, and wire a job together."""

from collections.abc import Collection

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.config.settings import ResolvedConfig
from megarl.data.end_of_turn import closing_text
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments.host import Host
from megarl.families.model_weights import model_weights, shapes
from megarl.images import FROZEN
from megarl.models import delta_net
from megarl.models.sharded import ShardedModel
from megarl.planning.estimate import item_size
from megarl.planning.gpu_specs import of_this_job
from megarl.planning.shard_sizes import elements
from megarl.reporting.reporter import Reporter
from megarl.rewards.checks import specs_of
from megarl.rewards.items import Description
from megarl.rewards.scorer import Scorer
from megarl.roles import POLICY, Role, reward_role
from megarl.rollout.engine import Engine
from megarl.rollout.episode import Rules
from megarl.rollout.sampler import Sampler
from megarl.run.deadline import Deadline, allocation_end
from megarl.run.job import Job
from megarl.run.saver import Saver
from megarl.run.store import Store
from megarl.runtime import device, world
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phases import Phases
from megarl.runtime.stopping import Stop
from megarl.startup.preflight import Inputs
from megarl.startup.preparation import Prepared
from megarl.training.assembly import build_models, connect_engine
from megarl.training.reward_model import ShardedReward
from megarl.training.trainer import Trainer
from megarl.weights.dist_checkpoint import DistCheckpoint
from megarl.weights.sources import Fresh, Source


def build_job(prepared: Prepared, stop: Stop) -> Job:
    """Collective."""
    config, inputs, progress, grid = prepared.config, prepared.inputs, prepared.progress, prepared.estimate.grid
    phases, checkpoint_bytes = Phases(), prepared.estimate.checkpoint_bytes
    offload = OffloadManager(config.weight_offload, phases)
    scorer = build_scorer(config, inputs, grid)
    with phases.guard("loading"):
        # First, while the GPU is empty: vLLM checks free memory when it starts.
        sampler = build_sampler(config, inputs, grid)
        speeds = of_this_job(item_size(config) * elements(prepared.estimate.models[POLICY], grid, 0)[0])
        world.split(grid)
        trainer = _build_trainer(prepared, offload)
        bridge = connect_engine(
            sampler.engine, trainer.policy.model, offload, config.bucket_mib, prepared.sources[POLICY]
        )
    attach_reward_models(scorer, trainer.frozen, inputs, offload, config.micro_batch_tokens)
    store = Store(prepared, trainer)
    if prepared.checkpoint:
        store.restore_optimizers(prepared.checkpoint, progress)
    reporter = Reporter(
        prepared.folder.path,
        progress.step,
        scorer.texts.decode,
        run=config,
        algorithm=config,
        rewards=config,
        recorded=config.plain(),
        has_teacher=bool(config.teacher_model),
    )
    deadline = Deadline(config.deadline or world.on_first(allocation_end), progress, checkpoint_bytes)
    saver = Saver(store, progress, phases, stop)
    return Job(
        prepared, phases, offload, sampler, scorer, trainer, bridge, store, saver, stop, reporter, deadline, speeds
    )


def build_scorer(config: ResolvedConfig, inputs: Inputs, grid: ProcessGrid) -> Scorer:
    specs = dict(enumerate(specs_of(config, config.swift_arguments)))
    unsharded = {index: spec for index, spec in specs.items() if reward_role(index) not in inputs.models.files}
    return Scorer(config, inputs.rewards, unsharded, inputs.template.tokenizer, grid.engines, _episodes(config))


def build_sampler(config: ResolvedConfig, inputs: Inputs, grid: ProcessGrid) -> Sampler:
    files, limits, reads_text = (
        inputs.models.files[POLICY],
        config.engine_limits(grid.engines),
        bool(config.stop or config.agent or closing_text(inputs.template)),
    )
    engine = Engine(
        files, config, config, limits, grid.rollout_tp, inputs.end_tokens, reads_text, inputs.image_processor
    )
    device.share_cores(world.local_size())
    return Sampler(engine, grid, _rules(config, inputs, grid))


def attach_reward_models(
    scorer: Scorer, frozen: dict[Role, ShardedModel], inputs: Inputs, offload: OffloadManager, budget: int
) -> None:
    for role, model in frozen.items():
        if (index := role.reward_index) is not None:
            scorer.sharded[index] = ShardedReward(role, model, inputs.models.rewards[index], offload, budget)


def attach_image_processor(role: Role, model: ShardedModel, inputs: Inputs) -> None:
    if inputs.image_processor and model.arch.vision:
        files, model.image_processor = inputs.models.files, inputs.image_processor.for_tower(model.arch.vision)
        model.tower_name = FROZEN if files[role] == files[POLICY] else role.name


def as_stored(role: Role, inputs: Inputs, source: Source, seed: int, without: Collection[str] = ()) -> Source:
    """With the adapters and the head that a first start adds."""
    wanted = {
        key: shape
        for key, shape in shapes(model_weights(inputs.models.architectures[role])).items()
        if key not in without
    }
    label = -1 if role.reward_index is None else inputs.models.rewards[role.reward_index].label
    return Fresh(source, wanted, seed, label)


def _episodes(config: ResolvedConfig) -> Description | None:
    names = [name for name in ("agent", "environment", "tools") if getattr(config, name)]
    return Description(names[0]) if names else None


def _rules(config: ResolvedConfig, inputs: Inputs, grid: ProcessGrid) -> Rules:
    leads = world.rank() % grid.rollout_tp == 0
    return Rules(
        config,
        MultiTurnTokenizer(inputs.template, inputs.end_tokens),
        config.seed,
        config.max_prompt_tokens,
        config.max_new_tokens,
        copies_environments=any(reward.needs_environments for reward in inputs.rewards),
        host=Host(config) if leads and config.has_episodes else None,
        replays_routing=config.routing_replay,
    )


def _build_trainer(prepared: Prepared, offload: OffloadManager) -> Trainer:
    config, files = prepared.config, prepared.inputs.models.files
    loaded: dict[Role, ShardedModel] = {}

    def load(role: Role, model: ShardedModel) -> None:
        twin = None
        if role != POLICY and not prepared.progress.step and files[role] == files[POLICY]:
            twin = loaded[POLICY]  # each weight is read from disk once
            offload.bring_weights(POLICY)
        with console.progress(f"loading the {role}", len(model.layout.pieces)) as advance:
            for source in _sources(prepared, role):
                model.load(source, advance, twin)
        attach_image_processor(role, model, prepared.inputs)
        loaded[role] = model
        offload.clear()
        delta_net.autotune(model.arch, model.grid, model.dtype, role.trains)
        world.barrier()  # disks differ in speed, and the next collective has the shorter timeout

    learners, frozen = build_models(
        prepared.inputs.models.architectures,
        prepared.estimate.grid,
        offload,
        load,
        memory=config,
        optimizer=config,
        balance_coef=config.moe_balance_coef,
    )
    return Trainer(config, config, config.micro_batch_tokens, offload, learners, frozen, prepared.inputs.functions)


def _sources(prepared: Prepared, role: Role) -> list[Source]:
    """What trains comes from the checkpoint, if there is one. All else is always the original model."""
    saved: list[Source] = (
        [DistCheckpoint(prepared.checkpoint, f"{role}/")] if prepared.checkpoint and role.trains else []
    )
    known = saved[0].tensors if saved else ()
    return [*saved, as_stored(role, prepared.inputs, prepared.sources[role], prepared.config.seed, without=known)]
