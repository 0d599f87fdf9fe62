"""vLLM's GPU worker without the steps that allocate on the card or launch kernels."""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import cuda_communicator, pynccl, shm_broadcast
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import direct
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from tests.rehearsal.hopper import returning


def only_for_experts(**options):
    """The communicator of spread experts is vLLM's own, since it chooses their all-to-all."""
    return CudaCommunicator(**options) if options["use_all2all"] else SimpleNamespace(all2all_manager=None)


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cuda", 0)
        # These would wait for the other ranks.
        parallel_state._node_count = returning(1)
        parallel_state.in_the_same_node_as = returning([True])
        pynccl.PyNcclCommunicator = returning(None)
        shm_broadcast.MessageQueue.create_from_process_group = returning(None)
        cuda_communicator.CudaCommunicator = only_for_experts
        gpu_worker.init_worker_distributed_environment(self.vllm_config, self.rank, "env://", self.local_rank)
        init_workspace_manager(self.device)

    def load_model(self):
        record = direct.record_checkpoint_layout

        def record_on_meta(model):  # vLLM would pass over tensors that have no memory
            with mock.patch.object(torch.Tensor, "is_meta", False):
                record(model)

        direct.record_checkpoint_layout = record_on_meta
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self.model

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def get_supported_tasks(self):
        return ("generate",)

    extensible_kv_cache_unsupported_reason = initialize_from_config = sleep = wake_up = reset_mm_cache = (
        reset_encoder_cache
    ) = returning(None)
