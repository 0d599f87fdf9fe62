"""vLLM's CPU worker with torch kernels and a real sleep. The platform names it, so vLLM imports it."""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from megarl.runtime.cpu import kernels
from megarl.runtime.cpu.megatron import redirect_streams

# Finite, because attention multiplies masked cache entries by zero.
CACHE_POISON = 1e4

for _name in dir(kernels):
    if "cpu" in _name:
        setattr(_cpu_ops, _name, getattr(kernels, _name))
cpu_moe.cpu_fused_moe = kernels.cpu_fused_moe
# The bridge writes into plain weights, so nothing may repack them or ask for the packed kernels' alignment.
cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda *args: None
cpu_moe.CPUUnquantizedExperts.output_alignment = 1
layer_utils.check_cpu_sgl_kernel = lambda *args: False
topk_topp_sampler.HAS_TRITON = False  # vLLM takes an empty CUDA_VISIBLE_DEVICES to mean that a GPU will come
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch  # chosen on ARM
torch.ops._C.init_cpu_memory_env = lambda *args: None  # type: ignore[attr-defined]
redirect_streams()


class Worker(CPUWorker):
    """Sleep frees memory and waking poisons it, so a wrong order of hand-over fails here as on a GPU."""

    def init_device(self) -> None:
        self._sizes: dict[str, list[tuple[Any, int]]] = {}  # of what is asleep
        set_num_threads = torch.set_num_threads
        super().init_device()
        torch.set_num_threads = set_num_threads  # vLLM disables it for its own thread binding, which is not used

    def _tensors(self, tag: str) -> list[torch.Tensor]:
        runner = self.model_runner
        return list(runner.model.parameters() if tag == "weights" else runner.kv_caches)

    def sleep(self, level: int = 2) -> None:
        if level != 2:
            raise ValueError("megarl's CPU platform only has sleep level 2, which discards the weights")
        for tag in {"weights", "kv_cache"} - self._sizes.keys():
            self._sizes[tag] = [(t.untyped_storage(), t.untyped_storage().nbytes()) for t in self._tensors(tag)]
            for storage, _ in self._sizes[tag]:
                storage.resize_(0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in tags or list(self._sizes):
            for storage, size in self._sizes.pop(tag):
                if not storage.nbytes():
                    storage.resize_(size)
            for tensor in self._tensors(tag):
                tensor.data.fill_(torch.nan if tag == "weights" else CACHE_POISON)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if self._sizes:
            raise RuntimeError(f"the engine ran while its {' and '.join(self._sizes)} slept")
        return super().execute_model(*args, **kwargs)
