"""The estimate's stored state and the planner's choices, against arithmetic on Transformers' own parameter counts."""

from functools import cache

import pytest
import torch
import transformers

from megarl.config.loading import load_config
from megarl.config.process_grid import ProcessGrid
from megarl.planning.auto_settings import choose
from megarl.planning.estimate import GIB, Estimate, Hardware
from megarl.roles import POLICY
from megarl.startup.model_specs import find_models
from megarl.training.logprobs import CHUNK_LOGITS, KEPT_LOGITS
from tests.support.ranks import ROOT

SHAPE = ROOT / "tests" / "fixtures" / "shapes" / "Qwen2.5-7B"
A_SEQUENCE = 28 * 2 * 4 * 128 * 2 * 2048  # layers, key and value, KV heads, head size, bytes, tokens


@cache
def parameters():
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(SHAPE)
        ).num_parameters()


def job(**settings):
    config, problems = load_config({"model": SHAPE} | settings)
    assert not problems
    return config, find_models(config).architectures


def estimate(ranks=1, gpu_gib=80, host_gib=1000, **settings):
    fixed = {"dtype": "bfloat16", "recompute": "on", "optimizer_offload": "off", "weight_offload": "off"}
    config, models = job(**fixed | {"micro_batch_tokens": 4096} | settings)
    return Estimate(
        config.resolved(), ProcessGrid.of(config, ranks), models, Hardware(1, ranks, gpu_gib * GIB, host_gib * GIB)
    )


def chosen(gpus, gpu_gib, **settings):
    return choose(*job(**settings), Hardware(1, gpus, gpu_gib * GIB, 1000 * GIB))


def test_bytes_for_each_parameter():
    phases = estimate(8, tp=2, rollout_tp=4, kl_coef=0.1).stages[0]
    wanted = {"policy weights": 2 / 2, "reference weights": 2 / 2, "gradients": 4 / 2, "policy optimizer": 12 / 8}
    assert {name: phases["policy"][name] / parameters() for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert phases["rollout"]["engine weights"] == pytest.approx(2 * parameters() / 4, rel=1e-3)
    assert [name for name, parts in phases.items() if "gradients" in parts] == ["policy"]
    assert [name for name, parts in phases.items() if "engine weights" in parts] == ["rollout", "sync"]
    assert phases["sync"]["bridge buffers"] == 4 * 64 * 2**20
    assert estimate(dtype="float32").stages[0]["policy"]["policy optimizer"] == 8 * parameters()
    assert estimate(kl_coef=0.1).checkpoint_bytes == 14 * parameters()


def test_the_allowances_are_those_in_the_manual():
    parts = estimate(2).stages[0]["rollout"]
    assert parts.pop("CUDA, NCCL, graphs") == (0.75 + 1 + 2 * 0.75) * GIB  # the sync's communicator and DDP's
    assert parts.pop("fragmentation") == pytest.approx(0.04 * sum(parts.values()))
    assert parts["engine workspace"] > 6 * 4 * 256 * 152064 + 8192 * 3 * 18944 * 2


def test_each_communicator_of_a_layout_has_its_room():
    """The sync's, the tensor group's, DDP's, the engine's, and two between the stages."""
    parts = estimate(8, tp=2, pp=2).stages[0]["rollout"]
    assert parts["CUDA, NCCL, graphs"] == (0.75 + 1 + 6 * 0.75) * GIB


def test_what_leaves_the_card_arrives_on_the_host():
    kept, gone = (
        estimate(4, kl_coef=0.1),
        estimate(4, kl_coef=0.1, optimizer_offload="on", weight_offload="all"),
    )
    assert kept.host_bytes == 4 * 4 * GIB
    assert gone.host_bytes - kept.host_bytes == pytest.approx((12 + 4 * 2 * 2) * parameters())
    assert not any("policy" in name or "reference" in name for name in gone.stages[0]["rollout"])
    frozen = estimate(4, kl_coef=0.1, weight_offload="frozen").stages[0]["rollout"]
    assert "policy weights" in frozen and "reference weights" not in frozen


def test_the_cache_takes_what_is_left_and_can_be_filled():
    assert estimate().sequence_bytes == A_SEQUENCE and estimate(2, rollout_tp=2).sequence_bytes == A_SEQUENCE / 2
    assert estimate(gpu_gib=500).kv_sequences == 256
    tight = estimate(gpu_gib=140)
    assert tight.kv_bytes == pytest.approx(0.96 * 140 * GIB - tight.peak("rollout")) and tight.kv_sequences < 256
    assert tight.expected("rollout") == pytest.approx(0.96 * 140 * GIB)


def test_each_shortfall_is_named():
    assert not estimate(gpu_gib=200).shortfalls
    assert "the policy phase needs" in estimate(gpu_gib=130).shortfalls[0]
    assert "KV cache does not fit" in estimate(gpu_gib=200, kv_cache_gib=100).shortfalls[0]
    assert "cannot hold one full sequence" in estimate(gpu_gib=200, kv_cache_gib=0.01).shortfalls[0]
    assert "host memory" in estimate(gpu_gib=200, host_gib=3).shortfalls[0]


def test_activations_follow_tokens_keys_and_micro_batches_in_flight():
    def kept(stage=0, **settings):
        return estimate(4, **{"recompute": "off", "lora_rank": 1} | settings).activations(POLICY, stage)

    # Of 23.6 GiB, the head's logits take 1.5, whatever the tokens and the recompute, and only on the last stage.
    logits = 10 * CHUNK_LOGITS + 4 * KEPT_LOGITS
    layers = kept() - logits
    assert kept(micro_batch_tokens=8192) - logits == pytest.approx(2 * layers, rel=0.02)
    assert kept(recompute="on") - logits < layers / 8
    assert kept(pp=4) == pytest.approx(layers, rel=0.03)  # as many layers are in flight
    assert kept(2, pp=4) < 0.6 * kept(pp=4)
    copies = (8 - 3) * 4096 * 28 * 2 * 4 * 128 * 2
    assert kept() - kept(samples_per_prompt=2) == pytest.approx(copies, rel=0.1)


def test_only_what_must_be_is_offloaded():
    def choice(*hardware, **settings):
        config = chosen(*hardware, **settings).config
        return config.optimizer_offload, config.weight_offload, config.recompute

    assert choice(8, 400) == ("off", "off", "off")
    assert choice(8, 81, tp=2, kl_coef=0.1) == ("off", "off", "off")
    assert choice(2, 79.2) == ("on", "off", "on")
    assert choice(1, 79.2, kl_coef=0.1, recompute="on")[:2] == ("on", "off")
    assert choice(1, 79.2, kl_coef=0.1)[:2] == ("on", "frozen")  # which buys less recompute
    assert choice(1, 60, kl_coef=0.1)[:2] == ("on", "frozen")
