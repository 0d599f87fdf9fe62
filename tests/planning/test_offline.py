"""The plans of supervised training, DPO and reward models."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.cli import main
from megarl.config.loading import load_config
from megarl.config.methods import methods_taking
from megarl.config.process_grid import ProcessGrid
from megarl.errors import RunError
from megarl.planning.estimate import GIB, Hardware, pass_keys, pass_tokens
from megarl.planning.offline_estimate import OfflineEstimate
from megarl.planning.offline_trace import fullest_micro_batches
from megarl.roles import POLICY
from megarl.runtime.phase_timers import OFFLINE_REMEDIES, Phases
from megarl.startup.model_specs import find_models
from megarl.training.packing import pack
from megarl.training.train_sequence import SequenceSize
from tests.planning.allocations import peak_bytes
from tests.planning.test_estimate import SHAPE, chosen, job, parameters
from tests.planning.test_planner import traced
from tests.support.offline_runs import offline_job
from tests.support.ranks import on_ranks, rank_group
from tests.support.runs import Run

slow = pytest.mark.slow
ONE_NODE = ["--nodes", "1", "--gpus-per-node", "8", "--gpu", "H100", "--host-memory-gib", "1000", "--quick"]


def output_of(capsys, method, *flags):
    main(["plan", "--method", method, "--model", str(SHAPE), *ONE_NODE, *flags])
    return "".join(capsys.readouterr())


def answer_to(capsys, method, *flags):
    return json.loads(output_of(capsys, method, "--json", "--layouts", "0", *flags))


def refused_flags(method, text):
    return [name for name in re.findall(r"--([a-z-]+)", text) if method not in methods_taking(name.replace("-", "_"))]


def test_one_model_is_on_the_card_at_a_time_and_no_engine():
    plan = chosen(8, 80, method="dpo", tp=2, weight_offload="all")
    policy, reference = (plan.stages[0][phase] for phase in ("policy", "reference"))
    assert plan.stages[0].keys() == {"policy", "reference"} and plan.config.weight_offload == "off"
    assert reference.keys() == {"reference weights", "activations", "fragmentation", "CUDA, NCCL"}
    wanted = {"policy weights": 2 / 2, "gradients": 4 / 2, "policy optimizer": 12 / 8}
    assert policy.keys() == wanted.keys() | {"activations", "fragmentation", "CUDA, NCCL"}
    assert {name: policy[name] / parameters() for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert policy["CUDA, NCCL"] == (0.75 + 3 * 0.75) * GIB  # all ranks, tensor and data
    assert plan.host_bytes == 8 * 4 * GIB and plan.kv_bytes == 0
    assert chosen(8, 80, method="dpo", lora_rank=8).stages[0].keys() == {"policy"}


def test_a_reward_model_has_one_row_for_a_head():
    sft, rm = (chosen(8, 80, method=method).stages[0]["policy"]["policy weights"] for method in ("sft", "rm"))
    assert sft - rm == 2 * (152064 - 1) * 3584


def test_the_optimizer_leaves_the_card_only_when_it_must():
    assert chosen(8, 80, method="sft").config.optimizer_offload == "off"
    assert chosen(2, 80, method="sft").config.optimizer_offload == "on"
    assert "the policy phase needs" in chosen(2, 40, method="sft").shortfalls[0]


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"method": "sft", "max_tokens": 512, "batch_size": 1024}, 8192),
        ({"method": "sft", "max_tokens": 512, "batch_size": 16}, 2 * 512),  # two examples a rank
        ({"method": "sft", "max_tokens": 512, "batch_size": 32, "pp": 2}, 2 * 512),  # in each of four micro-batches
        ({"method": "rm", "max_tokens": 8192}, 2 * 8192),
    ],
)
def test_a_micro_batch_suits_the_batch_and_the_longest_example(settings, tokens):
    assert chosen(8, 400, **settings).config.micro_batch_tokens == tokens


@pytest.fixture(scope="module")
def arch():
    return job(method="sft")[1][POLICY]


@given(
    st.sampled_from(["sft", "dpo"]),
    st.integers(1, 60),
    st.lists(st.tuples(*[st.sampled_from([1, 2, 9, 11])] * 3), min_size=1, max_size=12),
)
def test_packing_stays_within_the_planned_pass(arch, method, budget, lengths):
    settings = {"method": method, "max_tokens": 12, "batch_size": len(lengths), "micro_batch_tokens": budget}
    settings |= {"dtype": "float32", "recompute": "off", "optimizer_offload": "off", "weight_offload": "off"}
    config = load_config(settings)[0].resolved()
    sizes = [
        SequenceSize(0, number, b"", prompt, min(length, 12 - prompt))
        for number, (prompt, *sides) in enumerate(lengths)
        for length in sides[: 1 + config.trains_pairs]
    ]
    (batches,) = pack(sizes, budget, ProcessGrid(), arch, config.trains_pairs)
    for batch in batches:
        assert sum(part.tokens for part in batch) <= pass_tokens(config)
        assert sum(part.keys for part in batch) <= pass_keys(config, pass_tokens(config))


@pytest.mark.parametrize("method", ["sft", pytest.param("dpo", marks=slow), pytest.param("rm", marks=slow)])
def test_advice_names_only_flags_that_the_method_takes(capsys, method):
    ranking = output_of(capsys, method)
    refusal = output_of(capsys, method, "--gpu-memory-gib", "30", "--tp", "1", "--layouts", "0")
    fixed = ["--recompute", "on", "--optimizer-offload", "off", "--micro-batch-tokens", "4096", "--layouts", "0"]
    peak = answer_to(capsys, method, *fixed)["peak_gpu_gib"]
    tight = output_of(capsys, method, *fixed, "--gpu-memory-gib", str(1.01 * peak))
    assert "layouts that fit" in ranking and "What would: --tp" in refusal and "What would leave" in tight
    assert not refused_flags(method, ranking + refusal + tight + " ".join(OFFLINE_REMEDIES.values()))
    assert not re.search("KV|rollout|engine|sync|weight-offload|rewards", ranking + refusal + tight)


def test_running_out_of_memory_gives_the_methods_own_advice():
    with (
        pytest.raises(RunError, match="use --optimizer-offload on, or a larger"),
        Phases(OFFLINE_REMEDIES).guard("loading"),
    ):
        raise torch.OutOfMemoryError


def test_time_follows_the_tokens_of_a_pass(capsys):
    flags = ["--recompute", "off", "--tp", "2", "--mean-prompt-tokens", "900", "--mean-new-tokens", "100"]
    sft, dpo = (answer_to(capsys, method, *flags, "--batch-size", "4096") for method in ("sft", "dpo"))
    groups_of_two = ["--prompts-per-step", "4096", "--samples-per-prompt", "2", "--max-new-tokens", str(4096 - 900)]
    rl = answer_to(capsys, "rl", *flags, *groups_of_two)
    assert dpo["phase_seconds"] == {"policy": pytest.approx(rl["phase_seconds"]["policy"])}
    assert dpo["step_seconds"] / sft["step_seconds"] == pytest.approx(1100 / 1000, abs=0.03)  # one prompt for a pair
    assert 0.3 < dpo["reference_seconds"] / dpo["step_seconds"] < 0.4 and "reference_seconds" not in sft
    assert dpo["gpu_hours"] == pytest.approx(100 * 8 * (dpo["step_seconds"] + dpo["reference_seconds"]) / 3600)


def test_more_ranks_than_examples_are_no_faster(capsys):
    one, eight = (answer_to(capsys, "sft", "--batch-size", size)["step_seconds"] for size in "18")
    assert one == pytest.approx(eight)


def test_lengths_are_checked_against_a_short_context(capsys, model):
    flags = ["--model", str(model(max_position_embeddings=128)), "--layouts", "0"]
    assert "means of 32 prompt and 32 response tokens" in output_of(capsys, "rm", *flags)
    too_long = output_of(capsys, "rm", *flags, "--mean-prompt-tokens", "100", "--mean-new-tokens", "29")
    assert "together at most --max-tokens, which is 128" in too_long


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {"method": "sft"}),
        pytest.param(1, {"method": "dpo", "recompute": "on"}, marks=slow),
        pytest.param(2, {"method": "rm", "tp": 2, "micro_batch_tokens": 128}, marks=slow),
        pytest.param(4, {"method": "dpo", "tp": 2, "pp": 2, "lora_rank": 8}, marks=slow),
        pytest.param(4, {"method": "sft", "pp": 2}, marks=slow),
    ],
)
def test_the_trace_and_the_formula_against_real_allocations(model, size, settings):
    """The bounds are those of RL's plans. In float32 a fake device, unlike a real one, keeps attention's scores."""
    base = {
        "model": model("qwen2", hidden_size=256, intermediate_size=1024, vocab_size=4099, max_position_embeddings=512)
    }
    base |= {"dtype": "bfloat16", "max_tokens": 128, "micro_batch_tokens": 512, "recompute": "off"}
    given, problems = load_config(base | {"optimizer_offload": "off", "weight_offload": "off"} | settings)
    assert not problems
    config, grid, models = given.resolved(), ProcessGrid.of(given, size), find_models(given).architectures

    def on_rank():
        from megarl.planning.offline_trace import run_fullest_batches
        from megarl.runtime import cpu, world

        world.split(grid, rank_group().timeout)
        cpu.CHUNK_ENTRIES = 1 << 20  # the whole vocabulary at once, as on the GPU that the trace stands for
        return peak_bytes(lambda: run_fullest_batches(config, grid, models, Phases(), rank_group()))

    measured, peaks = on_ranks(size, on_rank), traced(config, grid, models)
    ratios = [max(peaks[stage].values()) / measured[stage * grid.stage_size] for stage in peaks]
    estimate = OfflineEstimate(config, grid, models, Hardware(1, size, 0, 1e12))
    formula = {phase: estimate.peak(phase) / max(stage[phase] for stage in peaks.values()) for phase in peaks[0]}
    print(f"traced / measured: {ratios}; formula / traced: {formula}")
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios) and all(0.8 <= ratio <= 1.5 for ratio in formula.values())
    assert formula.keys() == estimate.stages[0].keys()


@pytest.mark.parametrize(("method", "budget"), [("sft", 512), ("sft", 100), ("dpo", 512), ("rm", 200), ("rm", 100)])
def test_the_traced_micro_batches_are_the_planned_ones(method, budget):
    settings = {"method": method, "max_tokens": 128, "micro_batch_tokens": budget, "dtype": "float32"}
    config = load_config(settings)[0].resolved(recompute="off", optimizer_offload="off", weight_offload="off")
    count = 1 + config.trains_pairs
    fillings = fullest_micro_batches(config)
    tokens = [examples * (prompt + count * (rest - 1)) for examples, prompt, rest in fillings]
    assert tokens == [pytest.approx(pass_tokens(config), abs=4)] * 2
    keys = tokens[1] + count * fillings[1].examples * fillings[1].prompt_tokens
    assert keys == pytest.approx(pass_keys(config, pass_tokens(config)), rel=0.02)


def test_a_run_logs_its_costs_beside_the_plans(model, tmp_path):
    first, _ = Run(1, offline_job(tmp_path, "dpo", model(), steps=2)).metrics
    assert first["speed/tokens_per_device_second"] == pytest.approx(first["tokens/total"] / first["time/step"])
    assert first["time/policy"] <= first["time/step"]  # the reference's passes are no part of it
    assert first["time/predicted/step"] > 0 and first["memory/predicted/policy_gib"] > 0
    assert not [name for name in first if re.search("rollout|sync", name)]
