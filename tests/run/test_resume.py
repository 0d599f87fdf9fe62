import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.ranks import ROOT
from tests.support.runs import REWARDS, Run, assert_identical, assert_same_change, jobs_in, start, weights

SCHEDULE = {"warmup_steps": 3, "kl_coef": 0.1, "kl_target": 0.01, "kl_horizon": 20}
SAVING = {"pp": 2, "steps": 15, "save_every": 1, "max_new_tokens": 4, **SCHEDULE}


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    """A run with every step's checkpoint. Its rate is constant after the warm-up, so a shorter run is its beginning."""
    return Run(2, jobs_in(tmp_path_factory.mktemp("unbroken"), model())(keep_checkpoints=0, **SAVING))


def assert_same_run(got, wanted, steps):
    assert [row["step"] for row in got.metrics] == list(range(1, steps + 1))
    for step in range(1, steps + 1):
        assert got.rollouts(step) == wanted.rollouts(step)
    assert_identical(got.stored(steps), wanted.stored(steps))
    policy = {k.removeprefix("policy/"): v for k, v in wanted.stored(steps).items() if k.startswith("policy/")}
    assert_identical(weights(got.path / "hf"), weights(wanted.path / "hf") if len(wanted.metrics) == steps else policy)


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_six_steps_are_two_and_two_and_two(job, unbroken, algo):
    """Ten prompts, three a step: the fourth step crosses into a new epoch."""
    settings = SAVING | {"algo": algo, "save_every": 0}
    for steps in (2, 4, 6):
        resumed = Run(2, job(**settings | {"steps": steps}))
    assert_same_run(resumed, unbroken if algo == "grpo" else Run(2, job("whole", **settings | {"steps": 6})), 6)
    assert len({row["kl_coef"] for row in resumed.metrics}) > 2
    assert sorted(path.name for path in (resumed.path / "checkpoints").iterdir()) == ["step_000004", "step_000006"]


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("qwen2", 2, {"tp": 2, "lora_rank": 2, "algo": "ppo", "kl_coef": 0.1}),
        pytest.param("qwen3_moe", 2, {"ep": 2}, marks=pytest.mark.slow),
        ("llama", 2, {"dtype": "bfloat16", "lr_schedule": "cosine", "algo": "ppo"}),
    ],
)
def test_pausing_at_the_deadline_and_resuming_with_offload(job, model, family, size, settings):
    settings = settings | {"model": str(model(family)), "steps": 3}
    unbroken = Run(size, job("unbroken", **settings))
    for offload in ({"optimizer_offload": "on", "weight_offload": "all"}, {}):
        paused = Run(size, job(deadline=time.time(), **settings, **offload))
        assert (paused.path / "status").read_text() == "paused\n" and not (paused.path / "hf").exists()
    assert_same_run(Run(size, job(optimizer_offload="on", **settings)), unbroken, 3)


@pytest.mark.parametrize(
    ("family", "first", "others"),
    [
        ("mixtral", {"ep": 2, "tp": 2, "cp": 2}, [(4, {"ep": 2, "pp": 2})]),
        pytest.param("mixtral", {"ep": 2, "tp": 2, "cp": 2}, [(4, {"ep": 4}), (1, {})], marks=pytest.mark.slow),
        pytest.param("llama", {"tp": 2, "pp": 2}, [(2, {"cp": 2}), (4, {"pp": 4})], marks=pytest.mark.slow),
    ],
)
def test_resuming_under_another_layout(job, model, tmp_path, family, first, others):
    common = {"model": str(model(family)), "save_every": 1}
    source = Run(4, job("source", steps=3, **common, **first))
    for number, (size, layout) in enumerate(others):
        out = shutil.copytree(source.path, tmp_path / f"copy{number}")
        shutil.rmtree(out / "checkpoints" / "step_000003")

        def save_what_was_loaded():
            from megarl.rl.loop import TrainingLoop

            def save_and_run(loop, run=TrainingLoop.run):
                loop.bookkeeper.saver.checkpointer.save(loop.progress, {}, False, loop.generator.ranks)
                run(loop)

            TrainingLoop.run = save_and_run

        resumed = Run(size, job(out.name, steps=3, **common, **layout), save_what_was_loaded)
        assert_identical(resumed.stored(2), source.stored(2))
        assert [s["response_ids"] for s in resumed.rollouts(3)] == [s["response_ids"] for s in source.rollouts(3)]
        oracle.assert_close(*({k: v for k, v in r.stored(3).items() if "exp_avg/" in k} for r in (resumed, source)))
        states = [r.stored(step) for r, step in ((source, 2), (resumed, 3), (source, 3))]
        assert_same_change(*({k: v for k, v in state.items() if k.startswith("policy/")} for state in states), 0.005)


def test_what_changed_is_named(job, model, tmp_path):
    (tmp_path / "system.txt").write_text("one")
    settings = job(steps=1, system_prompt=str(tmp_path / "system.txt"))
    first = Run(1, settings)
    assert "has finished" in Run(1, settings).output

    def refusal(**changes):
        return str(Run(1, settings | {"steps": 2} | changes, refused=True).error)

    assert "--lr (0.001, now 0.5)" in refusal(lr=0.5)
    assert "the weights of --model" in refusal(model=str(model(seed=1)), accept_changes=True)
    assert "inside --out" in refusal(model=str(first.path / "hf"))
    with open(settings["data"], "a") as file:
        file.write('{"question": "new"}\n')
    (tmp_path / "system.txt").write_text("two")
    assert "the content of --data (which is taken from its start), the text of the system prompt" in refusal()
    assert len(first.metrics) == 1
    assert "Resuming with changes" in Run(1, settings | {"steps": 2, "accept_changes": True}).output


def test_a_truncated_file_is_named_and_the_checkpoint_before_offered(finished):
    run = finished
    wanted, newest = weights(run.path / "hf"), run.path / "checkpoints" / "step_000002"
    os.truncate(newest / "__0_0.distcp", 1000)
    message = str(Run(1, run.settings, refused=True).error)
    assert f"{newest}/__0_0.distcp has 1,000 bytes" in message and "carry on from step_000001" in message
    newest.rename(newest.with_name("step_000002.damaged"))
    shutil.rmtree(run.path / "hf")
    assert_identical(weights(Run(1, run.settings).path / "hf"), wanted)


def test_who_may_use_a_folder(job, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.yaml").write_text("precious")
    assert "not a megarl run" in str(Run(1, job("mine"), refused=True).error)
    assert os.listdir(tmp_path / "mine") == ["config.yaml"]

    live = start(1, job(steps=10000))
    try:
        wait_for(lambda: (tmp_path / "run" / "status").exists())
        assert "Another job" in str(Run(1, job(), refused=True).error)
    finally:
        live.kill()
    assert len(Run(1, job()).metrics) >= 2


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_sigkill_at_random_moments(job, unbroken, tmp_path):
    def stall_in_the_second_save():
        from megarl.weights.dist_checkpoint import _StreamingWriter

        write = _StreamingWriter.write_data

        def write_and_stall(self, *arguments):
            result = write(self, *arguments)
            if list(out.glob("checkpoints/step_*")):
                (tmp_path / "stalled").touch()
                time.sleep(600)
            return result

        _StreamingWriter.write_data = write_and_stall

    rng, out = random.Random(3), tmp_path / "run"
    for word, before in (("Output", None), ("Output", stall_in_the_second_save), ("step ", None)):
        ranks, victim = start(2, job(**SAVING), before), rng.randrange(2)
        wait_for(lambda ranks=ranks, word=word: word in ranks.output.partition("Memory")[2])
        if before:
            wait_for((tmp_path / "stalled").exists)
        time.sleep(rng.uniform(0, 0.4))
        os.kill(ranks.processes[victim].pid, signal.SIGKILL)
        assert all(ranks.wait(60)) and f"Rank {victim} " in ranks.output.splitlines()[-1], ranks.output
        assert (out / "status").read_text() == "running\n"
        assert not before or list(out.glob("checkpoints/.*.partial"))
    assert_same_run(Run(2, job(**SAVING)), unbroken, SAVING["steps"])


def test_a_disk_that_fills_during_a_save(job, unbroken, tmp_path):
    """On a small file system of its own where mounting is allowed; otherwise the write itself reports it."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = not subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True
    ).returncode

    def fill_during_the_second_save():
        from megarl.weights.dist_checkpoint import _StreamingWriter

        write = _StreamingWriter.write_data

        def filling(self, *args):
            if "000002" in self.folder.name and os.environ["RANK"] == "1":
                if not mounted:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 200_000))
            return write(self, *args)

        _StreamingWriter.write_data = filling

    try:
        common = SAVING | {"steps": 3}
        ranks = start(2, job("disk/run", **common), fill_during_the_second_save)
        assert all(ranks.wait()) and "No space left" in ranks.output, ranks.output
        assert os.listdir(disk / "run" / "checkpoints") == ["step_000001"]
        if mounted:
            assert "GB free" in str(Run(2, job("disk/run", **common), refused=True).error)
            (disk / "filler").unlink()
        assert_same_run(Run(2, job("disk/run", **common)), unbroken, 3)
    finally:
        if mounted:
            subprocess.run(["umount", "-l", disk], check=True)


def test_format_1_still_resumes(tmp_path):
    """A PPO run saved after step 1, and the result that it then reached at step 2. Never regenerate it."""
    fixture = Path(shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", tmp_path / "fixture"))
    assert json.loads((fixture / "run/checkpoints/step_000001/megarl.json").read_text())["format"] == 1
    shutil.copy(REWARDS, fixture)
    before = weights(fixture / "run" / "hf")
    settings = {"config": "run/config.yaml", "out": str(fixture / "run"), "steps": 2, "pp": 1}
    run = Run(1, settings, lambda: os.chdir(fixture))
    assert [row["step"] for row in run.metrics] == [1, 2]
    assert_same_change(before, weights(run.path / "hf"), weights(fixture / "step_2"))
