"""Wire the loop of supervised training, DPO or a reward model together. No vLLM is started."""

import gc
import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from megarl.algorithms.schedules import lr_share
from megarl.data.example_set import Examples
from megarl.offline.batch import pack_examples
from megarl.offline.example_stream import ExampleStream, in_order
from megarl.offline.loop import OfflineLoop
from megarl.offline.reference import ReferenceLogprobs
from megarl.offline.update import Metrics, OfflineUpdater
from megarl.planning.measured_vs_predicted import offline_step_costs
from megarl.reporting.batches import write_batch
from megarl.reporting.metrics_log import MetricsLog
from megarl.roles import POLICY, REFERENCE, Role
from megarl.run.callbacks import Callbacks
from megarl.runtime import device
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import OFFLINE_REMEDIES, Phases
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import Stop
from megarl.startup import build
from megarl.startup.build_bookkeeper import build_bookkeeper, build_deadline, restored_checkpointer
from megarl.startup.preparation import Prepared
from megarl.training.trainer import Trainer
from megarl.weights.model_files import EVERY_KIND

if TYPE_CHECKING:
    from megarl.startup.build_loop import MakeCallbacks

Batches = Callable[[], Iterable[list[int]]]


def build_offline_loop(
    prepared: Prepared[Examples],
    stop: Stop,
    ranks: RankGroup,
    cleanup: ExitStack,
    make_callbacks: "MakeCallbacks | None",
) -> OfflineLoop | None:
    """Collective. Returns the loop, or None if the deadline came while DPO's reference log-probs were computed."""
    config = prepared.config
    examples = prepared.train_data
    held_out = prepared.held_out
    phases = Phases(OFFLINE_REMEDIES)
    device.share_cores(ranks.local_size)
    build.make_groups(prepared.estimate.grid, phases, ranks)
    stream = ExampleStream(examples, prepared.length, config.seed, ranks)
    needed: dict[str, tuple[Examples, Batches]] = {"data": (examples, stream.remaining)}
    if held_out is not None:
        needed["eval-data"] = held_out, partial(in_order, held_out, config.batch_size)
    references = {name: _open_reference(prepared, name, data, ranks) for name, (data, _) in needed.items()}
    work = [(reference, needed[name][1]) for name, reference in references.items() if reference]
    if not (trainer := _policy_after_reference(prepared, work, phases, ranks)):
        return None

    checkpointer = restored_checkpointer(prepared, [trainer])
    log = MetricsLog(prepared.folder.path, prepared.progress.step, ranks, run=config, recorded=config.plain())
    cleanup.callback(log.close)
    callbacks = make_callbacks(prepared, None, {POLICY: trainer}) if make_callbacks else Callbacks()
    updater = OfflineUpdater(trainer, config.method, str(config.loss), config, callbacks)

    def evaluate() -> Metrics:
        assert held_out is not None
        with phases.timed("eval"), phases.untimed():
            numbers = in_order(held_out, config.batch_size)
            batches = (pack_examples(held_out.__getitem__, batch, trainer, config.trains_pairs) for batch in numbers)
            return updater.evaluate(batches, references["eval-data"])

    def log_batch(step: int, numbers: list[int]) -> None:
        if config.save_batches and ranks.rank == 0:
            write_batch(prepared.folder.path, step, map(examples.__getitem__, numbers), config.trains_pairs)

    def learning_rate(step: int) -> float:
        return config.lr * lr_share(config, step, prepared.progress.schedule_steps)

    evaluation = None if held_out is None else evaluate
    bookkeeper = build_bookkeeper(
        prepared, checkpointer, lambda: lambda _: {}, evaluation, log, phases, stop, ranks, cleanup
    )
    costs = offline_step_costs(prepared.estimate, phases, ranks)
    return OfflineLoop(
        stream, updater, references["data"], learning_rate, log_batch, costs, bookkeeper, phases, callbacks
    )


def _open_reference(
    prepared: Prepared[Examples], name: str, examples: Examples, ranks: RankGroup
) -> ReferenceLogprobs | None:
    if prepared.config.method != "dpo":
        return None
    model = prepared.fingerprints[(REFERENCE.name if prepared.config.reference_model else "model") + EVERY_KIND]
    key = hashlib.sha256(f"{examples.key} {model} {prepared.config.dtype}".encode()).hexdigest()[:16]
    return ReferenceLogprobs(examples, prepared.folder.path / "reference" / name, key, ranks)


def _policy_after_reference(
    prepared: Prepared[Examples], work: list[tuple[ReferenceLogprobs, Batches]], phases: Phases, ranks: RankGroup
) -> Trainer | None:
    """Computes the reference log-probs that are missing, and returns the policy. The two are never loaded together.

    The policy is its own reference before its first update, and with LoRA always. Otherwise the reference is loaded
    first, and let go again.
    """
    config = prepared.config
    deadline = build_deadline(prepared, ranks)
    work = [(reference, batches) for reference, batches in work if reference.count_missing(batches)]

    def load(role: Role) -> Trainer:
        others = set(prepared.inputs.models.architectures) - {role}
        offload = OffloadManager("off", phases)  # the only model is never idle
        return build.build_trainers(
            config,
            prepared.inputs,
            prepared.sources,
            prepared.estimate.grid,
            offload,
            ranks,
            fingerprints=prepared.fingerprints,
            checkpoint=prepared.checkpoint,
            without=others,
        )[role]

    def fill(trainer: Trainer) -> bool:
        adapted = bool(trainer.model.arch.lora)
        return all(reference.fill(batches, trainer, adapted, deadline.is_near) for reference, batches in work)

    if work and config.has_own_reference and (config.reference_model or prepared.checkpoint):
        if not fill(load(REFERENCE)):
            return None
        gc.collect()  # Megatron's modules refer to each other
        device.release_cache()
        return load(POLICY)
    policy = load(POLICY)
    return policy if fill(policy) else None
