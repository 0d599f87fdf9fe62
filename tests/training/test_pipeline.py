"""Micro-batches keep their own lengths between stages."""

from unittest import mock

import pytest
import torch.distributed as dist

from tests.support import oracle
from tests.support.learn import build, learn, make_samples, take_step
from tests.support.ranks import on_ranks
from tests.training.test_gradients import compare, slow_unless

LAYOUTS = [
    (3, {"pp": 3, "virtual_stages": 2}),
    (2, {"pp": 2, "virtual_stages": 3}),
    (3, {"pp": 3}),
    (4, {"pp": 2, "cp": 2, "virtual_stages": 2}),
    (4, {"pp": 2, "tp": 2}),
]


@pytest.mark.parametrize(("size", "layout"), slow_unless(LAYOUTS[:1], LAYOUTS))
def test_micro_batches_of_unequal_lengths_are_not_padded(model, size, layout):
    folder = model("llama", num_hidden_layers=6)
    samples = make_samples(groups=7, longest=200)
    outcome = learn(size, [samples], model=folder, micro_batch_tokens=250, kl_coef=0.1, **layout)
    compare(outcome, oracle.Oracle(oracle.load(folder), kl_coef=0.1), samples)
    assert outcome["metrics"][0]["pipeline/padding_share"] < 0.01


@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_stages_send_each_token_once_and_no_shape(model, virtual_stages):
    settings = {"model": model(), "pp": 2, "virtual_stages": virtual_stages, "micro_batch_tokens": 24}

    def on_rank():
        updater = build(settings)
        with mock.patch.object(dist, "isend", wraps=dist.isend) as isend:
            metrics = take_step(updater, make_samples())
        sent = [call.kwargs["tensor"] for call in isend.call_args_list]
        assert all(tensor.is_floating_point() for tensor in sent)
        return [len(tensor) for tensor in sent], metrics

    for lengths, metrics in on_ranks(2, on_rank):
        assert len(set(lengths)) > 1
        passed = sum(lengths) / (2 * virtual_stages - 1)
        assert passed - metrics["tokens/trained"] <= 1  # an empty micro-batch, which fills a round, has one token
        assert metrics["pipeline/padding_share"] == pytest.approx(1 - metrics["tokens/trained"] / passed)


def test_the_padding_that_tensor_parallelism_needs_is_counted(model):
    sample = {"group": 0, "prompt_ids": [1, 2, 3], "response_ids": [4, 5, 6], "reward": 1.0, "logprobs": [-1.0] * 3}
    (metrics,) = learn(2, [[sample]], model=model(), tp=2)["metrics"]
    assert (metrics["tokens/trained"], metrics["pipeline/padding_share"]) == (5, pytest.approx(1 / 6))
