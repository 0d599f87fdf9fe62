"""What a GPU's engine cannot run is refused before anything loads."""

import pytest

from megarl.config.root_config import Config
from megarl.families.registry import describe, read_config
from megarl.rollout.vllm_options import dtype_problems, expert_kernel_problems
from tests.support.ranks import ROOT
from tests.support.runs import refusal


def published(name):
    return describe(read_config(ROOT / "tests/fixtures/shapes" / name), name)


@pytest.mark.parametrize(
    ("capability", "is_refused"), [(None, False), ((8, 0), False), ((8, 9), True), ((9, 0), False)]
)
def test_wide_heads_in_float32_need_a_card_with_enough_shared_memory(capability, is_refused):
    assert bool(dtype_problems("float32", published("gemma-4-31B-it"), capability)) == is_refused
    assert not dtype_problems("bfloat16", published("gemma-4-31B-it"), capability)
    assert not dtype_problems("float32", published("gpt-oss-20b"), capability)


def test_experts_with_biases_keep_the_kernel_that_adds_them(job, model):
    options = {"moe_backend": "cutlass"}
    assert "biases" in refusal(job(model=str(model("gpt_oss")), engine_options=options))
    assert not expert_kernel_problems(Config(engine_options=options), published("Qwen3-30B-A3B"))
