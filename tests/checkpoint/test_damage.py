"""What is stored is either read as it was written, or named."""

import io
import os
import pickle
import random
import re
import shutil
from contextlib import redirect_stderr

import pytest
import torch

from tests.support.commands import command
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import Run, assert_identical, weights


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[int(at * len(data))] ^= 0x10
    file.write_bytes(data)


@pytest.mark.slow
def test_one_changed_byte_in_each_file(job, model, tmp_path):
    settings = job(model=str(model(num_hidden_layers=1)), algo="ppo", steps=1)
    source, rng = Run(2, settings), random.Random(0)
    unbroken = Run(1, settings | {"out": str(shutil.copytree(source.path, tmp_path / "unbroken")), "steps": 2})
    checkpoint = source.path / "checkpoints" / "step_000001"
    files = sorted(path.relative_to(source.path) for path in checkpoint.rglob("*") if path.is_file())
    assert len(files) > 12

    def export_each():
        from megarl.cli import main

        for number, file in enumerate(files):
            copy = shutil.copytree(source.path, tmp_path / f"copy{number}")
            flip(copy / file, rng.random())
            with redirect_stderr(io.StringIO()) as said:
                code = main(["export", str(copy), str(copy / "export"), "--verify"])
            if code:
                assert code == 2 and str(copy / file) in said.getvalue() and not (copy / "export").exists()
            else:  # the byte was in the optimizer's state
                assert_identical(weights(copy / "export"), weights(source.path / "hf"))

    Ranks(1, export_each).results()
    for number, file in enumerate(files):
        resumed = Run(1, settings | {"out": str(tmp_path / f"copy{number}"), "steps": 2}, refused=None)
        if resumed.error:
            assert str(resumed.path / file) in str(resumed.error) and "--model" in str(resumed.error)
        else:
            assert_identical(weights(resumed.path / "hf"), weights(unbroken.path / "hf"))


def test_zeroed_bytes_are_found_in_a_checkpoint_without_checksums(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "format_1" / "run", tmp_path / "run")
    assert command("export", run, tmp_path / "good", "--verify")[0] == 0
    for file in run.glob("checkpoints/*/*.distcp"):
        data = bytearray(file.read_bytes())
        for start in range(1000, len(data) - 64, 1500):
            data[start : start + 64] = bytes(64)
        file.write_bytes(data)
    code, output = command("export", run, tmp_path / "bad", "--verify")
    assert code == 2 and ".distcp is damaged" in output and not (tmp_path / "bad").exists()


def test_no_command_runs_code_from_a_checkpoint(job, finished, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoint = finished.path / "checkpoints" / "step_000002"
    index = checkpoint / ".metadata"
    index.write_bytes(pickle.dumps(Trap()).ljust(index.stat().st_size))
    (checkpoint / "checksums").unlink()
    for name in ("import", "export"):
        code, output = command(name, checkpoint, tmp_path / "new")
        assert code == 2 and "No code was run" in output
    for settings in (finished.settings | {"steps": 3}, job("other", model=str(checkpoint))):
        assert "No code was run" in str(Run(1, settings, refused=True).error)
    assert not (tmp_path / "ran").exists()


def test_the_advice_works_when_followed(job, finished):
    run = finished
    wanted, newest = weights(run.path / "hf"), run.path / "checkpoints" / "step_000002"
    for _ in range(2):  # the second time, the first name is taken
        flip(newest / "megarl.json", 0.5)
        old, new = re.search(r"rename (\S+) to (\S+) and", str(Run(1, run.settings, refused=True).error)).groups()
        assert not newest.with_name(new).exists()
        os.rename(old, newest.with_name(new))
        assert_identical(weights(Run(1, run.settings).path / "hf"), wanted)

    shutil.rmtree(run.path / "checkpoints" / "step_000001")
    flip(newest / "megarl.json", 0.5)
    advised = re.search(r"give --model (\S+) and a new --out", str(Run(1, run.settings, refused=True).error))[1]
    assert Run(1, job("new", model=advised, steps=1)).metrics


@pytest.mark.parametrize(("steps", "first_bad", "kept"), [(2, 1, []), (20, 3, [2, 3, 4, 5, 6])])
def test_a_run_of_nan_gradients_stops_and_keeps_its_last_good_checkpoint(job, steps, first_bad, kept):
    def poison():
        from megarl.run.callbacks import Callbacks

        calls = []

        def add_nan(_, trainer):
            calls.append(1)
            if len(calls) >= first_bad:
                trainer.optimizer.shards[0].gradient.fill_(torch.nan)

        Callbacks.before_optim_step = add_nan

    run = Run(1, job(steps=steps, save_every=1 if kept else 0, keep_checkpoints=1), poison, refused=True)
    assert "not finite" in str(run.error) and "learning rate" in str(run.error) and "Finished" not in run.output
    assert sorted(int(path.name[-2:]) for path in run.path.glob("checkpoints/step_*")) == kept
    assert (run.path / "status").read_text() == "failed\n" and not (run.path / "hf").exists()


@pytest.mark.parametrize("file", ["metrics.jsonl", "samples.jsonl", "0.pickle"])
def test_a_write_that_fails_names_its_file(job, file):
    def fill_the_disk():
        from pathlib import Path

        real = Path.open
        Path.open = lambda path, mode="r", *args, **kwargs: real(
            Path("/dev/full") if path.name == file and "run" in path.parts and mode[0] in "aw" else path,
            mode,
            *args,
            **kwargs,
        )

    error = str(Run(1, job(steps=1), fill_the_disk, refused=True).error)
    assert f"/{file}: No space left on device" in error
