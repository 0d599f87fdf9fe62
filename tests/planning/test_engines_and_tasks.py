"""What the plan makes of spread experts, FP8 and a mix of tasks."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.cli import main
from megarl.config.loading import load_config
from megarl.families.registry import describe
from megarl.planning.auto_settings import choose
from megarl.planning.engine_sizes import engine_weight_bytes
from megarl.planning.workload import Workload
from megarl.weights.engine_fp8 import engine_bytes
from megarl.weights.layouts import engine_layout
from tests.planning.test_layout_choice import LARGE, SHAPES, answer_to, h100s, shaped
from tests.planning.test_planner import RECIPES, plan, rehearsal, traced
from tests.support import tiny
from tools.make_docs import plan_flags


@given(
    st.sampled_from(["qwen2", "mixtral", "deepseek_v3"]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2]),
    st.sampled_from(["auto", "fp8"]),
)
def test_the_quick_count_of_an_engines_bytes_is_the_bridges(family, tp, dp, rollout_dtype):
    arch = describe(tiny.config(family), "tiny").with_rollout_dtype(rollout_dtype)
    dp = dp if arch.experts else 1
    assert engine_weight_bytes(arch, tp, dp, 2) == engine_bytes(arch, engine_layout(arch, tp, 0, dp), torch.bfloat16)


def test_attention_replicas_hold_four_times_the_deepseek_sequences_on_the_same_cards(capsys):
    """The latent cache is whole on every tensor-parallel rank, so only replicas add to it."""
    one, eight = (
        plan(capsys, RECIPES / "deepseek-v3.yaml", "--quick", "--rollout-tp", str(32 // dp), "--rollout-dp", str(dp))
        for dp in (1, 8)
    )
    a_sequence = 61 * (512 + 64) * 2 * 8192 / 2**30  # layers, the latent and the rotated key, bytes, tokens
    assert eight["kv_sequences"] == 8 * int(eight["kv_cache_gib"] / a_sequence)
    assert one["fits"] and eight["fits"] and eight["kv_sequences"] >= 4 * one["kv_sequences"]
    assert eight["phase_seconds"]["rollout"] < one["phase_seconds"]["rollout"]


@pytest.mark.parametrize("recipe", ["qwen2.5-72b-32k", "qwen3-32b-128k", "deepseek-v3"])
def test_an_fp8_cache_holds_1_9_times_the_sequences(capsys, recipe):
    plain, fp8 = (plan(capsys, RECIPES / f"{recipe}.yaml", "--quick", "--kv-cache-dtype", x) for x in ("auto", "fp8"))
    assert fp8["kv_sequences"] >= 1.9 * plain["kv_sequences"] and fp8["step_seconds"] < plain["step_seconds"]


def test_fp8_weights_take_a_byte_each_but_for_the_vocabulary(capsys):
    plain, fp8 = (plan(capsys, LARGE, "--quick", "--rollout-dtype", name) for name in ("auto", "fp8"))
    vocabulary = 2 * 152064 * 8192
    wanted = (72.7e9 + vocabulary) / 8 / 2**30
    assert fp8["phases"]["sync"]["engine weights"] == pytest.approx(wanted, rel=0.01)
    assert fp8["phase_seconds"]["rollout"] < plain["phase_seconds"]["rollout"]
    assert main(["plan", *plan_flags(LARGE), "--gpu", "A100", "--rollout-dtype", "fp8"]) == 2
    assert "needs an Ada, Hopper or later GPU" in capsys.readouterr().err


@pytest.mark.slow
def test_the_trace_holds_the_engine_that_the_plan_counts(model):
    def engine(**settings):
        job = rehearsal(model, 2, "mixtral", dtype="bfloat16", weight_offload="all", optimizer_offload="on", **settings)
        config, grid, models = job
        planned = engine_weight_bytes(next(iter(models.values())), grid.rollout_tp, grid.rollout_dp, 2)
        return planned, traced(config.replace(bucket_mib=0.01), grid, models)[0]["rollout"]

    plain, spread = engine(), engine(rollout_dp=2, rollout_dtype="fp8")
    assert plain[1] - spread[1] == pytest.approx(plain[0] - spread[0], rel=0.02)


TASKS = [
    {"name": "short", "weight": 3, "max_prompt_tokens": 4000, "max_new_tokens": 200},
    {"name": "long", "max_prompt_tokens": 100, "max_new_tokens": 20000, "mean_new_tokens": 3000},
]
IGNORED = {"max_prompt_tokens": 30000, "max_new_tokens": 30000}  # every task has its own


def test_memory_holds_a_step_that_is_all_of_any_task():
    fixed = {"tp": 2, "recompute": "on", "optimizer_offload": "on", "weight_offload": "off"}
    mix = choose(*shaped("Qwen2.5-7B", tasks=TASKS, **IGNORED, **fixed), h100s(1))
    limits = [{name: task[name] for name in IGNORED} for task in TASKS]
    short, long = (choose(*shaped("Qwen2.5-7B", **own, **fixed), h100s(1)) for own in limits)
    assert mix.sequence_bytes == long.sequence_bytes and mix.config.micro_batch_tokens == 20100
    assert max(short.peak(), long.peak()) <= mix.peak() < 1.1 * long.peak()


def test_the_workload_is_the_weighted_mix():
    config = load_config({"tasks": TASKS} | IGNORED)[0]
    mix, short, long = (Workload.expected(config, only) for only in (None, "short", "long"))
    assert (mix.prompt_tokens, mix.new_tokens) == pytest.approx(
        (0.75 * 2000 + 0.25 * 50, 0.75 * 100 + 0.25 * 3000), 1e-3
    )
    assert mix.pairs(None) == pytest.approx(0.75 * short.pairs(None) + 0.25 * long.pairs(None), rel=0.03)
    assert (np.diff(mix.lengths) > -1e-6).all() and mix.lengths[-1] > 10000


def test_a_plan_shows_each_task_and_a_reward_model_scores_only_its_own(capsys):
    judged = {"reward": f"model:{SHAPES / 'Qwen3-32B-reward'}"}

    def planned(*tasks):
        flags = ["--tp", "4", "--pp", "2", "--layouts", "0", "--tasks", *map(json.dumps, tasks)]
        return answer_to(capsys, "Qwen2.5-7B", 1, *flags)

    both = planned(TASKS[0] | judged, TASKS[1] | judged)
    short, long = both["tasks"]
    assert (short["name"], short["share"], long["mean_new_tokens"]) == ("short", 0.75, pytest.approx(3000, rel=1e-3))
    assert short["step_seconds"] < both["step_seconds"] < long["step_seconds"]
    assert short["kv_sequences"] > 4 * long["kv_sequences"] == 4 * both["kv_sequences"]
    one = planned(TASKS[0] | judged, TASKS[1] | {"reward": "math"})
    assert 0.2 < one["phase_seconds"]["reward"] / both["phase_seconds"]["reward"] < 0.5


@pytest.mark.slow
def test_a_mix_is_traced_at_its_longest_task(model):
    tasks = [{"name": "a", "max_prompt_tokens": 8, "max_new_tokens": 8}, {"name": "b", "max_new_tokens": 400}]
    mix, alone = (
        traced(*rehearsal(model, 1, micro_batch_tokens=64, **settings))[0]["policy"]
        for settings in ({"tasks": tasks}, {"max_new_tokens": 400})
    )
    assert mix == alone
