"""vLLM's CPU worker with torch kernels and a real sleep. The platform names it, so vLLM imports it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from vllm import _cpu_ops
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.kernels.linear.scaled_mm.pytorch import ChannelWiseTorchFP8ScaledMMLinearKernel
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.minimax_rms_norm import rms_norm_tp
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu import block_table
from vllm.v1.worker.cpu_worker import CPUWorker

from megarl.runtime.cpu import delta_net, fp8, kernels, linear, mamba
from megarl.runtime.cpu.megatron import redirect_streams

# In every byte, this gives about 1e4. It is finite, because attention multiplies masked cache entries by zero.
CACHE_POISON = 0x46


def _suppressing_not_implemented(owner: Any, method: Callable[[Any], None]) -> None:
    with suppress(NotImplementedError):
        method(owner)


for _name in dir(kernels):
    if "cpu" in _name:
        setattr(_cpu_ops, _name, getattr(kernels, _name))
cpu_moe.CPUUnquantizedExperts.apply = kernels.apply_experts
ChannelWiseTorchFP8ScaledMMLinearKernel.apply_scaled_mm = fp8.scaled_mm
gdn_attention.cpu_gdn_attention_core = delta_net.core
mamba.install()
# The bridge writes into plain weights, so nothing may repack them or ask for the packed kernels' alignment.
cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda *args: None
cpu_moe.CPUUnquantizedExperts.output_alignment = 1
cpu_moe.CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
cpu_moe.CPUUnquantizedExperts._supports_activation = staticmethod(lambda kind: kind.value in kernels.ACTIVATIONS)
# Its last check refuses experts without a gate on a CPU, for the sake of the compiled kernels.
FusedMoEConfig.__post_init__ = partialmethod(_suppressing_not_implemented, FusedMoEConfig.__post_init__)
vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)
block_table.PAD_SLOT_ID = 0  # a dummy batch writes to vLLM's unused first block, since torch would not skip -1
layer_utils.check_cpu_sgl_kernel = lambda *args: False
layer_utils.cpu_unquantized_gemm = linear.linear
topk_topp_sampler.HAS_TRITON = False  # vLLM takes an empty CUDA_VISIBLE_DEVICES to mean that a GPU will come
rms_norm_tp.HAS_TRITON = False
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch  # chosen on ARM
torch.ops._C.init_cpu_memory_env = lambda *args: None  # type: ignore[attr-defined]
redirect_streams()


class _InFlight(AsyncModelRunnerOutput):
    """A step's output that has not been collected.

    As on a GPU (v1/worker/gpu/async_utils.py), a step's experts are stored only when its output is collected.
    """

    def __init__(self, output: Any, experts: Any) -> None:
        self.output = output
        self.experts = experts

    def get_output(self) -> Any:
        self.output.aux_output_connector_output = self.experts.process_output()
        return self.output

    def get_kv_connector_output(self) -> Any:
        return self.output.kv_connector_output


class Worker(CPUWorker):
    """vLLM's CPU worker, with sleep mode.

    Sleep frees memory and waking poisons it, so a wrong order of hand-over fails here as on a GPU.
    """

    def init_device(self) -> None:
        self._sizes: dict[str, list[tuple[Any, int]]] = {}  # of what is asleep
        self._experts: Any = None
        set_num_threads = torch.set_num_threads
        super().init_device()
        torch.set_num_threads = set_num_threads  # vLLM disables it for its own thread binding, which is not used

    def _tensors(self, tag: str) -> list[torch.Tensor]:
        runner = self.model_runner
        return list(runner.model.parameters()) if tag == "weights" else tree_leaves(runner.kv_caches)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """Sets up the cache, and vLLM's connector that reports routed experts, as its GPU runner does."""
        super().initialize_from_config(kv_cache_config)
        if self.vllm_config.aux_output_config.enabled:
            self._experts = get_aux_output_connector(self.model_runner.model, self.vllm_config)
            self._experts.initialize_output_storage(kv_cache_config)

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
                    if tag == "kv_cache":  # by storage, since the layers share one
                        torch.empty(0, dtype=torch.uint8).set_(storage).fill_(CACHE_POISON)
            for tensor in self._tensors(tag) if tag == "weights" else ():
                tensor.data.fill_(torch.nan)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._sizes:
            raise RuntimeError(f"the engine ran while its {' and '.join(self._sizes)} slept")
        if self._experts:
            self._experts.begin_step(scheduler_output.aux_output_connector_metadata)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.model_runner.execute_model_state
        pending = self._experts.prepare_output(state.input_batch) if self._experts and state else None
        output = super().sample_tokens(grammar_output)
        if not pending:
            return output
        # The CPU runner writes the next step's figures into these same arrays.
        pending.token_starts = pending.token_starts.copy()
        pending.query_start_loc = pending.query_start_loc.copy()
        sampled = np.array([len(ids) for ids in output.sampled_token_ids])
        pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
        return _InFlight(output, pending)

    def shutdown(self) -> None:
        if getattr(self, "_experts", None):
            self._experts.close()
        super().shutdown()
