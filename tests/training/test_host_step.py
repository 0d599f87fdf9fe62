"""The host optimizer's step runs beside the next forward pass, and nothing reads what it has not finished."""

import threading
import time
from collections import Counter

import pytest
import torch

from tests.support.learn import build, learn, make_samples, packed
from tests.support.offline_runs import assert_matches_the_oracle, offline_job
from tests.support.ranks import on_ranks
from tests.support.runs import Run, assert_identical
from tests.training.test_gradients import slow_unless


def slow_down_the_step():
    """On a rank. Whatever failed to wait would then see old weights. DDP gets several buckets too."""
    from megatron.core.distributed import DistributedDataParallelConfig

    from megarl.training import adam, optimizer

    step_slice = adam.HostAdam._step_slice
    adam.HostAdam._step_slice = lambda *args: (time.sleep(0.005), step_slice(*args))
    optimizer.DistributedDataParallelConfig = lambda **given: DistributedDataParallelConfig(bucket_size=9000, **given)


CASES = [
    (2, "qwen3_moe", {"ep": 2, "recompute": "on"}),
    (4, "llama", {"pp": 2, "virtual_stages": 2, "algo": "ppo", "weight_offload": "all", "dtype": "bfloat16"}),
    (1, "qwen3_5", {}),
    (2, "deepseek_v3", {"tp": 2, "recompute": "on", "recompute_layers": 2}),
    (2, "qwen2", {"lora_rank": 4, "kl_coef": 0.1}),
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the two Adam kernels round differently")
@pytest.mark.parametrize(("size", "family", "layout"), slow_unless(CASES[:1], CASES))
def test_several_updates_a_step_equal_those_on_the_device(model, size, family, layout):
    settings = {"model": model(family), "lr": 1e-2, "updates_per_step": 2, "micro_batch_tokens": 30} | layout
    steps = [make_samples(0), make_samples(1)]
    wanted = learn(size, steps, prepare=slow_down_the_step, **settings)  # the buckets decide how the norm rounds
    got = learn(size, steps, prepare=slow_down_the_step, optimizer_offload="on", **settings)
    for key in wanted.keys() - {"metrics", ("policy", "outputs"), ("critic", "outputs")}:
        assert_identical(got[key], wanted[key])


def summed(batch, logprobs, entropy):
    return logprobs.sum(), None


def test_the_first_layer_runs_before_the_last_is_stepped(model):
    settings = {"model": model(), "optimizer_offload": "on"}

    def on_rank():
        from megarl.training.adam import HostAdam

        policy = build(settings).policy
        first, *_, last = policy.model.chunks[0].decoder.layers
        batches = packed(policy, make_samples())
        policy.forward_backward_packed(batches, summed)
        has_run = threading.Event()
        step_slice = HostAdam._step_slice
        waits = Counter()

        def held_back(adam, index, *rest):
            if any(adam.slices[index][0].parameter is weight for weight in last.parameters()):
                waits[has_run.wait(20)] += 1
            step_slice(adam, index, *rest)

        HostAdam._step_slice = held_back
        first.register_forward_hook(lambda *_: has_run.set())
        policy.begin_optim_step(1e-2)
        policy.forward_backward_packed(batches, summed)
        return set(waits)

    assert on_ranks(1, on_rank) == [{True}]


def test_a_step_that_failed_is_neither_used_nor_saved(model):
    settings = {"model": model(), "optimizer_offload": "on"}

    def on_rank():
        from megarl.training.adam import HostAdam

        def fail(*_):
            raise ZeroDivisionError

        policy = build(settings).policy
        batches = packed(policy, make_samples())
        policy.forward_backward_packed(batches, summed)
        HostAdam._step_slice = fail
        policy.begin_optim_step(1e-2)
        for reader in (lambda: list(policy.optimizer.slabs("master")), lambda: policy.forward_packed(batches)) * 2:
            with pytest.raises(ZeroDivisionError):
                reader()

    on_ranks(1, on_rank)


def test_a_supervised_run_saves_evaluates_and_exports_whole_steps(tmp_path, model):
    settings = offline_job(tmp_path, "sft", model(), steps=5, optimizer_offload="on", pp=2, grad_clip=0.1)
    run = Run(2, settings | {"save_every": 2, "keep_checkpoints": 5}, before=slow_down_the_step)
    assert_matches_the_oracle(run)
    shorter = Run(2, settings | {"steps": 2, "out": str(tmp_path / "shorter"), "eval_data": settings["data"]})
    assert_identical(run.stored(2), shorter.stored(2))
