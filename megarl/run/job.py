"""The parts of a running job, wired together. loop.py says in what order they act."""

import math
from functools import partial

from megarl import console
from megarl.algorithms.advantages import overlong_penalty
from megarl.families.catalog import catalog, shapes
from megarl.models.sharded import ShardedModel
from megarl.planning.estimate import GIB, training_flops
from megarl.reporting.metrics import eval_metrics, rollout_metrics
from megarl.reporting.reporter import Reporter
from megarl.rewards.checks import specs_of
from megarl.rewards.items import Context
from megarl.rewards.scorer import Scorer
from megarl.rollout.engine import Engine
from megarl.rollout.sampler import draw
from megarl.run import deadline
from megarl.run.preparation import Prepared
from megarl.run.store import Store
from megarl.runtime import device, world
from megarl.runtime.phases import Phases
from megarl.runtime.residency import Residency
from megarl.samples import Prompt, Sample, groups_of, has_signal
from megarl.training.assembly import build_trainer, connect_engine
from megarl.training.reward_model import ShardedReward
from megarl.weights.dist_files import DistFiles
from megarl.weights.sources import Fresh, Source


class Job:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.config, self.progress = prepared, prepared.config, prepared.progress
        config, inputs, models = prepared.config, prepared.inputs, prepared.inputs.models
        self.total_steps, self.eval_seconds = prepared.total_steps, 0.0
        self.grid, self.phases = prepared.estimate.grid, Phases()
        self.residency = Residency(config.weight_offload, self.phases)
        holds_samples = world.rank() % self.grid.rollout_tp == 0
        self.scorer = Scorer(
            config, inputs.rewards, specs_of(config, models.rewards), inputs.template.tokenizer, holds_samples
        )
        with self.phases.guard("loading"):
            # First, while the GPU is empty: vLLM checks free memory when it starts.
            self.engine = Engine(config, models.files["policy"], self.grid.engines)
            device.share_cores(world.local_size())
            world.split(self.grid)
            self.trainer, frozen = build_trainer(config, self.grid, models.architectures, self.residency, self._load)
            self.bridge = connect_engine(self.engine, self.trainer)
        for index, reward in models.rewards.items():
            if model := frozen.get(role := f"reward {index + 1}"):
                self.scorer.sharded[index] = ShardedReward(
                    role, model, reward.files, self.residency, config.micro_batch_tokens
                )
        self.store = Store(
            prepared.folder,
            self.trainer,
            models.files,
            prepared.fingerprints,
            inputs.template.custom,
            prepared.estimate.checkpoint_bytes,
        )
        if self.progress.step:
            self.store.restore_optimizers(self.progress)
        self.reporter = Reporter(config, prepared.folder.path, self.progress.step, self.scorer.decode)
        self.deadline = config.deadline or world.on_first(deadline.allocation_end)

    def _load(self, role: str, model: ShardedModel) -> None:
        """What trains comes from the checkpoint, if there is one. All else is always the original model."""
        wanted = shapes(catalog(model.arch))
        sources: list[Source] = []
        if self.progress.step and role in ("policy", "critic"):
            sources.append(DistFiles(self.prepared.folder.checkpoint(self.progress.step), f"{role}/"))
            wanted = {key: shape for key, shape in wanted.items() if key not in sources[0].tensors}
        labels = {f"reward {index + 1}": reward.label for index, reward in self.prepared.inputs.models.rewards.items()}
        sources.append(Fresh(self.prepared.sources[role], wanted, self.config.seed, labels.get(role, -1)))
        files, twin = self.prepared.inputs.models.files, None
        if role == "policy":
            self._policy = model
        elif not self.progress.step and files[role].folder == files["policy"].folder:  # read each weight once
            twin = self._policy
            self.residency.show("policy")
        with console.progress(f"loading the {role}", len(model.layout.pieces)) as advance:
            for source in sources:
                model.load(source, advance, twin)
        self.residency.clear()
        world.barrier()  # disks differ in speed, and the next collective has the shorter timeout

    def collect(self, step: int) -> tuple[list[Sample], dict[str, float]]:
        """A step's scored samples. With dynamic sampling, groups with equal rewards are replaced by new prompts."""
        config, progress, wanted = self.config, self.progress, self.config.prompts_per_step
        self.total_steps = self.prepared.total_steps  # read while step and position agree
        drawn: list[Sample] = []
        kept: list[list[Sample]] = []
        for rounds_left in range(config.resample_rounds, -1, -1):
            count = int(min(wanted, 2 * (wanted - len(kept)), self.prepared.prompt_limit - progress.position))
            if count <= 0:
                break
            prompts = dict(
                enumerate(self.prepared.prompts.take(progress.position, count, config.seed), len(groups_of(drawn)))
            )
            progress.position += count
            latest = self._sample(prompts, config.samples_per_prompt, config.temperature, step, last=not rounds_left)
            kept += [group for group in groups_of(latest) if has_signal(group) or not config.resample_rounds]
            drawn += latest
        metrics = rollout_metrics(drawn)
        samples = [sample for group in kept[:wanted] for sample in group] or latest
        for sample in samples:
            sample.reward -= config.overlong_penalty * overlong_penalty(
                sample.length, config.max_new_tokens, config.overlong_share
            )
        return samples, metrics | {"groups/trained": len(groups_of(samples))}

    def evaluate(self) -> dict[str, float]:
        """With the same seeds each time, so that a change in the score comes from the weights."""
        config, held_out = self.config, self.prepared.held_out
        if held_out is None:
            return {}
        with self.phases.timed("eval"), self.phases.untimed():
            temperature = config.temperature if config.eval_samples > 1 else 0.0
            samples = self._sample(dict(enumerate(held_out)), config.eval_samples, temperature, step=0)
        return eval_metrics(samples, config.eval_samples, config.pass_reward)

    def _sample(
        self, prompts: dict[int, Prompt], count: int, temperature: float, step: int, last: bool = False
    ) -> list[Sample]:
        """Step 0 is evaluation. After a step's `last` round, the engine goes to sleep while rewards finish."""
        prepared, config = self.prepared, self.config
        columns = tuple(sorted(prepared.inputs.data["--data" if step else "--eval-data"][1].columns))
        epoch = self.progress.position / len(prepared.prompts)
        context = Context(self.progress.step, self.total_steps, epoch, config.max_new_tokens, columns)
        self.residency.hand_to_engine()
        with self.phases.phase("rollout"):
            begin = partial(self.scorer.begin, context=context)
            samples = draw(self.engine, self.grid, prompts, count, temperature, (config.seed, step), begin)
        with self.phases.timed("scoring"):
            self.scorer.finish(samples, context, self.residency.leave_engine if last else None)
        return samples

    def costs(self, metrics: dict[str, float]) -> dict[str, float]:
        """Collective. Time, memory and traffic since the last call."""
        costs, estimate = self.phases.collect(), self.prepared.estimate
        self.eval_seconds = max(self.eval_seconds, costs.get("time/eval", 0.0))
        if "time/step" not in costs:
            return {}
        for phase in estimate.stages[0]:
            costs[f"memory/predicted/{phase}_gib"] = estimate.expected(phase) / GIB
        costs["sync/bytes_received"] = int(world.largest(self.bridge.bytes_received)[0])
        tokens = metrics["tokens/prompt"] + metrics["tokens/response"]
        costs["speed/tokens_per_device_second"] = tokens / costs["time/step"] / self.grid.size
        if peak := device.peak_flops():
            work = training_flops(estimate.models["policy"]) * metrics["tokens/trained"] * self.config.passes_per_step
            costs["speed/mfu"] = work / (costs["time/policy"] * peak * self.grid.size)
        seconds = costs["time/step"] + self.eval_seconds  # the next step may end with an evaluation
        self.progress.slowest_step_seconds = max(self.progress.slowest_step_seconds, seconds)
        return costs

    def out_of_time(self) -> bool:
        size = self.prepared.estimate.checkpoint_bytes
        return math.isfinite(self.deadline) and world.on_first(
            lambda: deadline.must_stop(self.deadline, self.progress, size)
        )

    def close(self) -> None:
        self.scorer.close()
        self.reporter.close()
        self.residency.clear()
        self.engine.close()
