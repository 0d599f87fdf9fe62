"""Tensor-parallel collectives run beside the products, and change no result."""

import itertools
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

from tests.support import oracle
from tests.support.learn import learn
from tests.support.ranks import on_ranks
from tests.training.test_gradients import SAMPLES, compare, slow_unless


def cut_small_activations():
    """On a rank. The tiny models' micro-batches of 2 to 30 tokens then have 1, 2 or 4 parts."""
    from megarl.runtime import tp_parts

    tp_parts.PART_ELEMENTS = 200


CASES = [
    (2, "qwen2", {"tp": 2}),
    (4, "qwen3", {"tp": 2, "pp": 2, "recompute": "on"}),
    (4, "gemma3", {"tp": 4}),
    (4, "deepseek_v3", {"tp": 2, "cp": 2, "ep": 2}),
    (4, "qwen3_5", {"tp": 2}),
    (2, "qwen2", {"tp": 2, "tp_overlap": False}),
]


@pytest.mark.parametrize(("size", "family", "layout"), slow_unless([CASES[1], CASES[-1]], CASES))
def test_a_model_with_its_tokens_in_parts(model, size, family, layout):
    settings = {"model": model(family), "micro_batch_tokens": 30, "kl_coef": 0.1} | layout
    outcome = learn(size, [SAMPLES], prepare=cut_small_activations, **settings)
    compare(outcome, oracle.Oracle(oracle.load(model(family)), kl_coef=0.1))


def test_an_adapter_on_one_layer_of_an_mlp(model):
    targets = ["q_proj", "o_proj", "up_proj"]
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=3, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    folder = model("qwen2", intermediate_size=32)  # narrow enough to be put back in order
    adapted = peft.get_peft_model(oracle.load(folder), lora)
    adapters = {"policy": {key: value for key, value in oracle.tensors(adapted).items() if "lora" in key}}
    settings = {"lora_rank": 3, "lora_alpha": 3, "lora_targets": targets, "tp": 2}
    compare(learn(2, [SAMPLES], adapters, cut_small_activations, model=folder, **settings), oracle.Oracle(adapted))


def test_two_layers_match_dense_ones_however_they_are_cut():
    def on_rank():
        from megarl.models.tp_overlap import Cut, _ColumnProduct, _RowProduct

        rank = dist.get_rank()
        for parts, reorders, trains in itertools.product((1, 2, 4), (False, True), (False, True)):
            torch.manual_seed(parts)
            x, first, last, factors = whole = [torch.randn(shape) for shape in ((24, 5), (6, 5), (5, 6), (24, 5))]
            for tensor in whole:
                tensor.requires_grad_()
            # A sum over earlier tokens minds their order.
            between = (lambda rows: rows.cumsum(0)) if reorders else torch.tanh
            wanted = between(x @ first.T) @ last.T
            (wanted * factors).sum().backward()

            own = x.detach().chunk(3)[rank].requires_grad_()
            shards = [weight.detach().chunk(3, dim)[rank].clone() for dim, weight in enumerate((first, last))]
            for shard in shards:
                shard.requires_grad_(trains).main_grad = torch.zeros_like(shard)
            cut = Cut(dist.group.WORLD, parts, reorders)
            got = _RowProduct.apply(between(_ColumnProduct.apply(own, shards[0], cut)), shards[1], cut)
            got.backward(factors.detach().chunk(3)[rank])
            pairs = [(got, wanted.chunk(3)[rank]), (own.grad, x.grad.chunk(3)[rank])]
            for dim, weight in enumerate((first, last)):
                pairs.append((shards[dim].main_grad, trains * weight.grad.chunk(3, dim)[rank]))
            torch.testing.assert_close(*zip(*pairs, strict=True), atol=1e-3, rtol=1e-4)

    on_ranks(3, on_rank)


def test_one_collective_is_under_way_during_all_products_but_one():
    def on_rank():
        from megarl.models.tp_overlap import Cut

        events = []

        def noted(name, function):
            def call(*args, **kwargs):
                events.append(name)
                result = function(*args, **kwargs)
                return result if name == "multiply" else mock.Mock(wait=noted("wait", result.wait))

            return (lambda: (events.append(name), function())) if name == "wait" else call

        cut = Cut(dist.group.WORLD, 4, reorders=False)
        with (
            mock.patch.object(torch, "mm", noted("multiply", torch.mm)),
            mock.patch.object(dist, "all_gather_single", noted("gather", dist.all_gather_single)),
            mock.patch.object(dist, "reduce_scatter_single", noted("scatter", dist.reduce_scatter_single)),
        ):
            cut.multiply_and_scatter(cut.gather_and_multiply(torch.ones(8, 3), torch.ones(3, 3))[1], torch.ones(3, 3))
        return events

    gathering = ["gather", *["wait", "gather", "multiply"] * 3, "wait", "multiply"]
    assert on_ranks(2, on_rank) == [gathering + ["multiply", "scatter"] * 4 + ["wait"] * 4] * 2
