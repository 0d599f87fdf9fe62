"""The options that megarl gives vLLM, and those that a user may add."""

import dataclasses
import os
from datetime import timedelta
from functools import partial
from typing import Any

from megarl.config.fields import flag
from megarl.config.memory import ResolvedMemorySettings
from megarl.config.rollout import FP8_SETTINGS, EngineLimits, RolloutSettings
from megarl.errors import first_line, suggest
from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.rollout.attention_replicas import replica_options
from megarl.rollout.vllm_build_patches import language_config, whole_config
from megarl.runtime import compilers, cpu
from megarl.weights.model_files import ModelFiles

FP8_CAPABILITY = (8, 9)  # Ada; Hopper and later have FP8 too
# vLLM's Triton attention needs 114 KiB of shared memory for such a head in float32, and these cards have at most 99.
_WIDE_HEAD = 256
_LITTLE_SHARED_MEMORY = {(7, 5), (8, 6), (8, 9), (12, 0), (12, 1)}
_EXPERT_ALIGNMENT = 128  # `unquantized_round_up_hidden_size_and_intermediate_size` in vLLM's fused_moe/oracle/
_OWN_SAMPLING = {
    **dict.fromkeys(("logprobs", "prompt_logprobs", "flat_logprobs", "detokenize", "output_kind"), "megarl sets it"),
    "n": "use --samples-per-prompt",
    "temperature": "use --temperature",
    "seed": "use --seed",
    "max_tokens": "use --max-new-tokens",
    "stop": "use --stop",
    **dict.fromkeys(("bad_words", "structured_outputs"), "the engine never sees text; use stop_token_ids"),
}
_OWN_ENGINE = {
    **dict.fromkeys(("model", "tokenizer", "dtype", "seed", "load_format", "hf_overrides"), "megarl sets it"),
    **dict.fromkeys(("distributed_executor_backend", "enable_sleep_mode", "logprobs_mode"), "megarl sets it"),
    **dict.fromkeys(("skip_tokenizer_init", "generation_config", "override_generation_config"), "megarl sets it"),
    **dict.fromkeys(("limit_mm_per_prompt", "enable_mm_embeds"), "megarl sets it"),
    "mm_processor_kwargs": "use --max-pixels",
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size"), "use --rollout-tp"),
    **dict.fromkeys(("data_parallel_size", "enable_expert_parallel"), "use --rollout-dp"),
    **dict.fromkeys(("enable_eplb", "expert_placement_strategy"), "the weight bridge needs each expert in its place"),
    **dict.fromkeys(
        ("gpu_memory_utilization", "kv_cache_memory_bytes"), "it is planned; to override, use --kv-cache-gib"
    ),
    **dict.fromkeys(
        ("enable_lora", "speculative_config", "cpu_offload_gb"), "the weight bridge needs vLLM's plain parameters"
    ),
    **dict.fromkeys(("quantization", "quantization_config"), "use --rollout-dtype fp8"),
    **dict.fromkeys(("kv_cache_dtype", "kv_cache_dtype_skip_layers"), "use --kv-cache-dtype, which is auto or fp8"),
    "mamba_prefill_backend": "FlashInfer's keeps a copy of a weight, which a sync would leave stale",
    "max_model_len": "use --max-prompt-tokens and --max-new-tokens",
    "scheduling_policy": "priorities depend on each rank's clock, and an engine's ranks must agree",
}


def option_problems(settings: RolloutSettings, on_gpu: bool = False) -> list[str]:
    if not settings.engine_options and not settings.sampling_options:
        return []
    from vllm import EngineArgs, SamplingParams

    problems = []
    engine_names = [field.name for field in dataclasses.fields(EngineArgs)]
    for given_as, options, own, known in (
        ("--engine-options", settings.engine_options, _OWN_ENGINE, engine_names),
        ("--sampling-options", settings.sampling_options, _OWN_SAMPLING, SamplingParams.__struct_fields__),
    ):
        for name in options:
            if name in own:
                problems.append(f"{given_as} cannot set {name}: {own[name]}.")
            elif name not in known:
                problems.append(f"{given_as}: vLLM has no option {name}.{suggest(name, known)}")
            elif own is _OWN_SAMPLING and not on_gpu and name not in cpu.SAMPLING_OPTIONS:
                problems.append(
                    f"{given_as}: {name} needs a GPU. Without one there are {', '.join(cpu.SAMPLING_OPTIONS)}."
                )
    if not compilers.has_flashinfer_kernels():
        problems += [
            f"--engine-options: {name} asks for FlashInfer, whose kernels are not installed. "
            "Run `python -m flashinfer download-kernels` or `make install-gpu`, or leave the option out."
            for name, value in settings.engine_options.items()
            if name not in _OWN_ENGINE and _names_flashinfer(value)
        ]
    if not problems:
        try:
            SamplingParams(max_tokens=settings.max_new_tokens, **settings.sampling_options)
        except Exception as error:
            problems.append(f"--sampling-options: {first_line(error)}")
    return problems


def dtype_problems(dtype: str, arch: Architecture, capability: tuple[int, int] | None) -> list[str]:
    """Returns why the engine cannot run in this type. `capability` is the GPU's, and None without one."""
    if dtype != "float32" or not capability:
        return []
    if not arch.gpu_engine_takes_float32:
        return ["On a GPU, vLLM has no float32 kernels for latent attention or DeltaNet. Use --dtype bfloat16."]
    widest = max((block.head_size for block in arch.blocks if isinstance(block, Attention)), default=0)
    if widest >= _WIDE_HEAD and capability in _LITTLE_SHARED_MEMORY:
        return [f"This GPU has too little shared memory for float32 heads of size {widest}. Use --dtype bfloat16."]
    return []


def expert_kernel_problems(settings: RolloutSettings, arch: Architecture) -> list[str]:
    backend = settings.engine_options.get("moe_backend", "triton")
    if backend == "triton" or not any(block.has_biases for block in arch.expert_blocks):
        return []
    return [f"--engine-options: the moe_backend {backend!r:.40} may leave out the experts' biases. Leave it out."]


def fp8_problems(settings: RolloutSettings, dtype: str, capability: tuple[int, int] | None) -> list[str]:
    """Returns why the job's FP8 cannot run. `capability` is the GPU's compute capability, and None without one."""
    if not capability:
        return []
    problems = []
    for name in (name for name in FP8_SETTINGS if getattr(settings, name) == "fp8"):
        if capability < FP8_CAPABILITY:
            problems.append(f"{flag(name)} fp8 needs an Ada, Hopper or later GPU, such as an H100. Leave it out.")
        elif dtype == "float32":
            problems.append(f"On a GPU, {flag(name)} fp8 needs --dtype bfloat16.")
    return problems


def _names_flashinfer(value: Any) -> bool:
    """Whether an option's value, at any depth, is the name of one of FlashInfer's backends."""
    if isinstance(value, dict):
        return any(map(_names_flashinfer, value.values()))
    return isinstance(value, str) and value.lower().startswith("flashinfer")


def engine_options(
    files: ModelFiles,
    settings: RolloutSettings,
    memory: ResolvedMemorySettings,
    limits: EngineLimits,
    tp: int,
    timeout: timedelta,
    reads_text: bool = False,
    with_images: bool = False,
    dp: int = 1,
) -> dict[str, Any]:
    arch = files.architecture.with_rollout_dtype(settings.rollout_dtype)
    seconds = int(timeout.total_seconds())
    options: dict[str, Any] = {
        "model": str(files.folder),
        "tokenizer": str(files.tokenizer_folder if reads_text and not with_images else files.folder),
        "tensor_parallel_size": tp,
        **replica_options(dp),
        "distributed_executor_backend": "external_launcher",
        "distributed_timeout_seconds": seconds,
        "cpu_distributed_timeout_seconds": seconds,
        "dtype": memory.dtype,
        "kv_cache_dtype": settings.kv_cache_dtype,
        "mamba_ssm_cache_dtype": "float32",  # as in the trainer. vLLM would otherwise round a state every token
        "seed": 0,
        "disable_log_stats": True,
        "load_format": "dummy",  # the weights come over the bridge
        "config_format": "hf",  # some folders also hold a params.json, which vLLM would prefer
        "hf_overrides": partial(language_config, arch),
        "skip_tokenizer_init": not reads_text,  # only to find stop texts
        "tokenizer_mode": "hf",
        "generation_config": "vllm",  # the model's own must not change the sampling
        "logprobs_mode": "raw_logprobs",
        "max_model_len": limits.context,
        "max_num_seqs": limits.sequences,
        "max_num_batched_tokens": limits.batched_tokens,
        "enable_prefix_caching": True,  # a group's prompt is prefilled once
        "enable_sleep_mode": True,
        "kv_cache_memory_bytes": int(memory.kv_cache_gib * 2**30),
        "gpu_memory_utilization": 0.05,  # only checked against free memory, once the bytes are given
        "gdn_prefill_backend": "triton",  # FlashInfer's is compiled at first use, even with its kernels downloaded
    }
    if with_images:  # vLLM then builds no tower of its own
        options |= {
            "limit_mm_per_prompt": {"image": 0, "video": 0},
            "enable_mm_embeds": True,
            "mm_processor_cache_gb": 0,
        }
        # A GPU's platform sets this itself. An image whose tokens all see each other must be prefilled in one pass.
        options["disable_chunked_mm_input"] = bool(arch.vision and arch.vision.is_bidirectional)
        options |= {"hf_overrides": partial(whole_config, arch), "skip_tokenizer_init": False}
    if arch.experts:
        options["enable_return_routed_experts"] = True
        if any(block.width // (tp if dp == 1 else 1) % _EXPERT_ALIGNMENT for block in arch.expert_blocks):
            options["moe_backend"] = "triton"  # other kernels would pad the experts
        if any(block.has_biases for block in arch.expert_blocks):
            options["moe_backend"] = "triton"  # CUTLASS's would leave the biases out
    if os.environ.get("VLLM_ALLREDUCE_USE_FLASHINFER") == "0":
        # `enable_allreduce_rms_fusion` in vllm/config/vllm.py picks FlashInfer on Hopper whatever that variable says.
        options["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    return options


def overridden(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Merges the user's options over megarl's, at every depth, so that one compiler option does not drop the others."""
    merged = dict(ours)
    if theirs.get("enable_prefix_caching") is False:  # which vLLM needs to report the experts
        merged.pop("enable_return_routed_experts", None)
    for name, value in theirs.items():
        nested = isinstance(value, dict) and isinstance(ours.get(name), dict)
        merged[name] = overridden(ours[name], value) if nested else value
    return merged
