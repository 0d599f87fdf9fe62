"""The grouped experts and their dispatch, against a loop over tokens."""

import pytest
import torch
import torch.nn.functional as F

from megarl.planning.kernel_launches import count
from tests.planning.test_planner import rehearsal
from tests.support.learn import build, make_samples, packed
from tests.support.ranks import CONTEXT, on_ranks, rank_group

EXPERTS = 6


def inputs(rank, crowded):
    """With `crowded`, every token chooses among the first half of the experts, so the other rank gets no row."""
    generator = torch.Generator().manual_seed(rank)
    tokens, weights = torch.randn(5, 7, generator=generator), torch.rand(5, 3, generator=generator)
    experts = torch.rand(5, EXPERTS // (1 + crowded), generator=generator).argsort()[:, :3]
    return tokens.requires_grad_(), experts, weights.requires_grad_()


def stacked():
    return torch.randn(EXPERTS, 7, 7, generator=torch.Generator().manual_seed(9)).requires_grad_()


def test_odd_widths_and_a_rank_without_rows():
    def on_rank():
        import torch.distributed as dist

        from megarl.models.grouped_linear import grouped_linear
        from megarl.models.token_dispatcher import through_experts
        from megarl.runtime import device

        rank, alone, found = dist.get_rank(), dist.new_subgroups(1)[0], []
        for crowded in (False, True):
            (tokens, experts, weights), matrices = inputs(rank, crowded), stacked()
            *moved, own = (x.to(device.current()) for x in (tokens, experts, weights, matrices.chunk(2)[rank]))

            def compute(rows, row_weights, ends, own=own):
                assert not len(rows) or ends.diff(prepend=ends.new_zeros(1)).all()
                return grouped_linear(rows, own, ends) * row_weights

            output = through_experts(*moved, EXPERTS, compute, alone, dist.group.WORLD)
            output.square().sum().backward()
            rank_group().all_reduce(matrices.grad)
            found.append([output.detach().cpu(), tokens.grad, weights.grad, matrices.grad])
        return found

    for rank, found in enumerate(on_ranks(2, on_rank)):
        for crowded, got in enumerate(found):
            matrices, wanted = stacked(), []
            for tokens, experts, weights in (inputs(0, crowded), inputs(1, crowded)):
                rows = zip(tokens, experts, weights, strict=True)
                output = torch.stack([w @ torch.stack([F.linear(x, matrices[e]) for e in es]) for x, es, w in rows])
                output.square().sum().backward()
                wanted.append([output.detach(), tokens.grad, weights.grad])
            torch.testing.assert_close(got, [*wanted[rank], matrices.grad], atol=1e-3, rtol=1e-5)


def test_a_pass_with_gradients_gives_the_bits_of_one_without(model):
    """GSPO clips at 3e-4, which is less than bfloat16's rounding."""
    folder = model("qwen3_moe", num_experts=64, num_experts_per_tok=8, norm_topk_prob=True)

    def on_rank():
        policy, weights = build({"model": folder, "dtype": "bfloat16"}).policy, []
        (batch,) = packed(policy, make_samples(groups=8))
        for router in policy.model.routers():
            router.register_forward_hook(lambda *call: weights.append(call[-1][0].detach()))
        old = torch.cat(list(policy.forward_packed([batch]).values()))
        (new,) = policy.forward_backward_packed([batch], lambda _, logprobs, __: (logprobs.sum(), logprobs.detach()))
        return old, new.cpu(), torch.stack(weights).cpu().chunk(2)

    ((old, new, weights),) = on_ranks(1, on_rank)
    assert torch.equal(old, new) and torch.equal(*weights)


@pytest.mark.parametrize(("ranks", "layout", "waits"), [(2, {"tp": 2}, 0), (4, {"tp": 2, "ep": 2}, 1)])
def test_launches_do_not_grow_with_the_experts_and_none_adds_atomically(model, ranks, layout, waits):
    def counted(experts):
        folder = model("qwen3_moe", num_experts=experts, num_hidden_layers=1)
        job = rehearsal(lambda *_, **__: folder, ranks, dtype="bfloat16", samples_per_prompt=2, **layout)
        with CONTEXT.Pool(1) as pool:
            return pool.apply(count, (*job, 0))

    few, many = counted(4), counted(32)
    assert few == many and few["kernels"]["_grouped_mm"] == 6 and sum(few["waits"].values()) == waits
    assert few["kernels"]["_embedding_bag_forward_only"] == 2
