"""A vLLM platform that runs the official CUDA wheel on the CPU, with torch in place of its compiled kernels."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform

# A group shares its prompt in whole blocks only, and these kernels are no slower with small ones.
BLOCK_TOKENS = 4


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has no CPU extension to import."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "megarl.runtime.cpu.attention.Backend"

    @classmethod
    def update_block_size_for_backend(cls, config: Any) -> None:
        config.cache_config.block_size = BLOCK_TOKENS

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.scheduler_config.async_scheduling = False
        config.parallel_config.worker_cls = "megarl.runtime.cpu.worker.Worker"
        config.compilation_config.cudagraph_capture_sizes = []
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
