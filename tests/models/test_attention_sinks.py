"""Attention sinks on the branch that a GPU takes, with torch's flash kernels for the CPU in place of its CUDA ones."""

from types import SimpleNamespace

import pytest
import torch

from megarl.models.attention_sinks import FlashArguments, FlashWithSinks
from tests.support import learn, oracle
from tests.training.test_gradients import SAMPLES, compare

aten = torch.ops.aten


def dense(query, key, value, starts, key_starts, is_causal, left, right):
    """The packed call's tensors as one batch, with a mask in which a segment's queries line up with its last keys."""
    rows, cols = torch.arange(len(query)), torch.arange(len(key))
    segment = torch.bucketize(rows, starts[1:], right=True)
    back = (rows - starts[segment + 1] + key_starts[segment + 1])[:, None] - cols
    left, right = (len(key) if side < 0 else side for side in (left, 0 if is_causal else right))
    seen = (
        (cols >= key_starts[segment, None]) & (cols < key_starts[segment + 1, None]) & (-right <= back) & (back <= left)
    )
    return [x.transpose(0, 1)[None] for x in (query, key, value)], torch.where(seen, 0.0, -torch.inf)


def forward(q, k, v, starts, key_starts, max_q, max_k, dropout, is_causal, debug, *, scale=None, **window):
    inputs, mask = dense(
        q, k, v, starts, key_starts, is_causal, window["window_size_left"], window["window_size_right"]
    )
    out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask, scale=scale)
    return out[0].transpose(0, 1).contiguous(), log_sum[0].contiguous(), *torch.empty(3, 0)


def backward(
    d_out, q, k, v, out, log_sum, starts, key_starts, max_q, max_k, dropout, is_causal, *_, scale=None, **window
):
    assert log_sum.is_contiguous() and log_sum.dtype == torch.float32  # the CUDA kernel takes only its address
    inputs, mask = dense(
        q, k, v, starts, key_starts, is_causal, window["window_size_left"], window["window_size_right"]
    )
    d_out, out = (x.transpose(0, 1)[None] for x in (d_out, out))
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        d_out, *inputs, out, log_sum[None], 0.0, False, attn_mask=mask, scale=scale
    )
    return tuple(gradient[0].transpose(0, 1).contiguous() for gradient in gradients)


def on_the_flash_branch(function):
    from megarl.models import packed_attention

    packed_attention.segment_by_segment = packed_attention.flash
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_flash_attention_forward", forward, "CPU")
    kernels.impl("_flash_attention_backward", backward, "CPU")
    return function()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, {"cp": 2}), pytest.param(8, {"tp": 4, "rollout_tp": 2, "cp": 2, "recompute": "on"}, marks=pytest.mark.slow)],
)
def test_gradients_with_shared_prompts_and_windows(model, monkeypatch, ranks, layout):
    on_ranks = learn.on_ranks
    monkeypatch.setattr(learn, "on_ranks", lambda size, run: on_ranks(size, lambda: on_the_flash_branch(run)))
    outcome = learn.learn(ranks, [SAMPLES], model=model("gpt_oss"), **layout)
    compare(outcome, oracle.Oracle(oracle.load(model("gpt_oss"))))


def test_backward_keeps_one_output_and_nothing_that_grows_faster_than_the_length():
    def kept_bytes(tokens):
        query, key = (torch.empty(tokens, heads, 64, device="meta", dtype=torch.bfloat16) for heads in (8, 1))
        starts, sinks = torch.empty(2, device="meta", dtype=torch.int32), query.new_empty(8).requires_grad_()
        output = FlashWithSinks.apply(
            query, key, key, sinks, FlashArguments((starts, starts, tokens, tokens), None, (-1, 0))
        )
        return sum(tensor.nbytes for tensor in output.grad_fn.saved_tensors)

    queries_and_output, keys_and_values, log_sums = 2 * 8 * 64 * 2, 2 * 64 * 2, 8 * 4
    assert kept_bytes(1 << 17) - kept_bytes(1 << 16) == (queries_and_output + keys_and_values + log_sums) << 16


def test_without_flash_attention_backward_keeps_no_scores_beside_the_shared_mask():
    from megarl.models.packed_attention import Segments, segment_by_segment

    query, key = (torch.randn(512, heads, 8, requires_grad=True) for heads in (8, 4))
    segments = Segments(query_lengths=[512], key_lengths=[512])
    block = SimpleNamespace(window=None, scale=None)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        segment_by_segment(query, key, key, segments, block, torch.randn(8, requires_grad=True))
    (mask,) = segments.masks.values()
    assert max(tensor.numel() for tensor in kept if tensor.data_ptr() != mask.data_ptr()) <= 2 * query.numel()
