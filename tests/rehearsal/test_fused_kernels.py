"""The Triton kernels that Inductor writes for the fused functions: their results, and their compilation for sm_90.

It writes them for CPU tensors here, so a card may get other tilings of the same loops.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.rehearsal import hopper, process

pytestmark = pytest.mark.slow
kernels = []


def write_triton():
    from megarl.runtime import device

    device.prepare_environment()
    hopper.stub_triton()
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    import megarl.training.trainer_factory  # noqa: F401

    config.cpu_backend, config.compile_threads, config.cpp.vec_isa_ok = "triton", 1, False
    triton_helpers.set_driver_to_cpu = CachingAutotuner.precompile = hopper.returning(None)


def interpret():
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers

    write_triton()
    # NVIDIA's compiled library of mathematical functions, which the interpreter does not have.
    triton_helpers.libdevice = SimpleNamespace(
        rsqrt=lambda x: tl.rsqrt(x),
        exp=lambda x: tl.exp(x),
        log1p=lambda x: tl.log(1 + x),
        isinf=lambda x: tl.abs(x) == float("inf"),
        tanh=lambda x: 2 / (1 + tl.exp(-2 * x)) - 1,
    )


def compile_only():
    import triton
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    write_triton()

    def for_the_card(source, target, options, real=triton.compile):
        kernels.append(real(source, options={"num_warps": options["num_warps"]}))
        return kernels[-1]

    triton.compile = for_the_card
    CachingAutotuner.run = lambda tuner, *args, **kwargs: tuner._precompile_config(tuner.configs[0])


def calls(dtype):
    """Arguments for each fused function: all of megarl's, and those of Megatron's that its models use."""
    import gc

    from megatron.core.fusions import fused_bias_geglu, fused_weighted_squared_relu
    from megatron.core.transformer.attention import Attention

    from megarl.models import (
        all_heads_norm,
        attention_sinks,
        clamped_swiglu,
        mamba,
        packed_attention,
        parts,
        tiled_attention,
    )
    from megarl.runtime.fusing import Fused
    from megarl.training import logprobs

    def values(*shape, trained=False, dtype=dtype):
        return torch.randn(shape, dtype=dtype, requires_grad=trained)

    def by_token():
        return values(9, dtype=torch.float32)

    torch.manual_seed(0)
    rotation, targets = (values(9, 1, 8), values(9, 1, 8)), torch.randint(-5, 30, (9,))
    entropy = by_token(), by_token()
    scores, seen = values(2, 9, 3, 16, dtype=torch.float32), torch.tensor([[2], [5]]) + torch.arange(9)[:, None, None]
    log_sums = values(4, 9, dtype=torch.float32)
    ours = {
        parts._offset_norm: (values(9, 48, trained=True), values(48, trained=True), 1e-6),
        all_heads_norm.mean_square: (values(9, 48, trained=True),),
        all_heads_norm.normalized: (
            values(9, 48, trained=True),
            by_token()[:, None] ** 2,
            values(48, trained=True),
            1e-6,
        ),
        packed_attention.rotate_queries: (values(9, 4, 16, trained=True), *rotation),
        packed_attention.pair_keys: (values(9, 2, 16, trained=True), values(9, 2, 16, trained=True), *rotation),
        tiled_attention.probabilities: (scores[0], seen, 0.7, dtype),
        tiled_attention.score_gradients: (*scores, seen, 0.7, dtype),
        attention_sinks.with_sinks: (values(9, 4, 16), log_sums, values(4)),
        attention_sinks.sinks_gradient: (values(9, 4, 16), values(9, 4, 16), log_sums, values(4)),
        clamped_swiglu.clamped_swiglu: (6 * values(9, 32), by_token()[:, None]),
        clamped_swiglu.clamped_swiglu_back: (values(9, 16) / 9, 6 * values(9, 32), by_token()[:, None]),
        mamba.scaled: (values(9, 4, 16, trained=True), values(9, 4, trained=True, dtype=torch.float32)),
        mamba.with_skip: (*(values(9, 4, 16, trained=True) for _ in range(2)), values(4, trained=True)),
        mamba.gated_norm: (*(values(9, 2, 32, trained=True) for _ in range(2)), values(2, 32, trained=True), 1e-5),
        logprobs._summarize: (values(9, 21), targets, 0.7, True),
        logprobs._gradient: (values(9, 21), 0.7, by_token() + 4, targets, by_token(), entropy, 0.7, dtype),
    }
    assert set(ours) == {found for found in gc.get_objects() if type(found) is Fused}, "give each its arguments here"
    megatrons = {
        fused_bias_geglu.geglu: (values(9, 1, 32),),
        fused_bias_geglu.geglu_back: (values(9, 1, 16), values(9, 1, 32)),
        fused_weighted_squared_relu.squared_relu: (values(9, 1, 32, trained=True),),
        fused_weighted_squared_relu.weighted_squared_relu: (values(9, 32), by_token()[:, None]),
        fused_weighted_squared_relu.weighted_squared_relu_back: (values(9, 32), values(9, 32), by_token()[:, None]),
        Attention._apply_output_gate: (None, values(9, 1, 32, trained=True), values(9, 2, 16, trained=True)),
    }
    capped = [(logprobs._summarize, (values(9, 21), targets, 0.7, False, 1.5))]
    capped.append((logprobs._gradient, (*ours[logprobs._gradient], 1.5)))
    unturned = (packed_attention.pair_keys, (*ours[packed_attention.pair_keys][:2], values(9, 1, 0), values(9, 1, 0)))
    return [(fused.compiled, fused.function, args) for fused, args in (*ours.items(), *capped, unturned)] + [
        (compiled, compiled.__wrapped__, args) for compiled, args in megatrons.items()
    ]


def outputs_and_gradients(function, args):
    args = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
    outputs, trained = function(*args), [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
    if not trained:
        return outputs
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs.dtype)
    return outputs, torch.autograd.grad(outputs, trained, weights)


def compare_with_plain():
    for compiled, plain, args in calls(torch.float32):
        torch.testing.assert_close(outputs_and_gradients(compiled, args), outputs_and_gradients(plain, args))


def compile_each():
    for compiled, plain, args in calls(torch.bfloat16):
        kernels.clear()
        outputs_and_gradients(compiled, args)
        assert kernels and all(".target sm_90" in kernel.asm["ptx"] and kernel.asm["cubin"] for kernel in kernels), (
            plain
        )


def test_each_matches_its_plain_form_under_the_interpreter(tmp_path):
    with process.node(tmp_path, interpret, TRITON_INTERPRET="1") as run:
        run(compare_with_plain)


def test_each_compiles_for_hopper(tmp_path):
    with process.node(tmp_path, compile_only) as run:
        run(compile_each)
