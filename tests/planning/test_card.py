"""What a card holds besides tensors: the allocator's segments, NCCL's communicators and vLLM's blocks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.planning.caching_allocator import MIB, CachingAllocator
from megarl.planning.communicators import communicators
from megarl.planning.engine_sizes import cache_block_tokens, sequence_cache_bytes
from megarl.planning.engine_timing import EngineTiming
from megarl.planning.estimate import GIB, Estimate, Traced
from megarl.planning.gpu_specs import from_table
from megarl.planning.workload import Workload
from megarl.weights.model_files import ModelFiles
from tests.planning.test_estimate import estimate
from tests.planning.test_planner import rehearsal
from tests.support.ranks import CONTEXT, ROOT, on_ranks

SHAPES = ROOT / "tests" / "fixtures" / "shapes"
slow = pytest.mark.slow


def test_a_small_tensor_keeps_the_freed_block_that_it_was_cut_from():
    for empties, wanted in ((False, 1000 * MIB), (True, 20 * MIB)):
        allocator = CachingAllocator()
        allocator.free(allocator.allocate(1000 * MIB))
        if empties:
            allocator.empty_cache()
        allocator.allocate(3 * MIB)
        allocator.empty_cache()
        assert allocator.held == wanted


@given(st.lists(st.tuples(st.integers(1, 60 * MIB) | st.integers(1, MIB), st.integers(0, 9)), max_size=60))
def test_blocks_never_overlap_and_all_can_be_given_back(steps):
    allocator, blocks = CachingAllocator(), []
    for size, freed in steps:
        blocks.append(allocator.allocate(size))
        assert blocks[-1].size >= size
        if freed < len(blocks):
            allocator.free(blocks.pop(freed))
        spans = sorted((block.address, block.address + block.size) for block in blocks)
        assert all(first[1] <= second[0] for first, second in zip(spans, spans[1:], strict=False))  # noqa: RUF007
        assert allocator.held == sum(segment.size for segment in {block.segment for block in blocks})
    for block in blocks:
        allocator.free(block)
    assert all(block.size == block.segment.size for pool in allocator.pools.values() for block in pool)


def _trace(config, grid, models):
    from megarl.planning.trace import trace

    return trace(config, grid, models, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"kl_coef": 0.1, "optimizer_offload": "on"},
        pytest.param({"algo": "ppo", "kl_coef": 0.1}, marks=slow),
        pytest.param({"algo": "ppo", "kl_coef": 0.1, "weight_offload": "all"}, marks=slow),
    ],
)
def test_no_lasting_tensor_is_cut_from_the_freed_gradients(tmp_path, settings):
    """Two layers of Qwen2.5-7B, whose gradients take 5.8 GiB."""
    config = ModelFiles.find(str(SHAPES / "Qwen2.5-7B")).config
    config.update({"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2})
    config.save_pretrained(tmp_path)
    with CONTEXT.Pool(1) as pool:
        found = pool.apply(_trace, rehearsal(lambda *_, **__: tmp_path, 1, dtype="bfloat16", **settings))
    assert max(found.held[phase] - found.tensors[phase] for phase in ("sync", "rollout")) < 0.25 * GIB


def test_the_plan_counts_what_is_stuck():
    plain = estimate(optimizer_offload="on", max_new_tokens=30000)
    tensors = dict.fromkeys(plain.stages[0], 1)
    stuck = Traced(tensors, tensors | {"rollout": 1 + 9 * GIB})
    traced = Estimate(plain.config, plain.grid, plain.models, plain.hardware, {0: stuck})
    assert traced.stages[0]["rollout"]["fragmentation"] == 9 * GIB and traced.kv_bytes < plain.kv_bytes - 7 * GIB


def _opened(config, grid, models, stage):
    """As torch keys NCCL's communicators: by group, and for a send that is not batched by the peer too."""
    import torch.distributed as dist
    from torch.utils._pytree import tree_leaves

    from megarl.planning import trace
    from megarl.weights.vllm_bridge import Bridge

    opened, syncing, sync = set(), [], Bridge.sync
    Bridge.sync = lambda *args: (syncing.append(True), sync(*args))

    class Watching(trace.MemoryTracker):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "c10d" and any(getattr(leaf, "is_meta", False) for leaf in tree_leaves(args)):
                at = next(at for at, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
                group = dist.ProcessGroup.unbox(args[at])
                is_pair = op.overloadpacket.__name__ in ("send", "recv_") and not syncing
                if group.size() > 1:
                    opened.add((group.group_desc, group.group_name, args[at + 1] if is_pair else None))
            return super().__torch_dispatch__(op, types, args, kwargs)

    trace.MemoryTracker = Watching
    trace.trace(config, grid, models, stage)
    return opened | {("default_pg", dist.group.WORLD.group_name, None)}  # which world.start opens


@pytest.mark.parametrize(
    ("ranks", "family", "settings"),
    [
        (16, "qwen3_5_moe", {"tp": 2, "pp": 2, "ep": 2, "moe_balance_coef": 0.1, "dtype": "bfloat16"}),
        pytest.param(8, "mixtral", {"tp": 2, "cp": 2, "ep": 2, "moe_balance_coef": 0.1}, marks=slow),
        pytest.param(4, "mixtral", {"ep": 2, "lora_rank": 2}, marks=slow),
        pytest.param(8, "nemotron_h", {"tp": 2, "cp": 2, "pp": 2, "ep": 2, "dtype": "bfloat16"}, marks=slow),
        pytest.param(4, "llama", {"tp": 2, "pp": 2, "algo": "ppo", "kl_coef": 0.1}, marks=slow),
        pytest.param(4, "qwen2", {"pp": 4}, marks=slow),
    ],
)
def test_the_communicators_that_are_planned_are_those_that_a_step_uses(model, ranks, family, settings):
    config, grid, models = rehearsal(model, ranks, family, **settings)
    planned = communicators(grid, models, bool(config.moe_balance_coef))
    planned.pop("engine", None)
    with CONTEXT.Pool(1) as pool:
        opened = pool.apply(_opened, (config, grid, models, min(1, grid.pp - 1)))
    assert len(opened) == sum(planned.values()), (opened, planned)


@pytest.mark.parametrize(
    ("name", "tp", "tokens"),
    [("Qwen2.5-72B", 8, 64), ("DeepSeek-V3", 32, 64), ("Qwen3.5-27B", 4, 832), ("Qwen3.5-35B-A3B", 4, 576)],
)
def test_block_sizes_on_a_gpu(name, tp, tokens):
    assert cache_block_tokens(ModelFiles.find(str(SHAPES / name)).architecture, tp, 2, 64) == tokens


@pytest.mark.parametrize(
    ("family", "base", "fp8"),
    [
        ("qwen3_5", 4, False),
        pytest.param("qwen2", 64, False, marks=slow),
        pytest.param("qwen3_5", 4, True, marks=slow),
        *(pytest.param(family, 4, False, marks=slow) for family in ("mistral", "gemma4", "gemma4_small", "nemotron_h")),
    ],
)
def test_a_sequence_takes_the_blocks_that_vllm_gives_it(job, model, family, base, fp8):
    options = {"block_size": base, "max_num_batched_tokens": 16}  # so that a window's layers keep less than a sequence
    settings = job(model=str(model(family)), kv_cache_gib=0.01, dtype="bfloat16", engine_options=options)
    settings["kv_cache_dtype"] = "fp8" if fp8 else "auto"

    def on_rank():
        from megarl.config.loading import load_config
        from megarl.rollout.engine import Engine

        config, files = load_config(settings)[0], ModelFiles.find(settings["model"])
        engine = Engine(files, config, config, config.engine_limits(1), 1, [])
        cache = engine.llm.engine_core.engine_core.scheduler.kv_cache_config
        blocks = sum(group.max_allocated_blocks_per_request(engine.llm.vllm_config) for group in cache.kv_cache_groups)
        return engine.block_tokens, engine.limits.batched_tokens, blocks / cache.num_blocks * 0.01 * GIB

    ((block, step, size),) = on_ranks(1, on_rank)
    arch = ModelFiles.find(settings["model"]).architecture
    assert cache_block_tokens(arch, 1, 2, base, fp8) == block
    step = 1 if family == "qwen3_5" else step  # only on a GPU does DeltaNet store a state from within a prefill
    planned = sequence_cache_bytes(arch, 1, 2, block, 52, fp8, step)
    assert planned == pytest.approx(size, rel=0.02)  # vLLM rounds to blocks


def test_a_prompt_under_one_block_is_computed_by_every_sample():
    def prefill(block_size):
        plan = estimate(engine_options={"block_size": block_size}, mean_prompt_tokens=500)
        return EngineTiming(plan, from_table("H100"), Workload.expected(plan.config)).prefill()

    assert prefill(512) == pytest.approx(8 * 500 / (500 + 7 * 8.5) * prefill(16), rel=0.1)
    assert estimate().block_tokens == 64


def test_an_engine_opens_one_communicator(job, model):
    settings = job(model=str(model("mixtral")), kv_cache_gib=0.01)

    def on_rank():
        from vllm.distributed import parallel_state

        from megarl.config.loading import load_config
        from megarl.rollout.engine import Engine

        config = load_config(settings)[0]
        Engine(ModelFiles.find(config.model), config, config, config.engine_limits(1), 2, [])
        return [name.partition(":")[0] for name, group in parallel_state._groups.items() if group().device_communicator]

    assert on_ranks(2, on_rank) == [["tp"], ["tp"]]
