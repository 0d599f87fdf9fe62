"""Start the engine, load the models, and wire a job together."""

from megarl import console
from megarl.config.settings import Settled
from megarl.data.dialogue import Dialogue
from megarl.environments.host import Host
from megarl.families.catalog import catalog, shapes
from megarl.models.sharded import ShardedModel
from megarl.planning.cards import of_this_job
from megarl.planning.estimate import item_size
from megarl.planning.sizes import elements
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
from megarl.run.preparation import Prepared
from megarl.run.store import Store
from megarl.runtime import device, world
from megarl.runtime.phases import Phases
from megarl.runtime.residency import Residency
from megarl.training.assembly import build_models, connect_engine
from megarl.training.reward_model import ShardedReward
from megarl.training.trainer import Trainer
from megarl.weights.dist_files import DistFiles
from megarl.weights.sources import Fresh, Source


def build_job(prepared: Prepared) -> Job:
    """Collective."""
    config, inputs, progress, grid = prepared.config, prepared.inputs, prepared.progress, prepared.estimate.grid
    models, phases, checkpoint_bytes = inputs.models, Phases(), prepared.estimate.checkpoint_bytes
    residency = Residency(config.weight_offload, phases)
    specs = dict(enumerate(specs_of(config, config.swift_arguments)))
    unsharded = {index: spec for index, spec in specs.items() if reward_role(index) not in models.files}
    scorer = Scorer(config, inputs.rewards, unsharded, inputs.template.tokenizer, grid.engines, _episodes(config))
    with phases.guard("loading"):
        # First, while the GPU is empty: vLLM checks free memory when it starts.
        limits = config.engine_limits(grid.engines)
        reads_text = bool(config.stop or config.agent)
        engine = Engine(models.files[POLICY], config, config, limits, grid.rollout_tp, inputs.end_tokens, reads_text)
        device.share_cores(world.local_size())
        speeds = of_this_job(item_size(config) * elements(prepared.estimate.models[POLICY], grid, 0)[0])
        world.split(grid)
        trainer = _build_trainer(prepared, residency)
        bridge = connect_engine(engine, trainer.policy.model, residency, config.bucket_mib)
    for role, model in trainer.frozen.items():
        if role.reward_index is not None:
            reward = ShardedReward(role, model, models.rewards[role.reward_index], residency, config.micro_batch_tokens)
            scorer.sharded[role.reward_index] = reward
    store = Store(prepared, trainer)
    if progress.step:
        store.restore_optimizers(progress)
    reporter = Reporter(
        prepared.folder.path,
        progress.step,
        scorer.texts.decode,
        run=config,
        algorithm=config,
        rewards=config,
        recorded=config.plain(),
    )
    deadline = Deadline(config.deadline or world.on_first(allocation_end), progress, checkpoint_bytes)
    sampler = Sampler(engine, grid, _rules(prepared))
    return Job(prepared, phases, residency, sampler, scorer, trainer, bridge, store, reporter, deadline, speeds)


def _episodes(config: Settled) -> Description | None:
    names = [name for name in ("agent", "environment", "tools") if getattr(config, name)]
    return Description(names[0]) if names else None


def _rules(prepared: Prepared) -> Rules:
    config, inputs = prepared.config, prepared.inputs
    leads = world.rank() % prepared.estimate.grid.rollout_tp == 0
    return Rules(
        config,
        Dialogue(inputs.template, inputs.end_tokens),
        config.seed,
        config.max_prompt_tokens,
        config.max_new_tokens,
        copies_environments=any(reward.needs_environments for reward in inputs.rewards),
        host=Host(config) if leads and config.has_episodes else None,
    )


def _build_trainer(prepared: Prepared, residency: Residency) -> Trainer:
    config, files = prepared.config, prepared.inputs.models.files
    loaded: dict[Role, ShardedModel] = {}

    def load(role: Role, model: ShardedModel) -> None:
        twin = None
        if role != POLICY and not prepared.progress.step and files[role].folder == files[POLICY].folder:
            twin = loaded[POLICY]  # each weight is read from disk once
            residency.bring_weights(POLICY)
        with console.progress(f"loading the {role}", len(model.layout.pieces)) as advance:
            for source in _sources(prepared, role):
                model.load(source, advance, twin)
        loaded[role] = model
        residency.clear()
        world.barrier()  # disks differ in speed, and the next collective has the shorter timeout

    learners, frozen = build_models(
        prepared.inputs.models.architectures,
        prepared.estimate.grid,
        residency,
        load,
        memory=config,
        optimizer=config,
        balance_coef=config.moe_balance_coef,
    )
    return Trainer(config, config, config.micro_batch_tokens, residency, learners, frozen)


def _sources(prepared: Prepared, role: Role) -> list[Source]:
    """What trains comes from the checkpoint, if there is one. All else is always the original model."""
    models, step = prepared.inputs.models, prepared.progress.step
    wanted = shapes(catalog(models.architectures[role]))
    sources: list[Source] = []
    if step and role.trains:
        sources.append(DistFiles(prepared.folder.checkpoint(step), f"{role}/"))
        wanted = {key: shape for key, shape in wanted.items() if key not in sources[0].tensors}
    label = -1 if role.reward_index is None else models.rewards[role.reward_index].label
    return [*sources, Fresh(prepared.sources[role], wanted, prepared.config.seed, label)]
