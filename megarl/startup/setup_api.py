"""`megarl.setup` and `megarl.once`: a trainer and a generator for a script's own loop."""

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from megarl import console
from megarl.config.loading import load_config
from megarl.config.root_config import Config
from megarl.errors import MisuseError, RunError, UsageError, first_line, writing
from megarl.planning.auto_settings import resolved_config
from megarl.planning.estimate import pass_tokens
from megarl.roles import POLICY
from megarl.runtime import failure, world
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import END_OF_BLOCK, RankGroup
from megarl.startup import preflight
from megarl.startup.job_plan import plan_training
from megarl.startup.preparation import open_weights
from megarl.startup.process_setup import job_process

if TYPE_CHECKING:
    from megarl.rollout.generator import Generator
    from megarl.training.trainer import Trainer

# Settings that only the built-in loop could follow. They would load other models, data or code, so they are unset.
LOOP_SETTINGS = (
    *("data", "data_weights", "eval_data", "eval_every", "keep_best", "resume_from"),
    *("reward", "reward_weights", "reward_form", "reward_kwargs", "algo", "advantage", "loss", "resample_rounds"),
    *("kl_coef", "kl_target", "reference_model", "teacher_model", "teacher_coef", "critic_model", "critic_warmup"),
    *("teacher_prompt_column", "max_teacher_prompt_tokens", "retire_above"),
)
_MISLEADING = ("kl_coef", "teacher_model", "teacher_prompt_column", "critic_model", "resume_from")

_open: list[RankGroup] = []  # of the `setup` whose block is running


@contextmanager
def setup(given: dict[str, Any]) -> Iterator[tuple["Trainer", "Generator"]]:
    if _open:
        raise UsageError("megarl.setup was called inside another's block. A process holds one trainer and generator.")
    if (method := load_config(given)[0].method) != "rl":
        raise UsageError(f"megarl.setup has no method, since the script is the loop. Give {method} to megarl.train.")
    unused = [name for name in _MISLEADING if getattr(load_config(given)[0], name)]
    config, problems = load_config(given | dict.fromkeys(LOOP_SETTINGS), required=("model",), trains=False)
    config = config.replace(tasks=[task.without(LOOP_SETTINGS) for task in config.tasks])
    with job_process(config) as (ranks, cleanup, log_in):
        # A script's `out` is its own folder and gets only logs, so it need not pass for a run folder.
        inputs = preflight.check(config.replace(out=""), problems, ranks, trains=False)
        ranks.check_same_call("megarl.setup", _shared_settings(config))
        if unused:
            console.warn(
                f"megarl.setup builds the policy alone, from `model`, so these have no effect: {', '.join(unused)}."
            )
        estimate = plan_training(config, inputs.models.architectures, ranks)
        resolved = resolved_config(estimate)
        resolved = resolved.replace(micro_batch_tokens=min(resolved.micro_batch_tokens, pass_tokens(resolved)))
        if config.out:
            with writing(out := Path(config.out).expanduser()):
                out.mkdir(parents=True, exist_ok=True)
            log_in(out)
        sources = open_weights(inputs, {}, ranks)
        fingerprints = ranks.run_on_first(lambda: inputs.models.files[POLICY].fingerprints("model", sources[POLICY]))
        from megarl.startup import build  # it imports Megatron's layers, which need the device to be chosen first

        ending: BaseException | None = None
        freed_last = cleanup.enter_context(ExitStack())
        # A single process is the script's own, which may catch Ctrl-C or any error.
        with failure.together(ranks, advice="") if ranks.size > 1 else nullcontext():
            offload = OffloadManager(resolved.weight_offload, Phases())
            generator = build.build_generator(resolved, inputs, estimate.grid, offload, ranks)
            cleanup.callback(generator.close)
            build.make_groups(estimate.grid, offload.phases, ranks)
            trainers = build.build_trainers(
                resolved, inputs, sources, estimate.grid, offload, ranks, fingerprints=fingerprints
            )
            generator.update_weights(trainers[POLICY])
            freed_last.callback(trainers[POLICY].free_memory)
            _open.append(ranks)
            cleanup.callback(_open.clear)
            cleanup.callback(ranks.refusals.append, f"after {END_OF_BLOCK}. Move it inside.")
            try:
                try:
                    with console.python_output_restored():
                        yield trainers[POLICY], generator
                except SystemExit as error:
                    ending = error
                if not ranks.refusals:
                    ranks.check_same_call(END_OF_BLOCK)
            except MisuseError as error:  # every rank has it, so all can leave in order
                ending = error
        if ending:
            raise ending


def _shared_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that must be equal on all ranks. Paths may differ between nodes."""
    return {name: value for name, value in config.plain().items() if name not in ("model", "out", "deadline")}


def once[T](function: Callable[[], T]) -> T:
    if not _open and world.size() == 1:
        return function()
    if not _open:
        raise UsageError("Under torchrun, megarl.once works only inside the block of megarl.setup. Move it there.")
    ranks = _open[0]
    ranks.check_same_call(
        "megarl.once", problems=[] if callable(function) else ["it takes a function, not its result."]
    )
    with ranks.refusing_calls("inside megarl.once, where only one rank runs. Call it on every rank instead."):
        result, error = pickle.loads(ranks.run_on_first(lambda: _pickled_outcome(function)))
    if error:
        raise error
    return result


def _pickled_outcome(function: Callable[[], Any]) -> bytes:
    """Returns its result or its error, in a form that every rank can read."""
    try:
        result = function()
    except (Exception, SystemExit) as error:
        details = traceback.format_exc().rstrip()
        try:
            pickle.loads(pickled := cloudpickle.dumps((None, error)))
        except Exception:
            return pickle.dumps((None, RunError(f"The function given to megarl.once failed:\n{details}")))
        return pickled
    try:
        return cloudpickle.dumps((result, None))
    except Exception as error:
        raise MisuseError(
            f"megarl.once cannot send its function's result: {first_line(error)}. Return plain data."
        ) from None
