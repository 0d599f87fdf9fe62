"""A config field that changes what Transformers computes must change what megarl builds, or be refused."""

import copy
import dataclasses

import pytest
import torch
import transformers

from megarl.errors import UsageError
from megarl.families.registry import describe
from tests.support import oracle, tiny
from tests.support.learn import build, make_samples
from tests.support.ranks import on_ranks

SAMPLES = [  # of tokens that half of the vocabulary has too
    sample | {name: [token % 64 for token in sample[name]] for name in ("prompt_ids", "response_ids")}
    for sample in make_samples(groups=2, size=2)
]
OTHERS = {
    "hidden_act": ["gelu"],
    "hidden_activation": ["silu", "gelu"],
    "rope_type": ["default", "dynamic"],
    "q_lora_rank": [None],
    "final_logit_softcapping": [1.0],
    "attn_logit_softcapping": [1.0],
    "partial_rotary_factor": [0.25, 1.0],
    "is_causal": [False],
    "pad_token_id": [],  # only which row of the embedding PyTorch leaves without a gradient
    "output_router_logits": [],
    "chunk_size": [],  # only how Mamba2's scan rounds
    **{name: [] for name in ("time_step_min", "time_step_max", "rescale_prenorm_residual")},  # only initial weights
    "mlp_hidden_act": ["silu"],
    "mamba_hidden_act": ["gelu"],
    "moe_latent_size": [20],
}


def others(name, value):
    if name in OTHERS:
        return [other for other in OTHERS[name] if other != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or type(value)(1)] + [value // 2] * (isinstance(value, int) and value > 1)
    if isinstance(value, list):
        return [value[::-1]]
    if isinstance(value, dict):
        return [value | {key: other} for key in value for other in others(key, value[key])]
    return []


def changes(family):
    config = tiny.config(family, allow_global_per_layer_attribute_access=True)
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    names = [field.name for field in dataclasses.fields(config) if field.name not in inherited] + ["is_causal"]
    return [{name: other} for name in names for other in others(name, copy.deepcopy(getattr(config, name, None)))]


def logits(family, change):
    """None if Transformers itself cannot run it."""
    try:
        config = tiny.config(family, **change)
        torch.manual_seed(0)
        model = getattr(transformers, f"{tiny.VARIANTS[family][0]}ForCausalLM")(config).eval()
        return model(torch.arange(24)[None]).logits
    except Exception:
        return None


def built(family, change):
    try:
        return describe(tiny.config(family, **change), "tiny")
    except UsageError:
        return None


def matter(family):
    before = logits(family, {})
    found = {repr(change): (change, logits(family, change)) for change in changes(family)}
    differing = [change for change, after in found.values() if after is not None and not torch.equal(before, after)]
    return [change for change in differing if "initializer_range" not in change]


@pytest.mark.parametrize("family", [*tiny.NEWER, *tiny.SLOW_NEWEST])
def test_each_field_that_matters_is_mapped_or_refused(family):
    found, before = matter(family), built(family, {})
    assert len(found) > 12
    assert not [change for change in found if built(family, change) == before]


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.NEWER, *tiny.SLOW_NEWEST])
def test_each_mapped_field_gives_transformers_logits(tmp_path, family):
    mapped = [change for change in matter(family) if built(family, change)]
    folders = [tiny.save(tmp_path / str(number), family, **change) for number, change in enumerate(mapped)]

    def on_rank():
        from megarl.runtime import world
        from tests.support.learn import packed

        found = []
        for folder in folders:
            policy = build({"model": folder}).policy
            world.split = lambda *_: None  # once is enough
            outputs = policy.forward_packed(packed(policy, SAMPLES))
            found.append(torch.cat([outputs[index] for index in range(len(SAMPLES))]))
        return found

    wrong = []
    for change, folder, got in zip(mapped, folders, on_ranks(1, on_rank)[0], strict=True):
        plain = oracle.Oracle(oracle.load(folder))
        if (got - torch.cat([plain.logprobs(plain.policy, sample)[0] for sample in SAMPLES])).abs().max() > 1e-4:
            wrong.append(change)
    assert not wrong


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func: "softmax" is not supported, only "sigmoid"'),
        ("deepseek_v3", {"rope_parameters": tiny.YARN | {"mscale": 0.7}}, "both mscale and mscale_all_dim"),
        ("glm4_moe", {"n_group": 3}, "n_group must cut"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate: false"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_fields_on_which_vllm_and_transformers_disagree_are_refused(family, change, message):
    with pytest.raises(UsageError, match=message):
        describe(tiny.config(family, **change), "tiny")
