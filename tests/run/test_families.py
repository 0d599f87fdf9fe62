"""Whole runs of the families that bring their own blocks, and of routing replay."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from tests.commands.test_convert import round_trip
from tests.support import tiny
from tests.support.commands import command
from tests.support.runs import Run, assert_identical, weights

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("gemma3", {"tp": 2, "rollout_tp": 1}, marks=slow),
        pytest.param("glm4_moe", {"ep": 2, "rollout_tp": 2}, marks=slow),
        ("deepseek_v3", {"pp": 2, "rollout_tp": 2, "routing_replay": True, "recompute": "on"}),
        pytest.param("qwen3_5", {"tp": 2, "rollout_tp": 1, "max_new_tokens": 80}, marks=slow),
        ("qwen3_5_moe", {"tp": 2, "rollout_tp": 1}),
    ],
)
def test_a_run_matches_the_oracle(job, model, family, layout):
    # At Adam's usual epsilon, rounding decides the whole step of a weight whose gradient is nearly zero. In the tiny
    # Qwen3.5 one such weight can move a log-prob by twenty times the learning rate, and the oracle then drifts away.
    epsilon = 1e-4 if family.startswith("qwen3_5") else 1e-8
    run = Run(2, job(model=str(model(family)), adam_eps=epsilon, **layout))
    run.assert_matches_the_oracle()
    if "moe/max_load" in run.metrics[0]:
        assert max(row["moe/routing_mismatch"] for row in run.metrics) < 0.01
    before, after = weights(model(family)), weights(run.path / "hf")
    for key in (key for key in before if "correction_bias" in key):
        assert torch.equal(before[key], after[key])


def released(model, tmp_path, family):
    if family in ("glm4_moe", "deepseek_v3"):
        folder = shutil.copytree(model(family), tmp_path / "model")
        tiny.add_tensors(folder, {"model.layers.4.eh_proj.weight": torch.randn(48, 96)})
        return folder
    return tiny.with_tower(tmp_path / "model", family)


def untrained(tensors):
    parts = ("mtp.", "vis", "multi_modal", "layers.4.", "correction_bias")
    return {key: tensor for key, tensor in tensors.items() if any(part in key for part in parts)}


@pytest.mark.parametrize("family", tiny.NEWER)
def test_a_round_trip_is_exact(model, tmp_path, family):
    folder = released(model, tmp_path, family)
    round_trip(folder, tmp_path)
    assert untrained(weights(folder))
    assert_identical(weights(tmp_path / "back"), weights(folder))


@slow
@pytest.mark.parametrize("family", tiny.NEWER)
def test_ppo_resumes_under_another_layout_and_hands_on_what_it_does_not_train(job, model, tmp_path, family):
    folder = released(model, tmp_path, family)
    settings = job(model=str(folder), algo="ppo", dtype="bfloat16", steps=1, weight_offload="all")
    first = Run(2, settings | {"tp": 2})
    run = Run(2, settings | {"pp": 2, "rollout_tp": 2, "steps": 2})
    assert [row["logprob_gap/mean"] < 0.05 for row in run.metrics] == [True, True]
    exported = weights(run.path / "hf")
    assert exported.keys() == weights(folder).keys()
    assert_identical(untrained(exported), untrained(weights(folder)))
    stored = {k.removeprefix("policy/"): v for k, v in first.stored(2).items() if k.startswith("policy/")}
    assert_identical(stored, {k: v.flatten(1) if "conv1d" in k else v for k, v in exported.items()})
    assert command("export", run.path, tmp_path / "again")[0] == 0
    assert_identical(weights(tmp_path / "again"), exported)


@slow
@pytest.mark.parametrize("family", tiny.NEWER)
def test_an_adapter_loads_in_peft_and_equals_the_merged_export(job, model, tmp_path, family):
    folder = released(model, tmp_path, family)
    run = Run(2, job(model=str(folder), lora_rank=2, tp=2, lr=0.02))
    assert max(row["logprob_gap/max"] for row in run.metrics) < 1e-3
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    ids, options = torch.arange(4, 30)[None], {"experts_implementation": "eager"}
    before, merged = (kind.from_pretrained(path, **options)(ids).logits for path in (folder, run.path / "hf"))
    adapted = peft.PeftModel.from_pretrained(kind.from_pretrained(folder, **options), run.path / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 0.01


def in_fp8(source, folder, block=(8, 16)):
    """Returns the weights that the scales stand for. The blocks do not divide every shape."""
    shutil.copytree(source, folder)
    plain, stored = weights(source), {}
    for key in [key for key in plain if "proj" in key]:
        rows, cols = plain[key].shape
        scales = torch.rand(-(-rows // block[0]), -(-cols // block[1])) / 50 + 0.01
        spread = torch.kron(scales, torch.ones(block))[:rows, :cols]
        stored |= {key: (plain[key] / spread).to(torch.float8_e4m3fn), key + "_scale_inv": scales}
        plain[key] = (stored[key].float() * spread).bfloat16()
    tiny.add_tensors(folder, stored)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config))
    return plain


@slow
def test_a_block_scaled_fp8_checkpoint_is_read_into_bfloat16(job, model, tmp_path):
    wanted = in_fp8(model("deepseek_v3"), tmp_path / "fp8")
    run = Run(2, job(model=str(tmp_path / "fp8"), tp=2, steps=1, lr=0))
    assert_identical(weights(run.path / "hf"), {key: tensor.float() for key, tensor in wanted.items()})
    assert "quantization_config" not in json.loads((run.path / "hf" / "config.json").read_text())


def watch_the_routers(folder):
    """Notes, by the tokens that lead to each position, the experts of vLLM's routers and of Megatron's."""
    from megarl.run.callbacks import Callbacks
    from megarl.runtime import world
    from megarl.training import pipeline

    run, seen, keys = pipeline.run, {"engine": {}, "trainer": []}, []

    def before_update(_, samples, step):
        keys[:] = [sample.key for sample in samples]
        for sample in samples:
            if sample.trajectory and (routes := sample.trajectory.sequences[0].routed_experts) is not None:
                seen["engine"][sample.key] = torch.tensor(routes)

    def running(model, batches, *args, **kwargs):
        calls, grid = [], model.grid

        def note(router, _, arguments, output):
            calls.append((router.block.layer, arguments["packed_seq_params"].key_rows, output[1]))

        segments = {}
        for batch in batches:

            def remembered(model, padded, batch=batch, real=batch.segments):
                made = real(model, padded)
                segments[id(made.key_rows)] = batch, made
                return made

            batch.segments = remembered
        hooks = [router.register_forward_hook(note, with_kwargs=True) for router in model.routers()]
        records = run(model, batches, *args, **kwargs)
        for hook in hooks:
            hook.remove()
        for layer, key_rows, chosen in calls:
            batch, at, first = segments[id(key_rows)][0], 0, grid.tp_rank(model.rank) * len(chosen)
            for shared in batch.by_prompt:
                prompt, at = range(at, at + len(shared[0].prompt)), at + len(shared[0].prompt)
                for sample in shared:
                    rows, at = [*prompt, *range(at, at + sample.length - 1)], at + sample.length - 1
                    mine = [(place, row - first) for place, row in enumerate(rows) if 0 <= row - first < len(chosen)]
                    seen["trainer"] += [
                        (keys[sample.index], place, layer, chosen[row].nonzero()[:, 0].tolist()) for place, row in mine
                    ]
        torch.save(seen, folder / f"seen_{world.rank()}.pt")
        return records

    Callbacks.before_update, pipeline.run = before_update, running


@slow
def test_replay_trains_each_token_through_the_engines_experts(job, model, tmp_path):
    """In bfloat16, under recompute, pipelining, carried work and a resume."""
    settings = job(model=str(model("deepseek_v3")), dtype="bfloat16", tp=2, pp=2, recompute="on", routing_replay=True)
    settings |= {"max_staleness": 2, "max_new_tokens": 48, "lr": 3e-3, "passes_per_step": 2, "micro_batch_tokens": 120}
    for steps in (2, 4):
        run = Run(4, settings | {"steps": steps}, lambda: watch_the_routers(tmp_path))
        seen = [torch.load(tmp_path / f"seen_{rank}.pt", weights_only=False) for rank in range(4)]
        engine = {key: routes for rank in seen for key, routes in rank["engine"].items()}
        trainer = [entry for rank in seen for entry in rank["trainer"]]
        assert len(trainer) > 1000
        assert all(sorted(engine[key][place, layer - 1].tolist()) == experts for key, place, layer, experts in trainer)
    assert max(row["staleness/max"] for row in run.metrics) > 0
    assert all(row["moe/routing_mismatch"] > 0 for row in run.metrics), "the trainer would have agreed anyway"


@slow
def test_replay_narrows_the_logprob_gap(job, model):
    folder = model("qwen3_moe", num_experts=32, num_experts_per_tok=4, norm_topk_prob=True, initializer_range=0.2)
    settings = {"model": str(folder), "dtype": "bfloat16", "steps": 1, "max_new_tokens": 64, "prompts_per_step": 8}
    rows = [Run(1, job(str(on), routing_replay=on, max_logprob_gap=0, **settings)).metrics[0] for on in (False, True)]
    for row in rows:
        print({name: round(value, 4) for name, value in row.items() if "gap" in name or "mismatch" in name})
    assert rows[1]["logprob_gap/mean"] < 0.9 * rows[0]["logprob_gap/mean"]


@slow
def test_a_reward_model_is_sharded_where_it_can_be_and_scores_alike(job, model):
    folder = model("deepseek_v3", "SequenceClassification", num_labels=1, num_hidden_layers=2)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder, experts_implementation="eager")
    for pp, is_sharded in ((2, True), (3, False)):
        settings = {"reward": [f"model:{folder}"], "reward_kwargs": {"model": {"text": "raw"}}}
        run = Run(pp, job(str(pp), steps=1, pp=pp, max_new_tokens=3, **settings))
        assert ("also reward 1" in run.output) == is_sharded
        known = [s for s in run.rollouts(1) if max(s["response_ids"]) < 101 and min(s["response_ids"]) > 0]
        wanted = [scorer(torch.tensor([s["prompt_ids"] + s["response_ids"]])).logits.item() for s in known]
        assert known and [s["reward"] for s in known] == pytest.approx(wanted, abs=1e-4)
