"""The plan of a job whose teacher has prompts of its own."""

import pytest

from megarl.planning.gpu_specs import from_table
from megarl.planning.timing import Timing
from megarl.planning.workload import Workload
from tests.planning.test_estimate import estimate, job
from tests.planning.test_planner import rehearsal, traced

HINTED = {"teacher_prompt_column": "hint"}


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        ({}, ["policy", "teacher"]),
        ({"kl_coef": 0.1}, ["policy", "reference"]),
        ({"kl_coef": 0.1, "lora_rank": 4}, ["policy"]),
    ],
)
def test_the_starting_model_is_held_once_and_its_longer_pass_is_counted(settings, roles):
    def seconds(plan):
        return Timing(plan, from_table("H100"), Workload.expected(plan.config)).phases()[roles[-1]]

    assert [role.name for role in job(**HINTED, **settings)[1]] == roles
    short, long = (estimate(**HINTED, **settings, max_teacher_prompt_tokens=limit) for limit in (1024, 30_000))
    projections = 30_000 * 2 * 18944 * 2  # tokens, the feed-forward block's gate and up, their width, bytes
    assert long.stages[0][roles[-1]]["activations"] > projections and long.peak(roles[-1]) > short.peak(roles[-1])
    added_flops = 64 * (30_000 - 1024) / 2 * 2 * 6.5e9  # prompts, their added mean length, the layers' parameters
    assert 1 < (seconds(long) - seconds(short)) / (added_flops / from_table("H100").matmul) < 2  # attention adds to it
    assert long.sequence_bytes == short.sequence_bytes


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_trace_runs_the_teachers_longest_prompts(model, lora_rank):
    def peak(limit):
        settings = {"pp": 2, "lora_rank": lora_rank, "recompute": "on", "micro_batch_tokens": 96}
        folder = model("qwen2", hidden_size=256, intermediate_size=1024, max_position_embeddings=2048)
        planned = rehearsal(lambda *_, **__: folder, 4, **HINTED, **settings, max_teacher_prompt_tokens=limit)
        return traced(*planned)[1]["policy" if lora_rank else "teacher"]

    assert peak(1900) - peak(32) > (1900 - 32) * 2 * 1024 * 4  # the feed-forward block's two projections
