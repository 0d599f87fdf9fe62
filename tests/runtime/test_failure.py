import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.run.test_resume import wait_for
from tests.support.ranks import ROOT, on_ranks, own_network
from tests.support.runs import Run, start


def test_an_exception_on_one_rank_ends_all_even_busy_ones(job, tmp_path):
    def sabotage():
        from megarl.training.trainer import Trainer

        Trainer.pack = lambda *_, **__: {}["the first cause"] if os.environ["RANK"] == "2" else time.sleep(3600)

    ranks = start(3, job(), sabotage)
    assert all(ranks.wait()) and ranks.output.count("failed") == 1
    assert "Rank 2 failed" in ranks.output and ranks.output.endswith("KeyError: 'the first cause'\n")
    assert (tmp_path / "run" / "status").read_text() == "failed\n"


@pytest.mark.parametrize(
    ("target", "phase", "remedy"),
    [("pipeline", "policy", "--micro-batch-tokens"), ("engine", "rollout", "--kv-cache-gib")],
)
def test_out_of_memory_names_the_phase(job, target, phase, remedy):
    def exhaust():
        from megarl.rollout.engine import Engine
        from megarl.training import pipeline

        owner, name = (pipeline, "run") if target == "pipeline" else (Engine, "step")
        setattr(owner, name, lambda *args, **kwargs: torch.empty(1 << 50))

    message = str(Run(1, job(), exhaust, refused=True).error)
    assert f"Out of memory in the {phase} phase" in message and remedy in message


def test_every_group_has_the_timeout(job, tmp_path):
    def record():
        from megarl.rl.loop import TrainingLoop

        def timeouts(_):
            groups = torch.distributed.distributed_c10d._world.pg_map
            own = [group for group in groups if group is not torch.distributed.group.WORLD]  # the test made that one
            found = [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in own]
            (tmp_path / "timeouts").write_text(" ".join(f"{seconds / 60:g}" for seconds in found))

        TrainingLoop.run = timeouts

    Run(2, job(tp=2, timeout_minutes=7, save_timeout_minutes=99), record)
    found = (tmp_path / "timeouts").read_text().split()
    assert len(found) > 10 and set(found) == {"7", "99"}


def torchrun(size, settings):
    flags = [
        word
        for name, value in settings.items()
        for word in (f"--{name}", *map(str, value if isinstance(value, list) else [value]))
    ]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(size)] if size else []
    command = [sys.executable, *launcher, "tools/train_rl.py", *flags]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, preexec_fn=own_network
    )


@pytest.mark.slow
def test_ctrl_c_under_torchrun_leaves_no_process(job, tmp_path):
    settings = job(pp=2, steps=10000)
    del settings["save_rollouts"]
    launcher = torchrun(2, settings)
    try:
        wait_for(lambda: (tmp_path / "run" / "rollouts").exists() or list(tmp_path.glob("run/samples.jsonl")), 200)
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGINT)
        output = launcher.communicate(timeout=60)[0]
    finally:
        launcher.terminate()
    assert launcher.returncode and output.count("Stopped by SIGINT") == 1 and "KeyboardInterrupt" not in output
    assert len(family) >= 3
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 10)


def test_bad_input_is_one_message_from_one_rank(job, tmp_path):
    settings = job(tp=3, max_new_tokens=500, data="missing.jsonl", reward=["maths"], temprature=1, lr="fast")
    del settings["save_rollouts"]
    output = torchrun(2, settings).communicate(timeout=200)[0]
    expected = ["--nproc-per-node 3 tools/train_rl.py --model", "Sizes that do: 1, 2, 4, 8", "context of 128"]
    expected += [
        "missing.jsonl: no such file",
        "Did you mean math?",
        "Did you mean --temperature?",
        "--lr 'fast'",
        "7 problems",
    ]
    assert [output.count(text) for text in expected] == [1] * len(expected), output
    assert "exitcode  : 2" in output and not (tmp_path / "run").exists()


def test_the_plugin_is_idle_for_other_users_of_vllm():
    script = "from vllm.platforms import current_platform as p; print(type(p).__module__)"
    assert (
        "megarl"
        not in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="about the CPU platform")
def test_sleep_frees_and_waking_poisons(job):
    settings = job()

    def on_rank():
        from megarl.config.loading import load_config
        from megarl.rollout.engine import Engine
        from megarl.rollout.vllm_options import option_problems
        from megarl.weights.model_files import ModelFiles

        config = load_config(settings | {"kv_cache_gib": 0.01})[0]
        engine = Engine(ModelFiles.find(config.model), config, config, config.engine_limits(1), 1, [])
        asleep = sum(parameter.untyped_storage().nbytes() for parameter in engine.model.parameters())
        poisoned = all(parameter.isnan().all() for parameter in engine.wake_weights().values())
        engine.sleep()  # again, with the cache never woken
        engine.llm.wake_up()
        options = {
            "sampling_options": {"min_tokens": 2, "top_pp": 1, "n": 2},
            "engine_options": {"quantization": "fp8"},
        }
        return asleep, poisoned, " ".join(option_problems(config.replace(**options))), os.environ["VLLM_NO_USAGE_STATS"]

    ((asleep, poisoned, problems, no_statistics),) = on_ranks(1, on_rank)
    assert (asleep, poisoned, no_statistics) == (0, True, "1")
    assert all(
        text in problems
        for text in ("min_tokens needs a GPU", "Did you mean top_p", "--samples-per-prompt", "quantization")
    )


CHILD_REWARD = """
import subprocess

child = subprocess.Popen(["sleep", "999"], start_new_session=True)

def spawns(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.mark.parametrize("ending", [pytest.param("torchrun is killed", marks=pytest.mark.slow), "Ctrl-C twice"])
def test_nothing_outlives_the_job(job, tmp_path, ending):
    (tmp_path / "spawns.py").write_text(CHILD_REWARD)
    settings = job(steps=10000, reward=f"{tmp_path}/spawns.py:spawns", reward_timeout=999999)
    del settings["save_rollouts"]
    launcher = torchrun(2 if ending == "torchrun is killed" else 0, settings)
    try:
        wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("run/samples.jsonl")), 200)
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        for number in [signal.SIGKILL] if ending == "torchrun is killed" else [signal.SIGINT] * 2:
            launcher.send_signal(number)
            time.sleep(0.05)
        output = launcher.communicate(timeout=60)[0]
    finally:
        launcher.kill()
    assert launcher.returncode and "Traceback" not in output, output
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 10)
