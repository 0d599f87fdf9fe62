"""`megarl doctor --train`. Each start of the job is a child process, as a resumed job is a new one."""

import multiprocessing
import os
import shutil
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch  # imported once for all children, which is safe to fork while CUDA has not been touched

from megarl import console
from megarl.commands.doctor.findings import Findings
from megarl.commands.doctor.tiny_job import LAYOUT, STEPS, job_settings, taken, write_model_and_data
from megarl.config.process_grid import ranks_needed
from megarl.config.root_config import Config
from megarl.errors import RunError, UsageError
from megarl.roles import POLICY
from megarl.runtime import device, gpu_driver_checks, world


def run_trial(config: Config, out: str) -> int:
    report = Path(out).expanduser() / "doctor.json"
    started = time.monotonic()
    if world.size() % (needed := ranks_needed(config)):
        raise UsageError(f"This layout needs a multiple of {needed} processes, and has {world.size()}. Use torchrun.")
    if world.rank() == 0:
        shutil.rmtree(_scratch(report), ignore_errors=True)
        report.parent.mkdir(parents=True, exist_ok=True)
        layout = {"ranks": world.size(), "nodes": world.size() // world.local_size()}
        Findings(layout=layout | taken(config, LAYOUT)).write(report)
    passed = all(_in_a_child(config, report, *start) for start in _starts(config))
    if world.rank() > 0:
        time.sleep(0 if passed else 10)  # torchrun kills every rank when one fails, so let the one that prints end
        return int(not passed)
    findings = Findings.read(report)
    if not passed and not findings.problems:
        findings.problems.append("The job failed, with the cause that is printed above.")
    findings.passed = not findings.problems
    findings.seconds = round(time.monotonic() - started, 1)
    findings.write(report)
    console.say(f"\n{findings.text()}\n")
    for warning in findings.warnings:
        console.warn(warning)
    if findings.passed:
        shutil.rmtree(_scratch(report), ignore_errors=True)
        console.say(f"No problems found, in {findings.seconds:.0f} s. All of this is in {report}.")
    else:
        console.say("\n".join(f"Failed: {problem}" for problem in findings.problems))
        console.say(f"Attach {report} to a bug report. The job's logs are under {_scratch(report)}.")
    return int(not findings.passed)


def _runs_code(task: Config) -> bool:
    return "code" in task.reward or "python" in task.tools or task.sandbox != "auto"


def _scratch(report: Path) -> Path:
    return report.with_suffix("")


def _starts(config: Config) -> list[tuple[str, int, bool]]:
    """Returns each start's dtype, its last step, and whether it is the first.

    Flash attention takes only bfloat16, and only float32 shows a small error, so a GPU gets both, unless it is
    to run FP8, which needs bfloat16 there.
    """
    has_cards = gpu_driver_checks.present() and not gpu_driver_checks.hidden()
    dtype: str = config.dtype if config.dtype != "auto" else "bfloat16" if has_cards else "float32"
    starts = [(dtype, STEPS - 1, True), (dtype, STEPS, False)]
    gets_both = has_cards and config.dtype == "auto" and not config.uses_fp8
    return [*starts, ("float32", STEPS - 1, False)] if gets_both else starts


def _in_a_child(*arguments: Any) -> bool:
    child = multiprocessing.get_context("fork").Process(target=_start, args=arguments)
    child.start()
    try:
        child.join()
    finally:
        child.kill()
    return child.exitcode == 0


def _start(config: Config, report: Path, dtype: str, steps: int, is_first: bool) -> None:
    findings = Findings.read(report) if world.rank() == 0 else Findings()
    try:
        _run_job(config, report, findings, dtype, steps, is_first)
    except UsageError as error:
        findings.problems += error.problems
    except RunError as error:
        findings.problems = findings.problems or [str(error)]
    except Exception:
        findings.problems.append(traceback.format_exc())
        console.complain(findings.problems[-1])
    if int(os.environ.get("RANK", 0)) == 0:
        findings.write(report)
    sys.stdout.flush()
    os._exit(int(bool(findings.problems)))


def _run_job(config: Config, report: Path, findings: Findings, dtype: str, steps: int, is_first: bool) -> None:
    from megarl.commands.doctor import installation, memory_overheads

    scratch = _scratch(report)
    context_bytes = 0
    device.prepare_environment()
    if device.has_gpu() and not gpu_driver_checks.problems(world.local_size()):
        device.select(world.local_rank())
        torch.zeros(1, device=device.current())
        context_bytes = memory_overheads.outside_torch()
    with console.diverted():
        ranks = world.start(10, 10, name=f"doctor/{dtype}/{steps}")
        device.select(world.local_rank())
        if is_first:
            sandboxes = {task.sandbox for task in config.by_task.values() if _runs_code(task)}
            findings.installation, problems = installation.examine(ranks.size, sandboxes)
            ranks.raise_problems(problems)
            findings.warnings += ranks.run_on_first(lambda: write_model_and_data(config, scratch))
        from megarl.commands.doctor.offline_checks import OfflineProbes
        from megarl.commands.doctor.rl_checks import RLProbes
        from megarl.commands.doctor.training_checks import TrainingProbes
        from megarl.rollout.vllm_options import dtype_problems
        from megarl.startup.train_job import launch
        from megarl.weights.model_files import ModelFiles

        arch = ModelFiles.find(str(scratch / "model")).architecture
    takes_float32 = config.is_offline or not dtype_problems("float32", arch, device.capability())
    if config.dtype == "auto" and dtype == "float32" and not takes_float32:
        findings.warnings.append("Only bfloat16 was checked, since vLLM cannot run this model in float32 on this GPU.")
        ranks.barrier()
        return

    probes: list[TrainingProbes] = []

    def make_probes(prepared: Any, generator: Any, trainers: Any) -> TrainingProbes:
        findings.job = _describe(prepared.config, prepared.inputs)
        measured = context_bytes if is_first else None
        shared = (prepared, trainers, scratch, findings, lambda: findings.write(report), measured)
        probes.append(OfflineProbes(*shared) if config.is_offline else RLProbes(generator, *shared))
        return probes[0]

    console.say(f"{'Resuming' if steps == STEPS else 'Training'} a tiny model in {dtype}.")
    out = launch(job_settings(config, scratch, dtype, steps, ranks.size), make_probes)
    if ranks.rank == 0:
        with console.diverted():
            probes[0].check_run_folder(out)


def _describe(config: Config, inputs: Any) -> dict[str, Any]:
    """Returns the family and the features that are being checked."""
    features = {
        f"--method {config.method}": config.is_offline,
        "LoRA": config.lora_rank,
        "critic": config.has_critic,
        "separate reference": config.reference_model,
        "carried work": config.max_staleness,
        "images": inputs.image_processor,
        "trained vision tower": config.train_vision,
        "routing replay": config.routing_replay,
        "FP8 weights": config.rollout_dtype == "fp8",
        "FP8 cache": config.kv_cache_dtype == "fp8",
    }
    return {"family": inputs.models.files[POLICY].config.model_type, "features": [n for n in features if features[n]]}
