"""FP8 weights and an FP8 cache in the engine, against plain Transformers with the same rounding."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from megarl.checkpoint.manifest import Manifest
from megarl.config.loading import load_config
from megarl.rollout.vllm_options import fp8_problems, option_problems
from megarl.startup.stored_run_migration import migrate_manifest
from megarl.weights import engine_fp8
from megarl.weights.layouts import engine_layout
from megarl.weights.model_files import ModelFiles
from megarl.weights.vllm_bridge import FileWeights
from tests.support import fp8_oracle, oracle, tiny
from tests.support.ranks import GPUS, Ranks
from tests.support.runs import Run, lines

WEIGHTS = {"rollout_dtype": "fp8"}
CACHE = {"kv_cache_dtype": "fp8"}
BOTH = WEIGHTS | CACHE
SEQUENCES = 24
slow = pytest.mark.slow
in_float32 = pytest.mark.skipif(bool(GPUS), reason="on a GPU, FP8 needs bfloat16")


def share_that_agrees(model, samples, **settings):
    """The share of the samples whose every log-prob is within 1e-4 of the model's."""
    gaps = [(fp8_oracle.logprobs(model, one, **settings) - torch.tensor(one["logprobs"])).abs() for one in samples]
    return sum(gap.max().item() < 1e-4 for gap in gaps) / len(samples)


def assert_rounded_alike(folder, samples, settings):
    """Most samples must be exact, and not all can be.

    The two sides add in different orders. Where that moves an activation across the middle between two FP8 values, it
    changes by a sixteenth, and the rest of that sample with it. A wrong weight or scale leaves no sample exact.
    """
    assert share_that_agrees(fp8_oracle.load(folder, **settings), samples, **settings) >= 0.75
    assert share_that_agrees(oracle.load(folder), samples) == 0


@in_float32
@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen2", 2, BOTH | {"tp": 2, "rollout_tp": 1, "lora_rank": 2}),
        ("deepseek_v3", 2, BOTH | {"pp": 2, "rollout_tp": 2}),
        pytest.param("llama", 1, WEIGHTS, marks=slow),
        pytest.param(
            "qwen3_moe", 2, WEIGHTS | {"rollout_tp": 2, "tp": 2, "lora_rank": 2, "weight_offload": "all"}, marks=slow
        ),
        pytest.param("gemma3", 1, CACHE, marks=slow),
        pytest.param("qwen3", 4, BOTH | {"tp": 2, "pp": 2, "rollout_tp": 4}, marks=slow),
        pytest.param("qwen3_5_moe", 2, BOTH | {"tp": 2, "rollout_tp": 2}, marks=slow),
        pytest.param("glm4_moe", 4, BOTH | {"tp": 2, "ep": 2, "rollout_tp": 2, "rollout_dp": 2}, marks=slow),
        *(pytest.param(family, 1, BOTH, marks=slow) for family in tiny.NEWEST if family != "gpt_oss"),
        # Not both at once: a first token's output is then FP8 values times what its sink leaves. Their ratios fall on
        # exact ties when that output is rounded, and the last bit of the sink's share decides those.
        pytest.param("gpt_oss", 4, WEIGHTS | {"tp": 2, "ep": 2, "rollout_tp": 2}, marks=slow),
        pytest.param("gpt_oss", 1, CACHE, marks=slow),
        pytest.param("mixtral", 2, WEIGHTS | {"ep": 2, "rollout_tp": 1}, marks=slow),
    ],
)
def test_the_engine_rounds_as_documented_after_each_of_three_updates(model, tmp_path, family, ranks, settings):
    sizes = {"max_prompt_tokens": 8, "max_new_tokens": 4, "dtype": "float32", "bucket_mib": 0.004}
    job = settings | sizes | {"model": str(model(family))}

    def script():
        import megarl

        draw, rounds = random.Random(0), []
        with megarl.setup(job) as (trainer, generator):
            for updates in range(4):
                prompts = [[draw.randrange(4, 100) for _ in range(1 + n % 5)] for n in range(SEQUENCES)]
                requests = [megarl.RolloutRequest(prompt_ids=ids, seed=n) for n, ids in enumerate(prompts)]
                sequences = [trajectory.sequences[0] for trajectory in generator.generate(requests)]
                rounds.append(
                    [
                        {"prompt_ids": ids, "response_ids": one.ids[len(ids) :], "logprobs": one.logprobs[len(ids) :]}
                        for ids, one in zip(prompts, sequences, strict=True)
                    ]
                )
                trainer.export(tmp_path / str(updates))
                if updates < 3:
                    data = [megarl.Datum(ids=one.ids, loss_mask=one.loss_mask) for one in sequences]
                    trainer.forward_backward(data, lambda logprobs, _: -logprobs)
                    trainer.optim_step(lr=5e-3)
                    generator.update_weights(trainer)
        return rounds

    rounds = Ranks(ranks, script).results()[0]
    for updates, samples in enumerate(rounds):
        assert_rounded_alike(tmp_path / str(updates), samples, settings)
    assert share_that_agrees(fp8_oracle.load(tmp_path / "2", **settings), rounds[3], **settings) == 0


@given(st.integers(0, 10**6), st.integers(-30, 30), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rows_of_any_size_are_rounded_as_the_format_defines(seed, exponent, dtype):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(4, 32, generator=generator) * torch.rand(4, 32, generator=generator) ** 8 * 2.0**exponent
    values[0] = 0
    values = values.to(dtype)
    rounded, scales = torch.empty(4, 32, dtype=engine_fp8.FP8), torch.empty(4, 1)
    engine_fp8.write_rounded(values, engine_fp8.row_scales(values), rounded, scales)
    assert torch.equal(rounded.float() * scales, fp8_oracle.by_row(values.float(), 1e-30))


@pytest.mark.parametrize(("tp", "dp"), [(1, 1), (4, 1), (2, 2)])
def test_files_give_every_layout_the_same_values_and_scales(model, tp, dp):
    files = ModelFiles.find(str(model("qwen3_moe")))
    arch, stored = files.architecture.with_rollout_dtype("fp8"), oracle.tensors(oracle.load(model("qwen3_moe")))
    for rank in range(tp * dp):
        layout = engine_layout(arch, tp, rank, dp)
        specs = engine_fp8.engine_parameters(arch, layout, torch.float32)
        held = {name: torch.empty(spec.shape, dtype=spec.dtype) for name, spec in specs.items()}
        ranks = SimpleNamespace(rank=rank, barrier=lambda: None)
        FileWeights(arch, tp, torch.float32, files.weights(), ranks, dp).write_into(held)
        for (key, row, col, rows, cols), name, at in layout.pieces:
            got, wanted = held[name][at : at + rows].float(), stored[key].view(len(stored[key]), -1)
            if key.split(".")[-2] in fp8_oracle.ROUNDED:
                got, wanted = got * held[name + "_scale"][at : at + rows], fp8_oracle.by_row(wanted, 1e-30)
            assert torch.equal(got, wanted[row : row + rows, col : col + cols]), key


def missing_a_weight():
    """The sync leaves one out, and the memory wakes as zeros, as a GPU's may."""
    from megarl.rollout.engine import Engine
    from megarl.weights import vllm_bridge

    make_plan, parameters = vllm_bridge.make_plan, Engine._parameters
    calls = iter(range(10**6))

    def forgetful(*arguments):
        plan = make_plan(*arguments)
        plan.local[:] = [transfer for transfer in plan.local if "layers.1.self_attn.k_proj" not in transfer.box.key]
        return plan

    def zeros_at_first(engine):
        found = parameters(engine)
        for parameter in found.values() if not next(calls) else ():
            parameter.data.zero_()
        return found

    vllm_bridge.make_plan, Engine._parameters = forgetful, zeros_at_first


def losing_scales_in_the_second_sync():
    from megarl.rollout.engine import Engine

    wake_cache, calls = Engine.wake_cache, iter(range(10**6))

    def wake(engine):
        wake_cache(engine)
        if next(calls):
            engine.model.get_parameter("model.layers.1.self_attn.o_proj.weight_scale").data.zero_()

    Engine.wake_cache = wake


def test_a_missed_weight_stops_the_run_before_it_samples(job):
    run = Run(1, job(dtype="bfloat16", **BOTH), missing_a_weight, refused=True)
    assert "layers.1.self_attn.qkv_proj.weight is partly unwritten" in str(run.error)


def test_the_gap_check_passes_rounding_and_stops_at_a_wrong_weight(job):
    run = Run(1, job(dtype="bfloat16", **BOTH), losing_scales_in_the_second_sync, refused=True)
    (healthy,) = run.metrics
    assert 0.02 < healthy["logprob_gap/mean"] < 0.12 and "above --max-logprob-gap 0.25" in str(run.error)


def with_rare_large_gaps():
    """One token of each response is off by 4, as FP8 leaves a few of a real model's."""
    from megarl.rollout import engine

    read = engine._sampled_logprobs
    engine._sampled_logprobs = lambda flat: [value - 4 * (at == 5) for at, value in enumerate(read(flat))]


def test_a_few_large_gaps_do_not_stop_a_run(job):
    (row,) = Run(1, job(dtype="bfloat16", steps=1, **BOTH), with_rare_large_gaps).metrics
    assert row["logprob_gap/mean"] > 0.3


@slow
@in_float32
def test_a_run_is_corrected_and_eval_rounds_alike(job, tmp_path):
    settings = job(tp=2, steps=3, eval_data=job()["data"], **BOTH)
    run = Run(2, settings)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["tis_cap"] == 2
    plain = oracle.Oracle(oracle.load(settings["model"]), **settings | {"tis_cap": 2})
    for row in (row for row in run.metrics if row["step"]):  # training is as without FP8, but for the weight
        plain.step(run.rollouts(row["step"]))
        assert row["grad_norm"] == pytest.approx(plain.norms["policy"][-1], rel=1e-3)

    def evaluated(*flags):
        out = tmp_path / f"eval{len(flags)}"

        def on_rank():
            from megarl.cli import main

            words = ["--config", run.path / "config.yaml", "--model", run.path / "hf", "--out", out, *flags]
            return main(["eval", *map(str, words)])

        assert Ranks(2, on_rank).results() == [0, 0]
        return [row["response"] for file in (out / "eval").iterdir() for row in lines(file)]

    wanted = [row["response"] for row in lines(max((run.path / "eval").iterdir()))]
    assert evaluated() == wanted != evaluated("--rollout-dtype", "auto")


def test_the_gaps_limit_follows_fp8_unless_it_is_given(tmp_path):
    def limit(**settings):
        return load_config(settings)[0].max_logprob_gap

    (saved := tmp_path / "config.yaml").write_text(json.dumps(load_config({})[0].plain()))
    assert [limit(), limit(**WEIGHTS), limit(**CACHE), limit(config=saved, **CACHE)] == [0.1, 0.25, 0.25, 0.25]
    assert [limit(max_logprob_gap=gap, **BOTH) for gap in (0.1, "off")] == [0.1, 0]


def test_vllms_own_options_become_the_setting_or_are_refused():
    options = {"kv_cache_dtype": "fp8_e4m3", "max_num_seqs": 8}
    config, problems = load_config({"engine_options": options})
    assert (config.kv_cache_dtype, config.engine_options, problems) == ("fp8", {"max_num_seqs": 8}, [])
    stored = migrate_manifest(Manifest(settings={"engine_options": options}), config).settings
    assert (stored["kv_cache_dtype"], stored["engine_options"]) == ("fp8", {"max_num_seqs": 8})
    for settings, advice in (
        ({"engine_options": {"kv_cache_dtype": "fp8_e5m2"}}, "use --kv-cache-dtype"),
        ({"engine_options": {"kv_cache_dtype": "auto"}} | CACHE, "use --kv-cache-dtype"),
        ({"engine_options": {"quantization": "fp8"}}, "use --rollout-dtype fp8"),
        ({"engine_options": {"quantization_config": {"linear": "fp8_per_tensor"}}}, "use --rollout-dtype fp8"),
    ):
        (problem,) = option_problems(load_config(settings)[0])
        assert advice in problem


def test_a_gpu_without_fp8_kernels_is_refused_by_name():
    config = load_config(CACHE)[0]
    assert not fp8_problems(config, "auto", (9, 0)) and not fp8_problems(config, "float32", None)
    assert "--kv-cache-dtype fp8 needs an Ada" in fp8_problems(config, "auto", (8, 0))[0]
    assert "needs --dtype bfloat16" in fp8_problems(config, "float32", (9, 0))[0]
    assert not fp8_problems(load_config({})[0], "float32", (8, 0))
