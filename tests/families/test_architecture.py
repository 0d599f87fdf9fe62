import json
import re

import pytest
import torch

from megarl.config.loading import load_config
from megarl.errors import UsageError
from megarl.families.registry import FAMILIES
from megarl.roles import POLICY
from megarl.startup.model_specs import find_models
from tests.support import tiny
from tests.support.ranks import ROOT


def find(tmp_path, family="llama", config=None, **settings):
    stored = json.loads(tiny.config(family).to_json_string()) | (config or {})
    (tmp_path / "config.json").write_text(
        json.dumps({key: value for key, value in stored.items() if value is not None})
    )
    return find_models(load_config({"model": tmp_path, "max_prompt_tokens": 8, "max_new_tokens": 8} | settings)[0])


@pytest.mark.parametrize(
    ("family", "config", "settings", "message"),
    [
        ("llama", {"model_type": "gemma"}, {}, "Supported: llama, mistral"),
        ("llama", {"attention_bias": True, "hidden_act": "gelu"}, {}, "(?s)2 problems.*gelu.*attention_bias"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {},
            "rope type dynamic",
        ),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2, "layer_types": None},
            {},
            "only some layers",
        ),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, {}, "quantised. Use the model's bfloat16"),
        ("llama", {}, {"rollout_tp": 3}, "Sizes that do: 1, 2, 4, 8"),
        ("llama", {}, {"pp": 5}, "too few for 5"),
        ("llama", {}, {"pp": 2, "stage_layers": [1, 2]}, "add up to"),
        ("llama", {}, {"ep": 2}, "has no experts"),
        ("mixtral", {}, {"ep": 3}, "Sizes that do: 1, 2, 4"),
        ("llama", {}, {"lora_rank": 2, "lora_targets": ["qproj"]}, "Did you mean q_proj"),
        (
            "mixtral",
            {},
            {"lora_rank": 2, "lora_targets": ["gate"]},
            "Choose from q_proj, k_proj, v_proj, o_proj, w1, w3",
        ),
        ("mixtral", {}, {"lora_rank": 2, "lora_targets": ["up_proj"]}, "both w1 and w3 or neither"),
    ],
)
def test_refusals(tmp_path, family, config, settings, message):
    with pytest.raises(UsageError, match=message):
        find(tmp_path, family, config, **settings)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_older_spelling_of_rope_means_the_same(tmp_path, family):
    rope = dict(tiny.VARIANTS[family][1]["rope_parameters"])
    older = {
        "rope_parameters": None,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type")} | rope,
    }
    new, old = (
        find(tmp_path, family, config).architectures[POLICY].blocks[0].rope.frequencies() for config in ({}, older)
    )
    assert torch.equal(new[0], old[0]) and new[1] == old[1]


def test_transformer_engines_names_map_to_the_plain_ones():
    from megarl.models.model_shard import weight_name

    for fused, plain in {
        "0.self_attention.linear_qkv.layer_norm_weight": "10.input_layernorm.weight",
        "1.mlp.linear_fc1.layer_norm_weight": "11.pre_mlp_layernorm.weight",
    }.items():
        assert weight_name(f"decoder.layers.{fused}", 10) == f"decoder.layers.{plain}"


def test_only_three_folders_name_a_family():
    own = tuple(f"{folder}/" for folder in ("families", "models", "runtime/cpu"))
    files = {str(path.relative_to(ROOT / "megarl")): path.read_text() for path in ROOT.glob("megarl/**/*.py")}
    names = "|".join({re.match("[a-z]+", name)[0] for name in FAMILIES} - {"gpt"} | {"gpt.?oss"})  # gpt is a role too
    assert not [
        name for name, text in files.items() if not name.startswith(own) and re.search(names, text, re.IGNORECASE)
    ]
