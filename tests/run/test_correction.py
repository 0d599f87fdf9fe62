"""The default of --tis-cap."""

import json
from types import SimpleNamespace

import pytest
import yaml

from megarl.algorithms.user_functions import UserFunction
from megarl.checkpoint.manifest import Manifest
from megarl.config.loading import load_config
from megarl.startup.tis_default import with_tis_cap
from tests.support.runs import Run

BF16 = {"dtype": "bfloat16"}


def corrects_itself(logprobs, engine_logprobs, advantages):
    return -(logprobs - engine_logprobs).exp() * advantages


def takes_anything(logprobs, advantages, **_):
    return -logprobs * advantages


def cap(given, stored=None):
    config, problems = load_config({"dtype": "float32"} | given if "config" not in given else given)
    assert not problems
    functions = {"loss": UserFunction("loss", "own", given["loss"])} if "loss" in given else {}
    inputs = SimpleNamespace(functions=functions, has_tis_cap="tis_cap" in config.model_fields_set)
    return with_tis_cap(config, inputs, stored and Manifest(settings=load_config(stored)[0].plain())).tis_cap


@pytest.mark.parametrize(
    ("given", "stored", "wanted"),
    [
        ({}, None, 0),
        (BF16, None, 2),
        ({"max_staleness": 1}, None, 2),
        ({"rollout_dtype": "fp8"}, None, 2),
        ({"kv_cache_dtype": "fp8"}, {"dtype": "float32"}, 2),
        (BF16 | {"tis_cap": 0}, None, 0),
        (BF16 | {"loss": takes_anything}, None, 2),
        (BF16 | {"loss": corrects_itself, "max_staleness": 1}, None, 0),
        (BF16 | {"loss": corrects_itself, "tis_cap": 3}, None, 3),
        (BF16, BF16 | {"tis_cap": 0}, 0),
        (BF16, BF16 | {"tis_cap": 5}, 5),
        (BF16 | {"max_staleness": 1}, BF16 | {"tis_cap": 0}, 2),
    ],
)
def test_the_default(given, stored, wanted):
    assert cap(given, stored) == wanted


def test_it_follows_a_flag_over_a_saved_config(tmp_path):
    (path := tmp_path / "config.yaml").write_text(json.dumps(load_config({"dtype": "float32"})[0].plain()))
    changes = ({}, BF16, {"max_staleness": 2}, {"rollout_dtype": "fp8"})
    assert [cap({"config": path} | flags) for flags in changes] == [0, 2, 2, 2]


@pytest.mark.slow
def test_a_bfloat16_run_is_corrected_and_a_resumed_one_keeps_its_own(job):
    default, off = Run(1, job(steps=1, **BF16)), Run(1, job("off", steps=1, tis_cap=0, **BF16))
    assert default.rollouts(1) == off.rollouts(1) and default.metrics[0]["grad_norm"] != off.metrics[0]["grad_norm"]
    Run(1, job("off", **BF16))
    assert [yaml.safe_load((run.path / "config.yaml").read_text())["tis_cap"] for run in (default, off)] == [2, 0]
