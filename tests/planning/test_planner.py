import json
from types import SimpleNamespace

import psutil
import pytest
import torch

from megarl.config.loading import load_config
from megarl.config.process_grid import ProcessGrid
from megarl.planning.auto_settings import host_limit
from megarl.planning.estimate import Estimate, Hardware
from megarl.planning.trace import fullest_steps
from megarl.roles import POLICY
from megarl.startup.model_specs import find_models
from megarl.training.packing import pack
from megarl.training.train_sequence import SequenceSize
from tests.planning.allocations import peak_bytes
from tests.support.ranks import CONTEXT, ROOT, on_ranks, rank_group
from tests.support.runs import Run
from tests.support.samples import scored
from tools.make_docs import gpu_recipes, method_of, plan_flags

RECIPES = ROOT / "examples" / "recipes"


def plan(capsys, recipe, *flags):
    from megarl.cli import main

    code = main(["plan", *plan_flags(recipe), "--json", "--layouts", "0", *flags])
    answer = json.loads(capsys.readouterr().out)
    assert code == (0 if answer["fits"] else 1)
    return answer


@pytest.mark.parametrize("method", ["formula", pytest.param("traced", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", gpu_recipes(), ids=lambda path: path.stem)
def test_every_recipe_fits(capsys, recipe, method):
    answer = plan(capsys, recipe, *["--quick"] * (method == "formula"))
    sequences = 12 if "128k" in recipe.stem else 16  # of 131,072 tokens, its cache holds 15
    assert answer["fits"] and not answer["warning"], answer
    assert method_of(recipe) != "rl" or answer["kv_sequences"] >= sequences, answer
    assert answer["activations"] == method
    if method == "traced":  # training checks by formula, which must not pass a job that the trace would refuse
        assert plan(capsys, recipe, "--quick")["peak_gpu_gib"] > 0.97 * answer["peak_gpu_gib"]
    if limit := {"qwen2.5-72b-grpo": 50, "qwen2.5-72b-ppo": 70}.get(recipe.stem):
        assert len(answer["stage_peaks_gib"]) == 2 and answer["peak_gpu_gib"] < 0.9 * 79.2
        assert answer["kv_sequences"] >= 128 and answer["kv_cache_gib"] >= 40
        assert plan(capsys, recipe, "--quick", "--recompute", "on")["peak_gpu_gib"] < limit


def test_only_as_many_layers_are_recomputed_as_must_be(capsys):
    recipe, flags = RECIPES / "qwen2.5-72b-grpo.yaml", ("--quick", "--micro-batch-tokens", "32768")
    layers = plan(capsys, recipe, *flags)["settings"]["recompute_layers"]
    assert plan(capsys, recipe, *flags, "--recompute-layers", str(layers - 1))["peak_gpu_gib"] > 0.9 * 79.2


def test_training_checks_its_real_host_before_loading(job):
    shapes = ROOT / "tests" / "fixtures" / "shapes" / "Qwen2.5-72B" / "config.json"
    settings = job()

    def pretend_the_model_is_large():
        from megarl.weights.model_files import ModelFiles

        ModelFiles.config = ModelFiles("", shapes.parent).config

    assert "does not fit" in str(Run(1, settings, pretend_the_model_is_large, refused=True).error)


def test_the_host_limit_is_the_tightest_cgroup(tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text("5000\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert host_limit(tmp_path, tmp_path / "membership") == 5000
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory" / "memory.limit_in_bytes").write_text("7000\n")
    (tmp_path / "membership").write_text("4:memory:/job\n1:cpu:/\n")
    assert host_limit(tmp_path, tmp_path / "membership") == 7000


def test_a_measurement_is_exact_whichever_thread_lets_go_of_a_tensor_last():
    def work():
        for size in range(1000, 1300):
            total = torch.ones(size)
            torch.distributed.all_reduce(total)
            assert total[-1].item() == 2
            del total

    assert on_ranks(2, lambda: peak_bytes(work)) == [4 * 1299] * 2


def rehearsal(model, size, family="qwen2", **settings):
    base = {
        "model": model(family, hidden_size=256, intermediate_size=1024, vocab_size=4099, max_position_embeddings=512)
    }
    base |= {
        "dtype": "float32",
        "max_prompt_tokens": 32,
        "max_new_tokens": 64,
        "micro_batch_tokens": 512,
        "bucket_mib": 1,
    }
    config, problems = load_config(
        base | {"recompute": "off", "optimizer_offload": "off", "weight_offload": "off"} | settings
    )
    assert not problems
    return config.resolved(), ProcessGrid.of(config, size), find_models(config).architectures


def traced(config, grid, models):
    from megarl.planning.trace import trace

    with CONTEXT.Pool(1, maxtasksperchild=1) as pool:
        return {stage: pool.apply(trace, (config, grid, models, stage)).tensors for stage in range(grid.pp)}


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {}),
        pytest.param(2, {"pp": 2, "recompute": "on", "kl_coef": 0.1}, marks=pytest.mark.slow),
        pytest.param(2, {"tp": 2, "algo": "ppo"}, marks=pytest.mark.slow),
        pytest.param(4, {"pp": 2, "dtype": "bfloat16", "recompute": "on"}, marks=pytest.mark.slow),
        pytest.param(4, {"tp": 2, "pp": 2, "lora_rank": 8, "rollout_tp": 1}, marks=pytest.mark.slow),
        (2, {"family": "mixtral", "tp": 2, "algo": "gspo"}),
    ],
)
def test_the_trace_is_within_a_tenth_of_real_allocations(model, size, settings):
    config, grid, models = rehearsal(model, size, **settings)

    def on_rank():
        from megarl.planning.trace import run_fullest_steps
        from megarl.runtime import cpu, world
        from megarl.runtime.phase_timers import Phases

        world.split(grid, rank_group().timeout)
        cpu.CHUNK_ENTRIES = 1 << 20  # the whole vocabulary at once, as on the GPU that the trace stands for
        return peak_bytes(lambda: run_fullest_steps(config, grid, models, Phases(), rank_group()))

    measured, peaks = on_ranks(size, on_rank), traced(config, grid, models)
    ratios = [max(peaks[stage].values()) / measured[stage * grid.stage_size] for stage in peaks]
    formula = Estimate(config, grid, models, Hardware(1, size, 0, 1e12)).peak("policy") / max(measured)
    print(f"traced / measured: {ratios}; formula / measured: {formula}")
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios) and 0.8 <= formula <= 1.5


@pytest.mark.slow
def test_the_largest_transfers_give_the_peak_of_a_whole_sync(model):
    job = rehearsal(model, 4, "glm4_moe", tp=2, pp=2, lora_rank=4, rollout_tp=4, weight_offload="all", bucket_mib=0.1)
    with CONTEXT.Pool(1, maxtasksperchild=1) as pool:
        assert pool.apply(traced_with_every_transfer, job) == traced(*job)[0]


def traced_with_every_transfer(*job):
    from megarl.planning import trace

    trace._sync_only_the_largest_transfers = lambda: None
    return trace.trace(*job, 0).tensors


@pytest.mark.parametrize("algo", [pytest.param("grpo", marks=pytest.mark.slow), "ppo"])
def test_a_whole_update_on_a_device_that_is_not_the_host(model, algo):
    """A host tensor that meets a device tensor raises there. It also shows what each offload takes off the device."""
    settings = {"algo": algo, "tp": 2, "pp": 2, "kl_coef": 0.1, "entropy_coef": 0.1, "tis_cap": 2, "dtype": "bfloat16"}
    kept = traced(*rehearsal(model, 8, **settings))[1]
    offloaded = traced(*rehearsal(model, 8, optimizer_offload="on", weight_offload="all", **settings))[1]
    assert kept.keys() == {"reference", "policy", "sync", "rollout"} | ({"critic"} if algo == "ppo" else set())
    assert all(offloaded[phase] < kept[phase] for phase in kept) and offloaded["rollout"] < offloaded["sync"]


@pytest.mark.slow
def test_a_sync_with_lora_leaves_the_policy_on_the_host(model):
    settings = {"family": "mixtral", "lora_rank": 4, "tp": 2, "ep": 2, "weight_offload": "all"}
    config, grid, models = rehearsal(model, 4, **settings)
    peaks, plan = traced(config, grid, models)[0], Estimate(config, grid, models, Hardware(1, 4, 0, 1e12))
    assert peaks["sync"] - peaks["rollout"] < plan.parts("policy", 0)["policy weights"] / 2
    assert "policy weights" not in plan.parts("sync", 0) and 0.8 < plan.peak("sync") / peaks["sync"] < 1.2


@pytest.mark.slow
def test_the_formula_counts_the_adapters_gradients_that_are_summed_over_tp(model):
    settings = {"family": "qwen3_moe", "lora_rank": 2048, "tp": 2, "recompute": "on", "optimizer_offload": "on"}
    config, grid, models = rehearsal(model, 2, **settings)
    plan = Estimate(config, grid, models, Hardware(1, 2, 0, 1e12))
    assert plan.peak("policy") > 0.97 * traced(config, grid, models)[0]["policy"]


@pytest.mark.slow
def test_experts_are_traced_with_the_stated_imbalance(model):
    """Two ranks have the same tokens each, so with EP2 the busier one's experts keep half as much again."""

    def activations(**settings):
        peaks = traced(*rehearsal(model, 2, "mixtral", weight_offload="all", optimizer_offload="on", **settings))
        return peaks[0]["policy"]

    even, uneven = (activations(ep=ep, micro_batch_tokens=2048) - activations(ep=ep) for ep in (1, 2))
    assert 1.2 < uneven / even < 1.5


def test_the_traced_steps_reach_the_most_keys_that_packing_allows(model):
    """Many short answers behind one long prompt, against the batches of a real step of that kind."""
    settings = {"max_prompt_tokens": 200, "max_new_tokens": 300, "samples_per_prompt": 16, "dtype": "bfloat16"}
    keys_dominate = model("qwen2", num_key_value_heads=8, head_dim=32, max_position_embeddings=512)
    config, grid, models = rehearsal(lambda *_, **__: keys_dominate, 1, **settings)

    def most(samples):
        sizes = [SequenceSize(n, s.key.group, b"", 200, s.sequences[0].length) for n, s in enumerate(samples)]
        (batches,) = pack(sizes, 512, grid, models[POLICY])
        return [max(sum(getattr(part, size) for part in batch) for batch in batches) for size in ("tokens", "keys")]

    long, short = map(most, fullest_steps(config, grid))
    real = most([scored(n // 16, ids=[0, 0], logprobs=[0, 0]) for n in range(64)])
    assert long[0] == short[0] == 512 and long[1] < real[1] / 3 and real[1] <= short[1] <= 8 * 512
    alone = config.replace(samples_per_prompt=1)
    assert traced(config, grid, models)[0]["policy"] > 1.05 * traced(alone, grid, models)[0]["policy"]


def _steps_left_running(config, grid, models):
    from megarl.planning import trace

    running, join = [], trace.join_as_stage

    def joined(*args):
        ranks = join(*args)
        from megarl.training.host_step import HostStep

        step = HostStep.step
        HostStep.step = lambda *call: (step(*call), running.append(not all(f.done() for f in call[0]._stepping)))
        return ranks

    trace.join_as_stage = joined
    trace.trace(config, grid, models, 0)
    return running


@pytest.mark.slow
def test_the_host_optimizer_never_runs_beside_a_trace(model):
    """Fake tensors of one mode fail now and then if two threads use them at once."""
    with CONTEXT.Pool(1) as pool:
        assert set(pool.apply(_steps_left_running, rehearsal(model, 1, optimizer_offload="on"))) == {False}


def test_a_tensor_on_the_wrong_side_is_caught(model):
    config, grid, models = rehearsal(model, 1)
    with CONTEXT.Pool(1) as pool, pytest.raises(RuntimeError, match="(?s)cpu.*meta|meta.*cpu"):
        pool.apply(_trace_without_uploading_columns, (config, grid, models))


def _trace_without_uploading_columns(config, grid, models):
    from megarl.planning.trace import trace
    from megarl.rl import loss_inputs

    loss_inputs.device = SimpleNamespace(upload=lambda tensor: tensor)
    try:
        trace(config, grid, models, 0)
    except Exception as error:
        raise RuntimeError(str(error)) from None


def test_ten_times_the_samples_take_no_more_memory(model):
    config, grid, models = rehearsal(model, 1, micro_batch_tokens=288)

    def on_rank():
        from megarl.planning import trace
        from megarl.runtime import world
        from megarl.runtime.phase_timers import Phases

        world.split(grid, rank_group().timeout)
        group, peaks = trace.fullest_steps, []
        for times in (2, 20):
            trace.fullest_steps = lambda *args, times=times: [[s for _ in range(times) for s in group(*args)[0]]]
            peaks.append(peak_bytes(lambda: trace.run_fullest_steps(config, grid, models, Phases(), rank_group())))
        return peaks

    ((few, many),) = on_ranks(1, on_rank)
    assert many < 1.02 * few


@pytest.mark.slow
def test_memory_is_flat_over_fifty_steps(job, tmp_path):
    def count_live_tensors_after_each_step():
        import gc

        from megarl.reporting.reporter import Reporter

        def count(*_):
            gc.collect()
            storages = {
                t.untyped_storage()._cdata: t.untyped_storage().nbytes()
                for t in gc.get_objects()
                if type(t) is torch.Tensor
            }
            with (tmp_path / "live").open("a") as file:
                print(sum(storages.values()), psutil.Process().memory_info().rss, file=file)

        Reporter.log_samples = count

    settings = {"algo": "ppo", "kl_coef": 0.1, "optimizer_offload": "on", "weight_offload": "all", "max_new_tokens": 4}
    Run(1, job(steps=50, save_every=5, **settings), count_live_tensors_after_each_step)
    tensors, resident = zip(
        *(map(int, line.split()) for line in (tmp_path / "live").read_text().splitlines()), strict=True
    )
    print(f"steps 10 and 50: tensors {tensors[9]} and {tensors[-1]} bytes, resident {resident[9]} and {resident[-1]}")
    assert tensors[-1] < 1.01 * tensors[9] and resident[-1] < resident[9] + 20e6
