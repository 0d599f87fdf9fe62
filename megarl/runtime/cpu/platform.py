"""A vLLM platform that runs the official CUDA wheel on the CPU, with torch in place of its compiled kernels."""

from functools import partial
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from megarl.runtime.cpu import BLOCK_TOKENS


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """Does nothing, since the wheel has no CPU extension to import."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **kwargs: Any) -> str:
        module = "latent_attention" if attn_selector_config.use_mla else "attention"
        return f"megarl.runtime.cpu.{module}.Backend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "megarl.runtime.cpu.communicator.Communicator"

    @classmethod
    def get_moe_backends(cls) -> dict[str, Any]:
        from megarl.runtime.cpu.fp8 import Fp8Experts  # vLLM loads the platform while importing its layers

        return {"torch_fp8": Fp8Experts}

    @classmethod
    def update_block_size_for_backend(cls, config: Any) -> None:
        if not config.cache_config.user_specified_block_size:
            config.cache_config.block_size = BLOCK_TOKENS
        if config.model_config.is_hybrid:  # a page of attention's must be as large as a recurrent state
            cls._align_hybrid_block_size(config, cls._find_non_ssm_backends(config)[0])

    @classmethod
    def apply_config_platform_defaults(cls, config: Any) -> None:
        """Makes the engine eager: a CPU has no CUDA graphs and no Triton, and compiling would outlast the job."""
        from vllm.config import CompilationMode, CUDAGraphMode  # vLLM loads the platform while importing this

        config.model_config.enforce_eager = True
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        config.kernel_config.moe_backend = "auto"
        config.kernel_config.linear_backend = "torch"  # for FP8

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = "megarl.runtime.cpu.worker.Worker"
        config.compilation_config.cudagraph_capture_sizes = []
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        config._get_standalone_cpu_model_runner_unsupported_features = partial(_unsupported, config)


def _unsupported(config: Any) -> list[str]:
    """Returns the features that vLLM's CPU runner lacks, less routed experts, which megarl's worker reports."""
    features = type(config)._get_standalone_cpu_model_runner_unsupported_features(config)
    return [feature for feature in features if feature != "routed-expert auxiliary outputs"]
