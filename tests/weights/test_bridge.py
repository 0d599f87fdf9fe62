from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.process_grid import ProcessGrid
from megarl.families.model_weights import model_weights, shapes
from megarl.families.parallelism_checks import rollout_dp_sizes, tp_sizes
from megarl.families.registry import describe
from megarl.weights.layouts import engine_layout, trainer_layout
from megarl.weights.sync_plan import make_plan
from tests.support import tiny
from tests.support.ranks import ROOT
from tests.support.runs import Run, assert_identical


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("llama", {"tp": 2, "pp": 2}, marks=pytest.mark.slow),
        pytest.param("qwen2", {"tp": 4, "rollout_tp": 1}, marks=pytest.mark.slow),
        ("qwen2", {"tp": 1, "pp": 2, "rollout_tp": 4}),
        ("qwen3", {"tp": 4, "rollout_tp": 4, "dtype": "bfloat16"}),
        ("mistral", {"tp": 4, "rollout_tp": 2, "lora_rank": 2}),
        pytest.param("mixtral", {"pp": 2, "ep": 2, "rollout_tp": 2}, marks=pytest.mark.slow),
        ("gemma3", {"tp": 4, "rollout_tp": 2}),
        ("glm4_moe", {"pp": 2, "ep": 2, "rollout_tp": 2}),
        ("deepseek_v3", {"tp": 2, "ep": 2, "rollout_tp": 4}),
        pytest.param("qwen3_5", {"tp": 4, "rollout_tp": 2}, marks=pytest.mark.slow),
        ("qwen3_5_moe", {"tp": 2, "pp": 2, "rollout_tp": 4}),
        pytest.param("glm4_moe", {"tp": 2, "ep": 2, "rollout_dp": 2, "dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_the_engine_holds_what_its_own_loader_would(job, model, tmp_path, family, layout):
    settings = job(model=str(model(family)), steps=1, bucket_mib=0.01, **layout)

    def compare_before_closing():
        from vllm import LLM

        from megarl.rollout.engine import Engine
        from megarl.runtime import world

        close = Engine.close

        def compare(engine):
            options = {"distributed_executor_backend": "external_launcher", "enforce_eager": True, "max_model_len": 64}
            options |= {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 22, "gpu_memory_utilization": 0.05}
            options |= {"data_parallel_size": layout.get("rollout_dp", 1)}
            options |= {"enable_expert_parallel": "rollout_dp" in layout}
            tp = layout.get("rollout_tp", layout.get("tp"))
            loaded = LLM(f"{settings['out']}/hf", tensor_parallel_size=tp, dtype=settings["dtype"], **options)
            pair = [dict(m.named_parameters()) for m in (engine.model, loaded.apply_model(lambda m: m)[0])]
            torch.save([{k: v.data.cpu() for k, v in each.items()} for each in pair], tmp_path / f"{world.rank()}.pt")
            torch.distributed.barrier()
            close(engine)

        Engine.close = compare

    assert Run(4, settings, compare_before_closing).metrics[0]["grad_norm"] > 0
    for rank in range(4):
        assert_identical(*torch.load(tmp_path / f"{rank}.pt"))


def architecture(name):
    return describe(transformers.AutoConfig.from_pretrained(ROOT / "tests" / "fixtures" / "shapes" / name), name)


def test_the_72b_plan_without_weights():
    arch, grid, bucket = architecture("Qwen2.5-72B"), ProcessGrid(tp=8, pp=2, rollout_tp=8), 32 << 20
    total = sum(torch.Size(shape).numel() for shape in shapes(model_weights(arch)).values())
    assert round(total / 1e9, 1) == 72.7
    for rank in (0, 5, 15):
        plan = make_plan(arch, grid, rank, bucket)
        assert round(2 * plan.elements_received / 1e9, 1) == 9.1
        assert list(plan.receives) == list(plan.sends) == [(rank + 8) % 16]
        (buckets,) = plan.receives.values()
        assert max(sum(transfer.box.size for transfer in one) for one in buckets) <= bucket
        covered = Counter()
        for transfer in plan.local + [transfer for one in buckets for transfer in one]:
            covered[transfer.target.parameter] += transfer.box.size
        assert covered == {name: rows * cols for name, (rows, cols) in plan.target.shapes.items()}


@given(st.data())
def test_any_plan_moves_each_missing_element_once_and_no_other(data):
    """Every element is numbered, and the plan is carried out on those numbers."""
    kv_heads, family = data.draw(st.sampled_from([1, 2, 4])), data.draw(st.sampled_from(["llama", "qwen2", "mixtral"]))
    config = tiny.config(
        family, num_key_value_heads=kv_heads, num_hidden_layers=3, hidden_size=8, head_dim=4, intermediate_size=8
    )
    arch, sizes = describe(config, "tiny"), st.sampled_from([1, 2, 4])
    ep, tp = data.draw(st.sampled_from([1, 2])) if arch.experts else 1, data.draw(sizes)
    cp = data.draw(st.sampled_from([1, 2]))
    rollout_tp = data.draw(sizes)
    rollout_dp = data.draw(st.sampled_from(rollout_dp_sizes(arch, rollout_tp)))
    grid = ProcessGrid(tp, data.draw(st.integers(1, 3)), 4 // tp * ep, ep, rollout_tp, cp=cp, rollout_dp=rollout_dp)
    assert grid.tp in tp_sizes(arch)
    rank, limit, full, start = data.draw(st.integers(0, grid.size - 1)), data.draw(st.integers(1, 500)), {}, 1
    for key, shape in shapes(model_weights(arch)).items():
        full[key] = torch.arange(start, start := start + torch.Size(shape).numel()).view(shape[0], -1)

    def held(layout):
        local = {name: torch.zeros(shape, dtype=torch.long) for name, shape in layout.shapes.items()}
        for (key, row, col, rows, cols), name, at in layout.pieces:
            local[name][at : at + rows] = full[key][row : row + rows, col : col + cols]
        return local

    plan, wanted = (
        make_plan(arch, grid, rank, limit),
        held(engine_layout(arch, rollout_tp, rank, rollout_dp)),
    )
    got = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    for sender, buckets in {rank: [plan.local], **plan.receives}.items():
        assert sender == rank or make_plan(arch, grid, sender, limit).sends[rank] == buckets
        theirs = held(trainer_layout(arch, grid, sender))
        for box, source, target in (transfer for bucket in buckets for transfer in bucket):
            got[target.parameter][target.slices(box)] += theirs[source.parameter][source.slices(box)]
    assert_identical(got, wanted)
    needed, own = (
        set(torch.cat([t.flatten() for t in side.values()]).tolist())
        for side in (wanted, held(trainer_layout(arch, grid, rank)))
    )
    assert plan.elements_received == len(needed - own - {0})
    for peers in (plan.sends, plan.receives):  # a bucket may be one row above its share
        assert sum(max(sum(t.box.size for t in one) for one in each) for each in peers.values()) <= limit + 32 * len(
            peers
        )
