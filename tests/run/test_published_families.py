"""The newest families, in the form in which they are published."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.commands.test_convert import round_trip
from tests.support import fp8_oracle, gemma4, oracle, tiny, vision
from tests.support.commands import command
from tests.support.ranks import on_ranks
from tests.support.runs import Run, assert_identical, weights

slow = pytest.mark.slow
EXTRA_HEADS = {"glm4_moe_lite": "model.layers.4.eh_proj.weight", "qwen3_next": "mtp.fc.weight"}
IN_FLOAT32 = ("A_log", "linear_attn.norm.weight", "block_sparse_moe.gate.weight", "correction_bias")


def published(model, folder, family):
    """The tiny model with the config's keys as they were given, which Transformers would respell when it saves."""
    if family == "qwen3_vl_moe":
        return vision.save(folder, family)
    if family in gemma4.VARIANTS:
        return with_towers(folder, family)
    shutil.copytree(model(family), folder)
    config = json.loads((folder / "config.json").read_text())
    if family in tiny.NEWEST:
        for respelled in ("rope_parameters", "mlp_layer_types", "layer_types", "layers_block_type"):
            config.pop(respelled, None)
        (folder / "config.json").write_text(json.dumps(config | tiny.VARIANTS[family][1]))
    if family in EXTRA_HEADS:
        tiny.add_tensors(folder, {EXTRA_HEADS[family]: torch.randn(48, 96)})
    return folder


def with_towers(folder, family):
    """Gemma 4 with towers for images and sound, and with unused weights in the layers that share keys and values."""
    text = tiny.config(family, pad_token_id=0)
    whole = transformers.Gemma4Config(text_config=text, **gemma4.TOWERS)
    torch.manual_seed(0)
    tiny.keep(transformers.Gemma4ForConditionalGeneration(whole), folder)
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= tiny.VARIANTS[family][1]
    (folder / "config.json").write_text(json.dumps(config))
    for layer in range(text.num_hidden_layers - text.num_kv_shared_layers, text.num_hidden_layers):
        size = text.per_layer_config[layer].head_dim
        shapes = {"k_proj": (2 * size, 48), "v_proj": (2 * size, 48), "k_norm": (size,)}
        block = f"model.language_model.layers.{layer}.self_attn"
        tiny.add_tensors(folder, {f"{block}.{name}.weight": torch.randn(shape) for name, shape in shapes.items()})
    return folder


def in_bfloat16(folder, but=IN_FLOAT32):
    stored = {key: value if key.endswith(but) else value.bfloat16() for key, value in weights(folder).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


def logprobs_in_a_fresh_vllm(folder, ids):
    """Of the token after `ids`, with none of megarl's options for the model."""
    from vllm import LLM, SamplingParams

    from megarl.runtime import device

    device.select(0)
    options = {"distributed_executor_backend": "external_launcher", "max_model_len": 128, "skip_mm_profiling": True}
    options |= {"kv_cache_memory_bytes": 1 << 23, "gpu_memory_utilization": 0.05, "generation_config": "vllm"}
    options["language_model_only"] = not (folder / "processor_config.json").exists()
    engine = LLM(str(folder), dtype="float32", **options)
    (result,) = engine.generate({"prompt_token_ids": ids}, SamplingParams(max_tokens=1, logprobs=0, temperature=0))
    return {token: entry.logprob for token, entry in result.outputs[0].logprobs[0].items()}


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    [
        ("minimax_m2", 2, {"tp": 2}),
        pytest.param("minimax_m2", 8, {"ep": 2, "rollout_tp": 4, "routing_replay": True}, marks=slow),
        pytest.param("glm4_moe_lite", 8, {"ep": 2}, marks=slow),
        pytest.param("qwen3_next", 8, {"ep": 2, "rollout_dp": 2}, marks=slow),
        pytest.param("olmo3", 4, {}, marks=slow),
        ("gemma4_small", 2, {"tp": 1, "pp": 2, "rollout_tp": 2, "recompute": "on", "temperature": 0.7}),
        pytest.param("gemma4", 4, {"entropy_coef": 0.1, "temperature": 0.7}, marks=slow),
        pytest.param("gemma4_small", 4, {"rollout_tp": 4}, marks=slow),
        pytest.param("gemma4_moe", 8, {"ep": 2, "rollout_dp": 2, "routing_replay": True}, marks=slow),
    ],
)
def test_a_run_matches_the_oracle(job, model, tmp_path, family, size, layout):
    folder = published(model, tmp_path / "model", family)
    run = Run(size, job(model=str(folder), adam_eps=1e-4, **{"tp": 2, "pp": min(2, size // 2)} | layout))
    run.assert_matches_the_oracle()
    assert weights(run.path / "hf").keys() == weights(folder).keys()


@slow
@pytest.mark.parametrize("family", [*tiny.NEWEST, "qwen3_vl_moe"])
def test_every_name_and_bit_is_kept_and_a_fresh_vllm_loads_the_export(job, model, tmp_path, family):
    untied = (lambda name: model(name, tie_word_embeddings=False)) if family == "minimax_m2" else model
    folder = in_bfloat16(published(untied, tmp_path / "model", family))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"tie_word_embeddings": "lm_head.weight" not in weights(folder)})
    )
    assert_identical(weights(round_trip(folder, tmp_path)[0]), weights(folder))
    run = Run(2, job(model=str(tmp_path / "megatron"), dtype="bfloat16", lr=0, steps=1, tp=2))
    assert command("export", run.path, tmp_path / "again")[0] == 0
    for export in (run.path / "hf", tmp_path / "again"):
        assert_identical(weights(export), weights(folder))
    ids = list(range(4, 30))
    ((token, logprob),) = on_ranks(1, lambda: logprobs_in_a_fresh_vllm(run.path / "hf", ids))[0].items()
    wanted = oracle.load(folder)(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    assert token == wanted.argmax() and logprob == pytest.approx(wanted.max().item(), abs=2e-2)


@slow
@pytest.mark.parametrize("family", tiny.NEWEST)
def test_fp8_rounds_as_documented(job, model, family):
    settings = {"rollout_dtype": "fp8", "rollout_tp": 2}
    run = Run(2, job(model=str(model(family)), steps=1, max_logprob_gap=0, **settings))
    rounded, plain = fp8_oracle.load(model(family), **settings), oracle.load(model(family))
    gaps = [
        torch.cat([fp8_oracle.logprobs(one, s) - torch.tensor(s["logprobs"]) for s in run.rollouts(1)]).abs().median()
        for one in (rounded, plain)
    ]
    assert gaps[0] < gaps[1] / 10  # the median, since a value on a boundary may round either way


def keep_the_engines_weights(folder):
    from megarl.runtime import world
    from megarl.training.trainer import Trainer

    write_into = Trainer.write_into

    def keeping(trainer, parameters):
        write_into(trainer, parameters)
        kept = {name: value.detach().clone() for name, value in parameters.items() if name.endswith(IN_FLOAT32)}
        torch.save(kept, folder / f"engine_{world.rank()}.pt")

    Trainer.write_into = keeping


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"weight_offload": "all", "kl_coef": 0.1}),
        pytest.param("qwen3_5", {"optimizer_offload": "on", "tp": 2, "rollout_tp": 1}, marks=slow),
        pytest.param("minimax_m2", {"pp": 2, "algo": "ppo"}, marks=slow),
    ],
)
def test_float32_tensors_stay_so_in_a_bfloat16_run_that_resumes(job, model, tmp_path, family, changes):
    """The steps are far too small for bfloat16 to show."""
    folder = in_bfloat16(published(model, tmp_path / "model", family))
    settings = job(model=str(folder), dtype="bfloat16", lr=1e-5, save_every=1, **changes)
    run = Run(2, settings, lambda: keep_the_engines_weights(tmp_path))
    before, after = weights(folder), weights(run.path / "hf")
    assert {key: value.dtype for key, value in after.items()} == {key: value.dtype for key, value in before.items()}
    trained = [key for key in before if key.endswith(IN_FLOAT32[:3])]
    assert trained and all(0 < (after[key] - before[key]).abs().max() < 3e-5 for key in trained)
    engine = torch.load(tmp_path / "engine_0.pt")
    synced = [{key: run.stored(step)[f"policy/{key}"] for key in trained} for step in (1, 2)]
    assert any(all(torch.equal(engine[key], stored[key]) for key in trained) for stored in synced)
    assert_identical(synced[1], {key: after[key] for key in trained})
    shutil.rmtree(run.path / "checkpoints" / "step_000002")
    assert_identical(weights(Run(2, settings).path / "hf"), after)


def round_every_weight():
    """As version 0.1.0 did."""
    from megarl.training import trainer_factory

    trainer_factory.float32_keys = lambda *_: ()


@slow
def test_a_run_that_rounded_them_resumes_from_its_masters(job, model, tmp_path):
    folder = in_bfloat16(published(model, tmp_path / "model", "qwen3_5"))
    settings = job(model=str(folder), dtype="bfloat16", lr=1e-5, steps=1)
    key = "model.layers.0.linear_attn.A_log"
    stored = Run(2, settings, round_every_weight).stored(1)
    resumed = weights(Run(2, settings | {"steps": 2}).path / "hf")[key]
    assert (stored[f"policy/{key}"].dtype, resumed.dtype) == (torch.bfloat16, torch.float32)
    assert 0 < (resumed - stored[f"policy.master/{key}"]).abs().max() < 2e-5


@slow
def test_lora_leaves_float32_tensors_as_they_were(job, model, tmp_path):
    folder = in_bfloat16(published(model, tmp_path / "model", "qwen3_5"))
    run = Run(1, job(model=str(folder), dtype="bfloat16", lora_rank=2, steps=1, weight_offload="all"))
    assert command("export", run.path, tmp_path / "again")[0] == 0
    assert_identical(weights(tmp_path / "again"), weights(run.path / "hf"))
    kept = [{k: v for k, v in weights(path).items() if k.endswith(IN_FLOAT32)} for path in (run.path / "hf", folder)]
    assert_identical(*kept)
