"""Every family on Transformer Engine's Python modules, with its compiled half stubbed."""

import gc
import os
import sys
from enum import IntEnum
from unittest import mock

import pytest
import torch

from tests.rehearsal import hopper, process
from tests.support import tiny, vision
from tests.support.ranks import ROOT

pytestmark = pytest.mark.slow
PYTHON_HALF = ROOT / ".rehearsal"


def compiled_half():
    """`transformer_engine_torch`, some of whose enumerations the Python half checks against its own."""
    kinds = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
    compiled = mock.MagicMock(__spec__=None, DType=IntEnum("DType", [f"k{kind}" for kind in kinds.split()]))
    compiled.NVTE_Fused_Attn_Backend = IntEnum("Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8")
    compiled.get_cublasLt_version.return_value = 130400
    compiled.get_cudnn_version.return_value = 92400
    return compiled


def import_transformer_engine():
    from megarl.runtime import device

    device.prepare_environment()
    hopper.stub_torch()
    device.select()
    sys.path.append(str(PYTHON_HALF))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # it then loads no shared library (common/__init__.py)
    sys.modules["transformer_engine_torch"] = compiled_half()
    sys.modules["transformer_engine.pytorch"] = sys.modules["transformer_engine.jax"] = None  # until the next line
    import transformer_engine.common

    del sys.modules["transformer_engine.pytorch"]
    transformer_engine.common.load_framework_extension = hopper.returning(None)
    import transformer_engine.pytorch

    import megarl.startup.model_specs
    import megarl.training.trainer_factory  # noqa: F401

    gc.freeze()


@pytest.fixture(scope="module")
def with_transformer_engine(tmp_path_factory):
    assert (PYTHON_HALF / "transformer_engine").is_dir(), "`make test-rehearsal` fetches Transformer Engine"
    with process.node(tmp_path_factory.mktemp("node"), import_transformer_engine) as run:
        yield run


def check_models(settings, ranks, rank):
    """Building a model raises if its parameters differ from model_weights() in name or shape."""
    import transformer_engine.pytorch as te

    from megarl.config.loading import load_config
    from megarl.config.process_grid import ProcessGrid
    from megarl.families.attention import Attention
    from megarl.families.feed_forwards import Mlp
    from megarl.models.model_shard import ShardedModel
    from megarl.runtime import world
    from megarl.runtime.ranks import RankGroup
    from megarl.startup.model_specs import find_models
    from megarl.training.optimizer import ShardedOptimizer

    config, problems = load_config({"max_prompt_tokens": 32, "max_new_tokens": 16} | settings)
    assert not problems
    grid = ProcessGrid.of(config, ranks)
    hopper.stub_collectives(rank, ranks)
    group = RankGroup(rank, ranks)
    world.split(grid, group.timeout)
    for role, arch in find_models(config).architectures.items():
        model = ShardedModel(arch, grid, rank, torch.bfloat16, trainable=role.trains, tp_overlap=config.tp_overlap)
        assert {name: p.numel() for name, p in model.parameters.items()} == {
            name: rows * cols for name, (rows, cols) in model.layout.shapes.items()
        }
        fused = [
            module for chunk in model.chunks for module in chunk.modules() if isinstance(module, te.LayerNormLinear)
        ]
        blocks = arch.blocks_in(set(grid.layers_on(grid.stage(rank), arch.layers)))
        is_plain = arch.lora or (grid.tp > 1 and config.tp_overlap)
        with_norms = [block for block in blocks if type(block) in (Attention, Mlp) and block.input_norm]
        assert len(fused) == (0 if is_plain else len(with_norms))
        for layer in fused:
            assert (layer.normalization, layer.eps) == ("RMSNorm", arch.norm_eps)
            assert layer.zero_centered_gamma == arch.offset_norms
            assert layer.layer_norm_weight.sequence_parallel == (grid.tp > 1)  # else its gradient misses tokens
        if role.trains:
            adam = ShardedOptimizer(model, config, group, on_host=False).adam
            assert adam.inner and all(isinstance(inner, te.optimizers.FusedAdam) for inner in adam.inner)


@pytest.mark.parametrize("family", tiny.VARIANTS)
def test_every_family(with_transformer_engine, model, family):
    split = {"tp": 2, "pp": 2, "ep": 1 + tiny.has_experts(family), "algo": "ppo", "kl_coef": 0.1}
    with_transformer_engine(check_models, {"model": str(model(family))}, 1, 0)
    with_transformer_engine(check_models, {"model": str(model(family))} | split, 8, 7)
    with_transformer_engine(check_models, {"model": str(model(family)), "tp_overlap": False} | split, 8, 7)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_every_family_with_images(with_transformer_engine, tmp_path, family):
    with_transformer_engine(check_models, {"model": str(vision.save(tmp_path, family)), "train_vision": True}, 1, 0)


def test_an_adapted_policy_beside_a_fused_teacher(with_transformer_engine, model):
    settings = {"model": str(model("qwen3")), "teacher_model": str(model()), "lora_rank": 4, "tp": 2}
    with_transformer_engine(check_models, settings | {"tp_overlap": False}, 2, 1)
