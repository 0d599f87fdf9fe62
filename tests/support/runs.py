"""Whole training jobs, with real vLLM, on forked ranks."""

import copy
import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megarl.runtime.ranks import RankGroup
from tests.support import oracle, tiny
from tests.support.ranks import Ranks

REWARDS = Path(__file__).with_name("rewards.py")


def jobs_in(folder, model):
    """Returns job(...), which gives the settings of a small whole run in this folder."""
    rows = [{"question": f"{n} + {n * 7 % 10}?" + "!" * n, "answer": n + n * 7 % 10} for n in range(10)]
    data = tiny.write_rows(folder / "train.jsonl", rows)

    def job(out="run", **changes):
        base = {"model": str(model), "data": str(data), "reward": [f"{REWARDS}:varies"], "out": str(folder / out)}
        base |= {"steps": 2, "prompts_per_step": 3, "samples_per_prompt": 4, "max_prompt_tokens": 40}
        return base | {"dtype": "float32", "max_new_tokens": 12, "lr": 1e-3, "save_rollouts": True} | changes

    return job


class Alone(RankGroup):
    """One rank with no process group."""

    def run_on_first(self, function):
        return function()

    def all_gather(self, value, after_io=True):
        return [value]


def refusal(settings):
    """What the checks that begin a job say against it. They need no ranks."""
    from megarl import UsageError
    from megarl.config.loading import load_config
    from megarl.startup import preflight

    with pytest.raises(UsageError) as caught:
        preflight.check(*load_config(settings), Alone())
    return str(caught.value)


def wait_for_every_episode():
    """Holds each engine step until every tool, environment and agent has answered.

    Otherwise their speed decides which turns an update interrupts, and so what a run that carries them samples.
    """
    from megarl.rollout.driver import EngineDriver

    advance = EngineDriver._advance_episodes

    def advance_all(driver, *_, **__):
        advance(driver, 0)
        while len(driver.ready) + len(driver.in_engine) < len(driver.running):
            time.sleep(0.002)
            advance(driver, 0)
        driver.ready.sort(key=lambda pair: pair[0].number)

    EngineDriver._advance_episodes = advance_all


def start(size, settings, before=None, repeatable=True):
    def on_rank():
        import megarl

        if repeatable and settings.get("max_staleness"):
            wait_for_every_episode()
        if before:
            before()
        try:
            megarl.train(settings)
        except (megarl.UsageError, megarl.RunError) as error:
            return error

    return Ranks(size, on_rank)


class Run:
    def __init__(self, size, settings, before=None, refused=False, repeatable=True):
        ranks = start(size, settings, before, repeatable)
        self.error, self.output, self.path = ranks.results(900)[0], ranks.output, Path(settings["out"])
        if "vLLM has no float32 kernels" in str(self.error):
            pytest.skip(str(self.error))
        assert refused is None or bool(self.error) == refused, self.error or self.output
        self.settings = settings

    def copy(self, path):
        other = copy.copy(self)
        other.path, other.settings = shutil.copytree(self.path, path), self.settings | {"out": str(path)}
        return other

    @property
    def metrics(self):
        return lines(self.path / "metrics.jsonl")

    def rollouts(self, step):
        return lines(self.path / "rollouts" / f"step_{step:06d}.jsonl")

    def stored(self, step):
        """Every tensor of a checkpoint."""
        from megarl.weights.dist_checkpoint import DistCheckpoint
        from megarl.weights.sources import read_whole

        files = DistCheckpoint(self.path / "checkpoints" / f"step_{step:06d}", "")
        return {key: read_whole(files, key) for key in files.tensors}

    def assert_matches_the_oracle(self, **changes):
        """Replays the saved samples through a plain model, and compares each step and the result."""
        critic = oracle.load_critic(self.settings["model"]) if self.settings.get("algo") == "ppo" else None
        others = [self.settings.get(name) for name in ("reference_model", "teacher_model")]
        if self.settings.get("teacher_prompt_column"):
            others[1] = others[1] or self.settings["model"]
        others = [folder and oracle.load(folder) for folder in others]
        plain = oracle.Oracle(oracle.load(self.settings["model"]), critic, *others, **self.settings, **changes)
        before = oracle.tensors(plain.policy)
        for row in (row for row in self.metrics if row["step"]):
            plain.norms["policy"].clear()
            for sample in plain.step(self.rollouts(row["step"])):
                torch.testing.assert_close(oracle.chosen(sample, sample["logprobs"]), sample["old"], atol=1e-3, rtol=0)
                assert_same_advantage(sample, critic)
            norm = sum(plain.norms["policy"]) / len(plain.norms["policy"])
            assert norm > 0 and abs(row["grad_norm"] / norm - 1) < 1e-3
            assert row["logprob_gap/max"] < 1e-3
        assert_same_change(before, oracle.tensors(oracle.load(self.path / "hf")), oracle.tensors(plain.policy))


def assert_same_advantage(sample, critic):
    """The saved one against the oracle's, in a sample that `Oracle.step` returned."""
    if critic and sample["reward"] is not None:
        torch.testing.assert_close(oracle.chosen(sample, sample["advantage"]), sample["A"], atol=1e-3, rtol=0)
    elif not critic:
        assert abs(sample["advantage"] - sample["A"]) < 1e-3


def assert_same_change(before, got, wanted, tolerance=0.02):
    """Over all weights together, since Adam magnifies the rounding of gradients that are nearly zero."""
    assert got.keys() == wanted.keys()
    moved, error = (sum((a[k].view_as(w) - w).square().sum() for k, w in wanted.items()).sqrt() for a in (before, got))
    assert moved > 0 and error < tolerance * moved, (error, moved)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(folder):
    return {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}


def assert_identical(got, wanted):
    assert wanted and got.keys() == wanted.keys()
    assert not [key for key in wanted if got[key].dtype != wanted[key].dtype or not torch.equal(got[key], wanted[key])]
