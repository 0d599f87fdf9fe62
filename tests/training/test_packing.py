import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.process_grid import ProcessGrid
from megarl.datum import Datum
from megarl.families.registry import describe, read_config
from megarl.rollout.dispatcher import Submission, balanced_engines
from megarl.training.packing import pack, pairs_per_token
from megarl.training.train_sequence import SequenceSize, TrainSequence
from tests.support import oracle, tiny
from tests.support.learn import make_samples
from tests.support.ranks import ROOT, on_ranks
from tests.support.samples import scored

ARCH = describe(tiny.config("llama"), "tiny")
GROUPS = st.lists(st.tuples(st.integers(1, 60), st.lists(st.integers(1, 50), min_size=1, max_size=30)), max_size=8)


def samples_of(groups):
    sizes = [(group, prompt, length) for group, (prompt, lengths) in enumerate(groups) for length in lengths]
    return [SequenceSize(index, group, b"", *rest) for index, (group, *rest) in enumerate(sizes)]


@given(GROUPS, st.integers(1, 300), st.integers(1, 5), st.integers(1, 3), st.integers(1, 2))
def test_each_sample_once_within_the_budget(groups, budget, dp, pp, virtual):
    samples = samples_of(groups)
    shares = pack(samples, budget, ProcessGrid(pp=pp, dp=dp, virtual_stages=virtual), ARCH)
    assert (
        len(shares) == dp
        and len({len(share) for share in shares}) == 1
        and len(shares[0]) % (pp if virtual > 1 else 1) == 0
    )
    batches = [batch for share in shares for batch in share]
    assert Counter(sample for batch in batches for part in batch for sample in part.sequences) == Counter(samples)
    for batch in batches:
        if sum(len(part.sequences) for part in batch) > 1:
            prompts = [part.prompt_tokens for part in batch]
            members = [sample for part in batch for sample in part.sequences]
            assert sum(prompts) + sum(sample.length for sample in members) <= budget
            assert sum(prompts) + sum(sample.prompt_tokens + sample.length for sample in members) <= 8 * budget
        assert all(len({sample.group for sample in part.sequences}) == 1 for part in batch)


def shapes(groups, budget, **grid):
    """[rank][micro-batch] -> the number of samples in each part."""
    packed = pack(samples_of(groups), budget, ProcessGrid(**grid), ARCH)
    return [[sorted(len(part.sequences) for part in batch) for batch in share] for share in packed]


def test_no_more_is_split_than_must_be():
    assert shapes([(10, [5] * 4)] * 3, 90) == [[[4, 4, 4]]]
    assert sorted(shapes([(10, [5] * 4)] * 3, 89)[0]) == [[4], [4, 4]]
    assert shapes([(10, [9, 1, 5, 5])], 20) == [[[2], [2]]]
    assert shapes([(90, [1] * 10)], 100) == [[[5], [5]]], "the copies of the prompt's keys are bounded"


def test_as_few_micro_batches_as_the_budget_and_the_schedule_allow():
    assert shapes([(10, [50])] * 3, 100) == [[[1], [1], [1]]]
    assert shapes([(10, [50])] * 3, 100, pp=2, virtual_stages=2) == [[[1], [1], [1], []]]


def test_only_equal_prompts_share_a_pass():
    data = [
        Datum(np.array([token] * 10 + [own]), np.arange(11) > 9, prompt_length=10)
        for token, own in ((1, 5), (2, 5), (1, 6))
    ]
    digests = [TrainSequence.of(index, datum).prompt_digest(with_routes=True) for index, datum in enumerate(data)]
    [[parts]] = pack(
        [SequenceSize(index, 0, digest, 10, 1) for index, digest in enumerate(digests)], 100, ProcessGrid(), ARCH
    )
    assert sorted([sequence.index for sequence in part.sequences] for part in parts) == [[0, 2], [1]]


@given(GROUPS, st.integers(1, 300), st.integers(1, 5))
def test_a_whole_group_stays_in_one_micro_batch(groups, budget, dp):
    sizes = [replace(size, prompt_digest=bytes(size.index % 2)) for size in samples_of(groups)]
    batches = [batch for share in pack(sizes, budget, ProcessGrid(dp=dp), ARCH, whole_groups=True) for batch in share]
    assert Counter(size for batch in batches for part in batch for size in part.sequences) == Counter(sizes)
    assert sum(len({part.sequences[0].group for part in batch}) for batch in batches) == len(groups)


def test_every_rank_and_stage_gets_work():
    assert shapes([(10, [5] * 6)], 1000, dp=3) == [[[2]]] * 3
    assert shapes([(10, [5] * 2)] * 8, 1000, pp=2) == [[[2, 2]] * 4]


def test_attention_counts_in_the_balance():
    """One long sample has the tokens of ten short ones, and costs more than twice as much."""
    assert pairs_per_token(ARCH) == (2 * 48 * (8 + 2) * 16 + 3 * 48 * 64) / (2 * 8 * 16)
    assert sorted(shapes([(1, [999])] + [(1, [99])] * 20, 10**6, dp=2)) == [[[1]], [[1] * 20]]
    assert sorted(shapes([(1, [99])] * 20 + [(999, [1])], 10**6, dp=2)) == [[[1]], [[1] * 20]]


def test_ranks_get_equal_work():
    rng = random.Random(0)
    samples = samples_of(
        [(rng.randint(20, 200), [int(rng.paretovariate(2) * 60) for _ in range(8)]) for _ in range(64)]
    )
    costs = [
        sum(b.cost(pairs_per_token(ARCH)) for batch in share for b in batch)
        for share in pack(samples, 4096, ProcessGrid(dp=4), ARCH)
    ]
    assert max(costs) < 1.1 * min(costs)


def engines_of(groups, engines):
    requests = [scored(size.group, [0] * size.prompt_tokens).request for size in samples_of(groups)]
    submissions = [Submission(request, print) for request in requests]
    return list(map(balanced_engines(submissions, engines).get, submissions))


@given(GROUPS.filter(bool), st.integers(1, 5))
def test_engines_get_equal_counts(groups, engines):
    counts = list(map(engines_of(groups, engines).count, range(engines)))
    assert sum(counts) == len(samples_of(groups)) and max(counts) - min(counts) <= 1


def test_engines_get_whole_groups_and_a_like_mix_of_prompts():
    assert engines_of([(n, [1, 1]) for n in (50, 1, 51, 2)], 2) == [0, 0, 0, 0, 1, 1, 1, 1]
    assert engines_of([(n, [1, 1]) for n in (1, 2, 50, 51)], 2) == [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("cap", [0.0, 4.0])
def test_sharded_logprobs_in_chunks_match_dense_ones(cap):
    def on_rank():
        from megarl.training import logprobs

        logprobs.cpu.CHUNK_ENTRIES, logprobs.KEPT_LOGITS = 3, 27  # one chunk is kept, and the next computed again
        rank = torch.distributed.get_rank()
        torch.manual_seed(0)
        hidden, weight = (3 * torch.randn(9, 5)).requires_grad_(), torch.randn(12, 5, requires_grad=True)
        targets, factors = torch.tensor([0, 3, 4, 7, 8, 9, 9, 1, 5]), torch.randn(2, 9)
        logits = hidden @ weight[:10].T
        dense = ((cap * (logits / cap).tanh() if cap else logits) / 0.6).log_softmax(-1)
        wanted = torch.stack([dense[range(9), targets], -(dense.exp() * dense).sum(-1)])
        shard, buffer = weight[4 * rank : 4 * rank + 4], torch.zeros(12, 5)
        shard.main_grad = buffer[4 * rank : 4 * rank + 4]
        got = torch.stack(
            logprobs.sharded_logprobs(hidden, shard, targets, 10, 0.6, torch.distributed.group.WORLD, cap)
        )
        sides = [[out.detach(), *torch.autograd.grad((out * factors).sum(), (hidden, weight))] for out in (got, wanted)]
        sides[0][2] = sides[0][2] + buffer
        for gradient in sides[0][1:]:
            torch.distributed.all_reduce(gradient)
        return sides

    for got, wanted in on_ranks(3, on_rank):
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def by_definition(q, k, v, cu_q, cu_k, max_q, max_k, window_size, enable_gqa, scale):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    rows, cols = torch.arange(len(q)), torch.arange(len(k))
    segment = torch.bucketize(rows, cu_q[1:], right=True)
    back = (rows - cu_q[segment + 1] + cu_k[segment + 1])[:, None] - cols
    left, right = (len(k) if side < 0 else side for side in window_size)
    seen = (cols >= cu_k[segment, None]) & (cols < cu_k[segment + 1, None]) & (back >= -right) & (back <= left)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, seen, enable_gqa=enable_gqa, scale=scale
    ).transpose(0, 1)


def use_the_flash_branch():
    from megarl.models import packed_attention as attention

    attention.varlen_attn, attention.segment_by_segment = by_definition, attention.flash


def test_the_arguments_for_flash_attention_describe_the_same_attention(model):
    """Runs the GPU branch with the kernel's documented meaning in its place: offsets, and a lower-right window."""

    def on_rank():
        from tests.support.learn import build, take_step

        use_the_flash_branch()
        return take_step(build({"model": folder}), samples)["grad_norm"]

    folder, samples = model("mistral"), make_samples()
    (plain := oracle.Oracle(oracle.load(folder))).step(samples)
    assert abs(on_ranks(1, on_rank)[0] / plain.norms["policy"][0] - 1) < 1e-5


@pytest.mark.parametrize("name", ["Nemotron-H-8B", "Qwen3-Next-80B-A3B"])
def test_the_states_of_short_answers_count_towards_the_budget(name):
    """Each response keeps a float32 matrix for every head, which is as large as many tokens' activations."""
    arch = describe(read_config(ROOT / "tests/fixtures/shapes" / name), name)
    block = next(block for block in arch.blocks if block.state_bytes(1, 2))
    (batches,) = pack(samples_of([(64, [8] * 8)] * 32), 4096, ProcessGrid(), arch)
    for batch in batches:
        states = sum(1 + len(part.sequences) for part in batch) * block.state_bytes(1, 2)
        assert states + sum(part.tokens for part in batch) * 2 * block.activations(1) <= 4096 * 2 * block.activations(1)
    assert len(batches) <= 8 and len(pack(samples_of([(64, [8] * 8)] * 32), 4096, ProcessGrid(), ARCH)[0]) == 1
