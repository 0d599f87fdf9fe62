"""One block of 128 experts, 8 a token, forward and backward: megarl's, Megatron's loop, and Transformers' own."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.runtime import device, world

EXPERTS, PER_TOKEN, ROUNDS = 128, 8, 5


class Operations(TorchDispatchMode):
    """Counts the operations that would each launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view and "empty" not in op.__name__
        return op(*args, **(kwargs or {}))


def shape(hidden: int, width: int, experts: int) -> Any:
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": experts, "vocab_size": 64}
    return transformers.Qwen3MoeConfig(
        num_hidden_layers=1, num_experts_per_tok=PER_TOKEN, norm_topk_prob=True, num_attention_heads=4, **sizes
    )


def megatron_block(config: Any, dtype: torch.dtype, grouped: bool) -> tuple[Any, Callable[[torch.Tensor], Any]]:
    """Without `grouped`, Megatron's own layer, whose experts run one at a time unless Transformer Engine is there."""
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec

    from megarl.config.process_grid import ProcessGrid
    from megarl.families.registry import describe
    from megarl.models.model_shard import ShardedModel

    model = ShardedModel(describe(config, "benchmark"), ProcessGrid(), 0, dtype, trainable=True)
    block = ours = model.chunks[0].decoder.layers[1].mlp
    if not grouped:
        model.config.moe_token_dispatcher_type = "alltoall"
        block = get_moe_module_spec(False, config.num_experts, moe_grouped_gemm=False)(model.config)
        block.router = ours.router
    packed = type("Packed", (), {"routes": None})
    return block, lambda x: block(x[:, None], packed_seq_params=packed)[0]


def transformers_block(config: Any, dtype: torch.dtype, implementation: str) -> tuple[Any, Any]:
    config._experts_implementation = implementation
    block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config).to(device.current(), dtype)
    return block, lambda x: block(x[None])


def dense_block(config: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """The same multiplies, with one expert's weights for every row."""
    block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP(config, config.moe_intermediate_size)
    return block.to(device.current(), dtype), lambda x: block(x.repeat(PER_TOKEN, 1))


def measure(block: Any, forward: Any, x: torch.Tensor) -> dict[str, Any]:
    """Each gradient ends in a float32 buffer, as under Megatron's DDP."""
    for parameter in block.parameters():
        parameter.detach().normal_(std=0.02)
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)

    def step() -> None:
        output = forward(x)
        output.backward(torch.ones_like(output))
        for parameter in block.parameters():
            if parameter.grad is not None:
                parameter.main_grad += parameter.grad
            parameter.grad = None
        device.synchronize()

    seconds = []
    for _ in range(1 + ROUNDS):  # the first is a warm-up
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    with Operations() as operations:
        step()
    return {"seconds": seconds, "launches": operations.count}


def compare(hidden: int, width: int, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
    torch.manual_seed(0)
    x = torch.randn(tokens, hidden, dtype=dtype, device=device.current(), requires_grad=True)
    config = shape(hidden, width, EXPERTS)
    builders = {
        "megarl": lambda: megatron_block(config, dtype, grouped=True),
        "megarl, 16 experts": lambda: megatron_block(shape(hidden, width, 16), dtype, grouped=True),
        "Megatron's loop": lambda: megatron_block(config, dtype, grouped=False),
        "Transformers, grouped_mm": lambda: transformers_block(config, dtype, "grouped_mm"),
        "a dense MLP of the same work": lambda: dense_block(config, dtype),
    }
    return {name: measure(*build(), x) for name, build in builders.items()}


if __name__ == "__main__":
    from megarl.config.process_grid import ProcessGrid

    ranks = world.start()
    device.select()
    device.share_cores(1)
    world.split(ProcessGrid(), ranks.timeout)
    arguments = json.loads(sys.argv[2])
    result = compare(**arguments | {"dtype": getattr(torch, arguments["dtype"])})
    (Path(sys.argv[1]) / "result.json").write_text(json.dumps(result))
