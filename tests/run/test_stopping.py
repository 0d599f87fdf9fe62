"""No finished step is lost: signals, errors, saves by time, and writes beside a rollout."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
import yaml

from megarl.checkpoint.run_folder import RunFolder
from megarl.run.async_saver import save_interval
from megarl.runtime import world
from tests.run.test_resume import SCHEDULE, assert_same_run, wait_for
from tests.support import episodes
from tests.support.ranks import ROOT, own_network
from tests.support.runs import Run, assert_identical, lines, start, weights

GAME = """
import os

class Game:
    def reset(self, **row):
        if os.path.exists(__file__ + ".down"):
            raise ConnectionError("the service is down")
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return "again", float(sum(map(ord, reply)) % 5), self.turns == 2
"""


@pytest.fixture
def game(job, tmp_path):
    (tmp_path / "game.py").write_text(GAME)

    def settings(out="run", **changes):
        return job(out, environment=f"{tmp_path}/game.py:Game", reward=None, max_new_tokens=24, **changes)

    return settings


def at(moment, step, action, rank=0):
    """A `before` that calls `action` once on one rank, in that step's rollout, updates or evaluation."""

    def before():
        from megarl.rl.evaluation import Evaluator
        from megarl.rl.loop import TrainingLoop
        from megarl.rollout.generator import Generator
        from megarl.training.trainer import Trainer

        owner, name, wanted = {
            "rollout": (Generator, "collect_metrics", 1),  # the data's position and the carried turns have moved on
            "updates": (Trainer, "begin_optim_step", 2),
            "evaluation": (Evaluator, "evaluate", 1),
        }[moment]
        run, method, calls = TrainingLoop.run, getattr(owner, name), []

        def run_and_watch(loop):
            def watched(*arguments):
                if loop.progress.step == step - (moment != "evaluation") and world.rank() == rank:
                    calls.append(1)
                    if len(calls) == wanted:
                        action()
                return method(*arguments)

            watchers.append(watched)
            run(loop)

        watchers = []
        setattr(owner, name, lambda *arguments: watchers[0](*arguments))
        TrainingLoop.run = run_and_watch

    return before


def send(number, seconds):
    """An action that signals its own rank and then keeps it busy."""
    return lambda: (os.kill(os.getpid(), number), time.sleep(seconds))


def steps_in(output):
    return [int(step) for step in re.findall(r"^step +([1-9]\d*)/", output, re.MULTILINE)]


def test_every_stop_saves_the_last_finished_step(job, tmp_path):
    """With carried groups, a KL controller and two updates a step. Only one rank ever gets the signal or raises."""
    common = {"steps": 4, "pp": 2, "max_staleness": 1, "updates_per_step": 2, "weight_offload": "all", **SCHEDULE}
    common |= {"model": str(episodes.save(tmp_path / "long_tail", [], ends=5)), "max_new_tokens": 40}
    unbroken, folder, trained = Run(2, job("unbroken", **common)), RunFolder(tmp_path / "run"), []
    for before, saved, status, cause in (
        (at("rollout", 2, send(signal.SIGTERM, 3600), rank=1), 1, "paused", "Stopped by SIGTERM"),
        (at("updates", 2, send(signal.SIGINT, 0.5)), 2, "paused", "Stopped by SIGINT"),
        (at("rollout", 4, lambda: {}["a fault"], rank=1), 3, "failed", "KeyError: 'a fault'"),
    ):
        ranks = start(2, job(**common), before)
        assert all(ranks.wait(120)) and f"Saved step {saved}." in ranks.output, ranks.output
        assert cause in ranks.output.splitlines()[-1] and (folder.steps(), folder.status) == ([saved], status)
        assert '"status": "running"' in (folder.checkpoint(saved) / "carried.json").read_text().lower()
        trained += steps_in(ranks.output)
    resumed = Run(2, job(**common))
    assert trained + steps_in(resumed.output) == [1, 2, 3, 4]
    assert_same_run(resumed, unbroken, 4)


def test_one_process_saves_in_an_evaluation_and_at_an_outage(game, tmp_path):
    settings = game(steps=9, eval_every=1, keep_best="eval/reward/mean", max_reward_failures=0.3)
    settings |= {"eval_data": settings["data"]}
    ranks, folder = start(1, settings, at("evaluation", 1, send(signal.SIGTERM, 3600))), RunFolder(tmp_path / "run")
    assert ranks.wait(120) == [1] and "SystemExit: 143" in ranks.output and folder.steps() == [1], ranks.output

    outage = at("evaluation", 2, (tmp_path / "game.py.down").touch)
    run = Run(1, settings, outage, refused=True)
    assert "the service is down" in str(run.error) and folder.steps()[-1] == 2
    assert [(row["step"], "loss" in row, "eval/length/mean" in row) for row in run.metrics] == [
        (0, False, True),
        (1, True, True),
        (2, True, True),
    ]
    assert folder.latest().progress["position"] == 6 and folder.steps()[0] == 1 and 1 not in folder.interim_steps()


def test_a_save_by_time_is_written_during_the_next_rollout(job):
    def write_only_after_the_next_rollout():
        from megarl.rl.buffer import RolloutBuffer
        from megarl.weights.dist_checkpoint import _StreamingWriter

        write, finish, rolled_out = _StreamingWriter.write_data, RolloutBuffer.take, threading.Semaphore(0)

        def late_write(self, *arguments):
            if "000001" in self.folder.name:
                assert rolled_out.acquire(timeout=60) and rolled_out.acquire(timeout=60)
                time.sleep(0.5)  # for an update that does not wait
            return write(self, *arguments)

        _StreamingWriter.write_data = late_write
        RolloutBuffer.take = lambda self: (finish(self), rolled_out.release())[0]

    common = {"dtype": "bfloat16", "optimizer_offload": "on", "weight_offload": "all"}
    run = Run(1, job(save_minutes=1e-9, keep_checkpoints=1, **common), write_only_after_the_next_rollout)
    short = Run(1, job("short", steps=1, **common))
    assert RunFolder(run.path).steps() == [1, 2] and "time/save" in run.metrics[1]
    assert_identical(run.stored(1), short.stored(1))
    saved = {key.removeprefix("policy/"): value for key, value in run.stored(1).items() if key.startswith("policy/")}
    assert_identical(saved, weights(short.path / "hf"))


def test_saves_by_time_take_at_most_a_twentieth():
    assert [save_interval(30, delay) for delay in (0, 90, 900)] == pytest.approx([1800, 1800, 18000])


def test_a_restart_reads_nothing_of_an_earlier_start(monkeypatch):
    """Each thread is a rank. Between the starts, a rank arrives and dies."""
    store, own, prefixes = dist.HashStore(), threading.local(), []
    monkeypatch.setattr(world, "rank", lambda: own.rank)
    monkeypatch.setattr(world, "size", lambda: 3)

    def meet(rank):
        own.rank = rank
        return world._new_prefix(store, timedelta(minutes=1))

    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as threads:
            (prefix,) = set(threads.map(meet, order))
        prefixes.append(prefix)
        store.add("arrivals", 1)
    assert len(set(prefixes)) == 3


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("needs to mount a small file system")
    try:
        yield path
    finally:
        subprocess.run(["umount", "-l", path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(shutil.disk_usage(disk).free or 4096))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.slow
def test_twenty_faults_at_random_moments(game, tmp_path):
    """Default saving. torchrun restarts the job after the first two, and the rest are restarted by hand."""
    rng, steps, log = random.Random(25), 40, tmp_path / "torchrun.log"
    kinds = ["KILL", "TERM", "INT", "disk"]
    faults = rng.sample(kinds, 4) + rng.sample(4 * kinds, 16)
    unbroken = Run(2, game("unbroken", steps=steps))
    with small_disk(tmp_path / "disk") as disk:
        settings = game("disk/run", steps=steps)
        folder = RunFolder(disk / "run")

        def strike(fault, output, ranks_of, launcher=None):
            """Applies the fault to the start that `output` is of, waits for its end and checks what it left."""
            wait_for(lambda: "Output" in output(), 200)
            wanted = rng.choice([0, 1, 1, 2, 3])  # 0 is while the models load, or in the first step
            wait_for(lambda: len(steps_in(output())) >= wanted, 200)
            ranks = ranks_of()
            time.sleep(rng.uniform(0, 0.5))
            if fault == "disk":
                fill(disk)
            elif launcher or (fault != "KILL" and rng.random() < 0.5):  # to every process, as Slurm sends it
                everyone = [*ranks, *(child for rank in ranks for child in rank.children(recursive=True))]
                signal_all([launcher, *everyone] if launcher else everyone, signal.Signals[f"SIG{fault}"])
            else:
                signal_all([rng.choice(ranks)], signal.Signals[f"SIG{fault}"])
            wait_for(lambda: not any(map(is_alive, ranks)))
            (disk / "filler").unlink(missing_ok=True)
            finished = steps_in(output())
            print(fault, "after steps", finished, "left", folder.steps())
            if fault in ("TERM", "INT") and finished:
                logs = [path.read_text()[-6000:] for path in folder.path.glob("logs/*")]
                assert folder.steps()[-1] == finished[-1], "\n".join([output(), *logs])

        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--max-restarts", "2"]
        command += ["--master-port", "29511", "-m", "megarl", "train", "--config", tmp_path / "recipe.yaml"]
        with log.open("w") as file:
            torchrun = psutil.Popen(command, cwd=ROOT, stdout=file, stderr=file, preexec_fn=own_network)
        try:
            for number, fault in enumerate([*faults[:2], "TERM"]):
                seen = len(log.read_text())
                last = torchrun if number == 2 else None
                strike(fault, lambda seen=seen: log.read_text()[seen:], torchrun.children, last)
            torchrun.wait(60)
        finally:
            signal_all([*torchrun.children(), torchrun] if is_alive(torchrun) else [], signal.SIGKILL)
        for fault in faults[3:]:
            ranks = start(2, settings)
            try:
                strike(fault, lambda r=ranks: r.output, lambda r=ranks: [psutil.Process(p.pid) for p in r.processes])
            finally:
                ranks.kill()
        assert folder.status != "finished"
        resumed = Run(2, settings)
        assert_identical(weights(resumed.path / "hf"), weights(unbroken.path / "hf"))
        assert_identical(resumed.stored(steps), unbroken.stored(steps))
        assert [row["step"] for row in resumed.metrics] == list(range(1, steps + 1))
        # The engine's log-probs are left out: their rounding depends on which episodes' turns share a batch.
        assert lines(resumed.path / "samples.jsonl") == lines(unbroken.path / "samples.jsonl")
