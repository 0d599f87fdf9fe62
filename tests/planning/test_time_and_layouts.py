import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.cli import main
from megarl.config.process_grid import ProcessGrid
from megarl.families.registry import describe
from megarl.planning.shard_sizes import elements
from megarl.planning.workload import Workload
from megarl.weights.layouts import trainer_layout
from tests.planning.test_planner import RECIPES, plan, rehearsal, traced
from tests.support import tiny
from tools.make_docs import plan_flags

LARGE, SMALL = RECIPES / "qwen2.5-72b-grpo.yaml", RECIPES / "qwen2.5-3b-one-gpu.yaml"


@given(st.sampled_from(["qwen2", "granite", "mixtral"]), st.sampled_from([1, 2, 4]), st.integers(1, 3), st.booleans())
def test_the_quick_count_of_elements_is_the_layouts(family, tp, pp, tied):
    arch = describe(tiny.config(family, tie_word_embeddings=tied), "tiny")
    grid = ProcessGrid(tp, pp, 2, 2 if arch.experts else 1)
    for stage in range(pp):
        assert elements(arch, grid, stage)[0] == trainer_layout(arch, grid, stage * grid.stage_size).elements


@given(st.integers(1, 9), st.integers(1, 9), st.none() | st.integers(1, 20))
def test_pairs_of_queries_and_keys_against_a_count(prompt, length, window):
    def counted(places):  # a token's pair with itself is a half, in the planner's continuous form
        return sum(min(place + 0.5, window or 99) for place in places)

    work = Workload(2, prompt, np.array([float(length)]), 6)
    assert work.pairs(window) == pytest.approx(2 * counted(range(prompt)) + 6 * counted(range(prompt, prompt + length)))


@pytest.mark.slow
def test_four_context_ranks_keep_under_three_tenths_of_the_activations(model):
    folder = model(
        "qwen2", num_key_value_heads=4, hidden_size=256, intermediate_size=1024, max_position_embeddings=2**14
    )
    settings = {"max_new_tokens": 2**14 - 32, "micro_batch_tokens": 2**14, "dtype": "bfloat16"}
    one, four = (traced(*rehearsal(lambda *_, **__: folder, 4, cp=cp, **settings))[0] for cp in (1, 4))
    share = (four["policy"] - four["sync"]) / (one["policy"] - one["sync"])
    print(f"CP4 / CP1: {share:.3f}")
    assert 0.24 < share < 0.3


def test_a_step_takes_no_less_than_its_arithmetic_and_follows_the_card(capsys):
    means = ["--quick", "--mean-prompt-tokens", "100", "--mean-new-tokens", "2000", "--prompts-per-step", "64"]
    h100, a100 = (plan(capsys, LARGE, *means, "--samples-per-prompt", "8", "--gpu", gpu) for gpu in ("h100", "A100"))
    floor = 6 * 71.4e9 * 64 * 8 * 2000 / 16 / 989e12
    assert floor < h100["phase_seconds"]["policy"] < 4 * floor
    assert 1.5 < a100["step_seconds"] / h100["step_seconds"] < 989 / 312
    assert h100["step_seconds"] == pytest.approx(sum(h100["phase_seconds"].values()))
    assert h100["gpu_hours"] == pytest.approx(h100["steps"] * h100["step_seconds"] * 16 / 3600)


def test_rates_come_from_the_doctors_file(capsys, tmp_path):
    def seconds(speed):
        names = ["matmul", "memory", "weights, in decoding", "copy to the host", "host optimizer"]
        (tmp_path / "doctor.json").write_text(json.dumps({"rates": dict.fromkeys(names, speed) | {"operation": 1e-9}}))
        return plan(capsys, SMALL, "--quick", "--rates", str(tmp_path / "doctor.json"))["step_seconds"]

    assert seconds(1) == pytest.approx(2 * seconds(2), rel=0.01)


def test_the_ranking_is_fastest_first_and_its_flags_give_its_figures(capsys):
    layouts = plan(capsys, LARGE, "--quick", "--layouts", "5")["layouts"]
    assert len(layouts) > 5 and [each["step_seconds"] for each in layouts] == sorted(e["step_seconds"] for e in layouts)
    for layout in (layouts[0], layouts[-1]):
        again = plan(capsys, LARGE, "--quick", *layout["flags"].split())
        assert again["fits"] and all(again[key] == layout[key] for key in ("step_seconds", "peak_gpu_gib"))


def test_a_tight_fit_gets_a_warning(capsys):
    fixed = ["--quick", "--optimizer-offload", "on", "--recompute", "on", "--micro-batch-tokens", "8192"]
    fixed += ["--weight-offload", "all"]
    roomy = plan(capsys, LARGE, *fixed, "--micro-batch-tokens", "32768")
    card = str(roomy["peak_gpu_gib"] / 0.97)
    tight = plan(capsys, LARGE, *fixed, "--micro-batch-tokens", "32768", "--gpu-memory-gib", card)
    assert roomy["warning"] is None and tight["fits"] and "leaves only" in tight["warning"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "V100"], "Choose from H100"),
        (["--rates", "README.md"], "has no usable rates"),
        (["--mean-new-tokens", "1e9"], "must be from 1 to --max-new-tokens"),
        (["--nodes", "3", "--pp", "1", "--cp", "3"], "Sizes that do: 1, 2, 4, 8."),
    ],
)
def test_what_a_plan_refuses(capsys, flags, message):
    assert main(["plan", *plan_flags(LARGE), *flags]) == 2 and message in capsys.readouterr().err
