"""megarl's engine on vLLM's CUDA platform, as on an H100: its config, scheduler, cache plan and model classes."""

import gc
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from megarl.families.registry import describe, read_config
from megarl.rollout.vllm_options import dtype_problems
from megarl.runtime import compilers
from tests.rehearsal import hopper, process
from tests.support import vision
from tests.support.ranks import ROOT
from tools.make_docs import gpu_recipes, method_of, plan_flags

QUICK = "qwen3.5-35b-a3b"  # experts, DeltaNet, and a model class that only CUDA has
FP8 = torch.float8_e4m3fn
HARDWARE = ["--nodes", "1", "--gpus-per-node", "2", "--gpu-memory-gib", "79.2", "--host-memory-gib", "100"]


def pretend_a_card():
    from megarl.runtime import device

    device.prepare_environment()
    hopper.stub_torch()
    hopper.stub_nvml()
    device.select()
    import vllm.v1.engine.llm_engine  # noqa: F401
    from vllm.model_executor.models import registry

    import megarl.startup.model_specs  # noqa: F401
    import tests.rehearsal.engine_worker  # noqa: F401

    registry._run_in_subprocess = lambda inspect: inspect()  # a new interpreter would not have the stubs
    gc.freeze()


@pytest.fixture(scope="module")
def on_a_card(tmp_path_factory):
    with process.node(tmp_path_factory.mktemp("node"), pretend_a_card, CUTE_DSL_ARCH="sm_90a") as run:
        yield run


def planned(flags, with_images):
    """The models and the plan of a job, from the flags of `megarl plan`."""
    from megarl.commands import plan
    from megarl.config.flags import parse_settings
    from megarl.config.loading import load_config
    from megarl.planning.auto_settings import choose
    from megarl.planning.estimate import GIB, Hardware
    from megarl.startup.model_specs import find_models

    given = parse_settings(plan._parser(), flags)
    nodes, gpus, gpu_gib, host_gib = (given[name] for name in plan.HARDWARE)
    for name in vars(plan._parser().parse_args(HARDWARE)).keys() & given.keys():  # the command's own flags
        del given[name]
    config, problems = load_config(given, required=("model",))
    models = find_models(config, with_images)
    estimate = choose(config, models.architectures, Hardware(nodes, gpus, gpu_gib * GIB, host_gib * GIB))
    assert not problems and not estimate.shortfalls
    return models, estimate


def check_engine(flags, with_images):
    """Builds a job's last rank, which holds the vocabulary's padding. Returns the kernels that it chose."""
    from megarl.families.model_weights import constants
    from megarl.planning.auto_settings import resolved_config
    from megarl.roles import POLICY
    from megarl.rollout.engine import Engine
    from megarl.weights.engine_fp8 import engine_parameters
    from megarl.weights.image_encoding import ImageProcessor
    from megarl.weights.layouts import engine_layout
    from megarl.weights.vllm_bridge import as_planned

    models, estimate = planned(flags, with_images)
    files, arch, tp = models.files[POLICY], models.architectures[POLICY], estimate.grid.rollout_tp
    worker = {"worker_cls": "tests.rehearsal.engine_worker.Worker"}
    config = resolved_config(estimate).replace(engine_options=estimate.config.engine_options | worker)
    rank, dp = estimate.grid.size - 1, estimate.grid.rollout_dp
    os.environ.update(RANK=str(rank), LOCAL_RANK="0")
    hopper.stub_collectives(rank, estimate.grid.size)
    image_processor = ImageProcessor(arch.vision, files.processor, config.max_pixels) if with_images else None
    limits = config.engine_limits(estimate.grid.engines)
    engine = Engine(files, config, config, limits, tp, [2], image_processor=image_processor, dp=dp)

    vllm, dtype = engine.llm.vllm_config, getattr(torch, config.dtype)
    assert vllm.device_config.device_type == "cuda" and not vllm.model_config.enforce_eager
    assert vllm.scheduler_config.async_scheduling and vllm.cache_config.enable_prefix_caching
    assert vllm.model_config.is_mm_prefix_lm == bool(arch.vision and arch.vision.is_bidirectional)
    assert engine.block_tokens == estimate.block_tokens

    for_the_kernels = memory_layouts(engine.model)
    parameters = engine.wake_weights()
    for weight in constants(arch).values():
        del parameters[weight.engine_name]
    specs = engine_parameters(arch, engine_layout(arch, tp, rank, dp), dtype)
    found = {name: as_planned(weight, specs.get(name)).shape for name, weight in parameters.items()}
    assert found == {name: spec.shape for name, spec in specs.items()}
    for name, weight in parameters.items():
        assert weight.is_contiguous() and weight.dtype in {
            specs[name].dtype,
            *[torch.float32] * (specs[name].dtype != FP8),
        }
    with mock.patch("megarl.rollout.engine.check_written"):  # it reads values
        engine.wake_cache()
    assert memory_layouts(engine.model) == for_the_kernels  # as when the CUDA graphs were captured
    check_fp8_projections(engine.model)
    check_routers(engine.model)
    if dp > 1:
        check_spread_experts(engine, arch, tp, dp)

    choices = kernel_choices(engine.model)
    if not compilers.has_flashinfer_kernels():
        assert not [choice for choice in choices if any(name in choice.lower() for name in ("flashinfer", "deep_gemm"))]
        assert not [name for name in ("flashinfer", "deep_gemm") if sys.modules.get(name)]
    return choices


def memory_layouts(model):
    return {name: (weight.shape, weight.stride(), weight.dtype) for name, weight in model.named_parameters()}


def check_fp8_projections(model):
    """CUTLASS takes [inputs, outputs] by columns, both in multiples of 16, and a float32 scale for each output."""
    for module in (module for module in model.modules() if hasattr(module, "scheme")):
        inputs, outputs = module.weight.shape
        assert type(module.scheme.fp8_linear).__name__ == "CutlassFP8ScaledMMLinearKernel"
        assert module.weight.dtype == FP8 and module.weight.stride() == (1, inputs) and inputs % 16 == outputs % 16 == 0
        assert module.weight_scale.shape == (outputs, 1) and module.weight_scale.dtype == torch.float32


def check_routers(model):
    """Each chose its kernels by the type that its weight had when it was built."""
    for router in (module for module in model.modules() if hasattr(module, "allow_ll_bf16_gemm")):
        if router.allow_ll_bf16_gemm or router.allow_cublas_router_gemm:
            assert router.weight.dtype == torch.bfloat16


def check_spread_experts(engine, arch, tp, dp):
    """The last rank has the last experts, and tokens reach them by NCCL's all-gather, inside CUDA graphs."""
    from vllm.distributed import get_ep_group

    vllm = engine.llm.vllm_config
    assert vllm.parallel_config.data_parallel_rank == dp - 1
    assert vllm.compilation_config.cudagraph_mode.has_full_cudagraphs()
    assert type(get_ep_group().device_communicator.all2all_manager).__name__ == "AgRsAll2AllManager"
    layers = [module for name, module in engine.model.named_modules() if name.endswith(".routed_experts")]
    assert len(layers) == len(arch.expert_blocks)
    for layer in layers:
        assert (layer.moe_config.ep_rank, layer.moe_config.ep_size) == (tp * dp - 1, tp * dp)
        assert "_expert_map" in dict(layer.named_buffers())  # so it outlasts a sleep
        exchange = layer.quant_method.moe_kernel.prepare_finalize
        assert type(exchange).__name__ == "MoEPrepareAndFinalizeNaiveDPEPModular" and not exchange.is_sequence_parallel


def kernel_choices(model):
    """The switches that are on, and the backends that are named, in the model's modules and their kernels."""
    owners = [getattr(module, name, module) for module in model.modules() for name in ("impl", "quant_method", "")]
    return {
        f"{name}={getattr(value, '__name__', value)}"
        for owner in filter(None, owners)
        for name, value in vars(owner).items()
        if ("use_" in name and value is True) or (name.endswith(("backend", "kv_cache_dtype")) and value)
    }


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(path, id=path.stem, marks=[] if path.stem == QUICK else pytest.mark.slow)
        for path in gpu_recipes()
        if method_of(path) == "rl"
    ],
)
def test_every_recipe(on_a_card, tmp_path, recipe):
    flags, with_images = plan_flags(recipe), "max_pixels" in recipe.read_text()
    if with_images:  # the recipe's shapes, with a small tokenizer
        folder = vision.save(tmp_path, "qwen2_5_vl")
        processor = transformers.AutoProcessor.from_pretrained(folder)
        size = {"shortest_edge": 56 * 56, "longest_edge": 3584 * 3584}
        processor.image_processor = transformers.Qwen2VLImageProcessor(size=size)
        processor.video_processor = transformers.Qwen2VLVideoProcessor(size=size)
        processor.save_pretrained(folder)
        shutil.copy(Path(flags[flags.index("--model") + 1]) / "config.json", folder)
        flags += ["--model", str(folder)]
    on_a_card(check_engine, flags, with_images)


BOTH_IN_FP8 = ["--rollout-dtype", "fp8", "--kv-cache-dtype", "fp8"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "attention"),
    [
        *((name, "FlashAttentionBackend") for name in ("qwen2.5-72b-grpo", "qwen3-30b-a3b", "glm-4.5-air", QUICK)),
        ("deepseek-v3", "FlashMLABackend"),
    ],
)
def test_recipes_in_fp8(on_a_card, recipe, attention):
    (path,) = (path for path in gpu_recipes() if path.stem == recipe)
    choices = on_a_card(check_engine, [*plan_flags(path), *BOTH_IN_FP8], False)
    assert {"kv_cache_dtype=fp8", f"attn_backend={attention}"} <= choices
    assert all(choice.endswith((".TRITON", ".VLLM_CUTLASS")) for choice in choices if "fp8_backend" in choice)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_fp8_where_cutlass_pads_and_with_images(on_a_card, model, tmp_path, family):
    with_images = family == "qwen3_vl"
    folder = vision.save(tmp_path, family) if with_images else model(family, intermediate_size=72)
    on_a_card(check_engine, [*small_job(folder), *BOTH_IN_FP8], with_images)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "tp", "dp", "flags"),
    [
        ("deepseek-v3", 4, 8, []),
        ("deepseek-v3", 1, 32, BOTH_IN_FP8),
        ("qwen3-30b-a3b", 1, 8, []),
        ("glm-4.5-air", 2, 4, []),
        (QUICK, 2, 4, []),
    ],
)
def test_recipes_with_attention_replicas(on_a_card, recipe, tp, dp, flags):
    (path,) = (path for path in gpu_recipes() if path.stem == recipe)
    layout = ["--rollout-tp", str(tp), "--rollout-dp", str(dp)]
    choices = on_a_card(check_engine, [*plan_flags(path), *layout, *flags], False)
    experts = [choice for choice in choices if "unquantized_backend" in choice or "fp8_backend" in choice]
    assert experts and all(choice.endswith((".TRITON", ".VLLM_CUTLASS")) for choice in experts)


def with_flashinfer(flags):
    compilers.unhide_flashinfer()
    compilers.has_flashinfer_kernels = hopper.returning(True)
    from vllm.utils import flashinfer

    flashinfer.has_flashinfer.cache_clear()
    return check_engine(flags, False)


@pytest.mark.slow
def test_vllm_may_choose_the_expert_kernels_that_repack(on_a_card, model):
    folder = model("qwen3_moe", moe_intermediate_size=256)
    assert "unquantized_backend=UnquantizedMoeBackend.FLASHINFER_CUTEDSL" in on_a_card(
        with_flashinfer, small_job(folder)
    )


@pytest.mark.slow
def test_attention_replicas_where_flashinfer_is_installed(on_a_card, model):
    folder = model("qwen3_moe", moe_intermediate_size=256)
    on_a_card(with_flashinfer, [*small_job(folder), "--rollout-tp", "1", "--rollout-dp", "2"])


def small_job(folder):
    return ["--model", str(folder), *HARDWARE, "--tp", "2", "--max-prompt-tokens", "64", "--max-new-tokens", "64"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "granite", "mistral", "mixtral"])
def test_the_families_that_have_no_recipe(on_a_card, model, family):
    on_a_card(check_engine, small_job(model(family)), False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family_with_images", "flags"),
    [
        ("GLM-4.7-Flash", "", "--tp 4 --ep 2"),
        ("Qwen3-Next-80B-A3B", "", "--tp 2 --ep 8 --rollout-tp 4"),
        ("Qwen3-Next-80B-A3B", "", "--tp 2 --ep 8 --rollout-tp 4 --rollout-dtype fp8"),
        ("MiniMax-M2", "", "--tp 4 --ep 8 --pp 2 --rollout-tp 16"),
        ("gpt-oss-120b", "", "--tp 2 --ep 8 --pp 2 --rollout-tp 8 --rollout-dtype fp8 --kv-cache-dtype fp8"),
        ("gpt-oss-20b", "", "--tp 4 --ep 4 --dtype float32"),
        ("Nemotron-H-8B", "", "--tp 8"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "", "--tp 2 --ep 4 --rollout-tp 4 --rollout-dtype fp8"),
        ("Nemotron-3-Super", "", "--tp 2 --ep 8 --rollout-tp 8"),
        ("Nemotron-3-Super", "", "--tp 2 --ep 8 --rollout-dp 4 --rollout-dtype fp8 --kv-cache-dtype fp8"),
        ("Olmo-3-32B", "", "--tp 8 --rollout-dtype fp8 --kv-cache-dtype fp8"),
        ("Qwen3-VL-30B-A3B", "qwen3_vl_moe", "--tp 2 --ep 4"),
        ("Gemma-3-27B", "gemma3", "--tp 4"),
        ("gemma-4-31B-it", "", "--tp 8 --rollout-dtype fp8 --kv-cache-dtype fp8"),
        ("gemma-4-26B-A4B-it", "", "--tp 4 --ep 2"),
        ("gemma-4-26B-A4B-it", "", "--ep 8 --rollout-tp 2 --rollout-dp 4 --rollout-dtype fp8"),
        ("gemma-4-E2B-it", "", "--tp 2 --pp 2"),
    ],
)
def test_published_shapes_that_have_no_recipe(on_a_card, tmp_path, name, family_with_images, flags):
    if family_with_images:  # with a small tokenizer and processor
        vision.save(tmp_path, family_with_images)
    if family_with_images == "qwen3_vl_moe":  # whose images must hold the real tower's patches
        processor = transformers.AutoProcessor.from_pretrained(tmp_path)
        sizes = {"size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}, "patch_size": 16}
        processor.image_processor = transformers.Qwen2VLImageProcessor(**sizes)
        processor.video_processor = transformers.Qwen3VLVideoProcessor(**sizes)
        processor.save_pretrained(tmp_path)
    shutil.copy(ROOT / "tests/fixtures/shapes" / name / "config.json", tmp_path)
    cluster = ["--nodes", "8", "--gpus-per-node", "8", "--gpu-memory-gib", "79.2", "--host-memory-gib", "2000"]
    on_a_card(check_engine, ["--model", str(tmp_path), *cluster, *flags.split()], bool(family_with_images))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_the_families_with_images_that_have_no_recipe(on_a_card, tmp_path, family):
    on_a_card(check_engine, small_job(vision.save(tmp_path, family)), True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_5"])
def test_float32_is_refused_where_vllm_has_no_kernel(on_a_card, model, family):
    problems = dtype_problems("float32", describe(read_config(model(family)), family), (9, 0))
    assert bool(problems) == (family != "qwen3_moe")
    flags = [*small_job(model(family)), "--dtype", "float32"]
    if family == "qwen3_moe":
        on_a_card(check_engine, flags, False)
    else:
        with pytest.raises(AssertionError, match="dtype not supported|does not support float32"):
            on_a_card(*((check_engine, flags, False) if family == "deepseek_v3" else (prefill_a_delta_net,)))


def prefill_a_delta_net():
    from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule

    vectors, rates = torch.zeros(1, 4, 2, 32), torch.zeros(1, 4, 2)
    chunk_gated_delta_rule(vectors, vectors, vectors, rates, rates)


def compile_the_routers_product():
    from vllm.model_executor.kernels.linear.cute_dsl.ll_bf16 import ll_bf16_gemm_kernel

    ll_bf16_gemm_kernel.warmup(shapes=[(2048, 256)], m_values=[1, 16])
    return len(ll_bf16_gemm_kernel._compiled_cache), len(ll_bf16_gemm_kernel._splitk_cache)


@pytest.mark.slow
def test_the_cute_dsl_compiles_without_a_toolkit(on_a_card):
    """vLLM has no switch for these kernels, which an MoE engine compiles as it starts (warmup/kernel_warmup.py)."""
    assert on_a_card(compile_the_routers_product) == (1, 1)
