"""Whole steps with dynamo on: no fused function may reach the recompile limit, after which it would run unfused."""

import os
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.rehearsal import hopper, process, training
from tests.support import oracle
from tests.support.learn import make_samples
from tests.training.test_gradients import SAMPLES, compare

compiles = Counter()


def counting(graph, inputs):
    """A backend that runs the graph as it is. Dynamo's guards decide how often a function is compiled."""
    compiles[torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code.co_name] += 1
    return graph


def turn_dynamo_on():
    from megarl.runtime import device, fusing

    device.prepare_environment()
    torch.compile = partial(torch.compile, backend=counting)
    from megatron.core.models.hybrid import hybrid_model  # noqa: F401  (jit_fuser decorates as it is imported)

    training.start()
    hopper.make_stubs_distinct()
    torch.cuda.Event = type("Event", (torch.cuda.Event,), {})
    del os.environ["TORCHDYNAMO_DISABLE"]
    torch._dynamo.config.disable = False
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    from megarl.models import parts

    parts.device = fusing.device = SimpleNamespace(is_gpu=hopper.returning(True), current=device.current)
    training.finish_imports()


@pytest.fixture(scope="module")
def with_dynamo(tmp_path_factory):
    with process.node(tmp_path_factory.mktemp("node"), turn_dynamo_on) as run:
        yield run


def count_compiles(steps, settings):
    outcome = training.learn_here(steps, **settings)
    assert not torch._dynamo.utils.counters["graph_break"]
    return outcome, compiles


def test_gemma_with_a_reference_and_recompute(with_dynamo, model):
    settings = {"model": model("gemma3"), "kl_coef": 0.1, "recompute": "on", "micro_batch_tokens": 24}
    outcome, counts = with_dynamo(count_compiles, [SAMPLES], settings)
    assert {"_offset_norm", "rotate_queries", "pair_keys", "_summarize", "_gradient", "geglu"} <= counts.keys()
    compare(outcome, oracle.Oracle(*(oracle.load(model("gemma3")), None, oracle.load(model("gemma3"))), kl_coef=0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gemma3", "qwen3_5_moe", "deepseek_v3", "minimax_m2", "nemotron_h", "gpt_oss", "gemma4"]
)
def test_a_job_with_every_role_stays_far_from_the_limit(with_dynamo, model, family):
    """The teacher has other sizes. Each step has new lengths, which must not compile again and again."""
    from megarl.runtime.fusing import RECOMPILE_LIMIT

    teacher = model(family, hidden_size=64, intermediate_size=80, num_attention_heads=16, num_key_value_heads=16)
    settings = {"model": model(family), "teacher_model": teacher, "algo": "ppo", "kl_coef": 0.1, "entropy_coef": 0.1}
    settings |= {
        "recompute": "on",
        "recompute_layers": 2,
        "micro_batch_tokens": 24,
        "temperature": 0.7,
        "reward": "math",
    }
    _, counts = with_dynamo(count_compiles, [make_samples(seed) for seed in range(3)], settings)
    assert 0 < max(counts.values()) <= RECOMPILE_LIMIT / 2, counts
