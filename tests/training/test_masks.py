"""Tokens that the policy did not choose are read, and count nowhere."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import oracle
from tests.support.learn import assemble, build, take_step
from tests.support.ranks import on_ranks

TOKEN = st.tuples(st.integers(0, 130), st.integers(0, 1), st.floats(-7, -3))
RESPONSE = st.tuples(st.lists(TOKEN, min_size=1, max_size=9), st.sampled_from([0.0, 0.3, 1.0, -2.0, None]))
GROUPS = st.lists(st.lists(RESPONSE, min_size=2, max_size=3), max_size=2)
# So that every update has something to learn, and a spread to whiten by.
ANCHOR = [([(5, 0, -5), (6, 1, -5), (7, 0, -5), (8, 1, -4)], 1.0), ([(9, 1, -5), (10, 1, -6), (11, 0, -5)], 0.0)]
COMMON = {"lr": 0, "critic_lr": 0, "kl_coef": 0.2, "entropy_coef": 0.05, "tis_cap": 1.5, "max_new_tokens": 16}
COMMON |= {"gamma": 0.8, "gae_lambda": 0.7, "grad_clip": 0}


def rows_of(groups):
    return [
        dict(zip(("response_ids", "loss_mask", "logprobs"), map(list, zip(*tokens, strict=True)), strict=True))
        | {"group": number, "prompt_ids": [number + 3] * (number + 1), "reward": reward}
        for number, group in enumerate([ANCHOR, *groups])
        for tokens, reward in group
    ]


def check(policy, other, scorer, algo, aggregation):
    chosen = COMMON | {"algo": algo, "aggregation": aggregation}
    critic = {"critic_model": scorer} if algo == "ppo" else {}
    reference = oracle.load(other)
    updater = build(
        chosen | critic | {"model": policy, "micro_batch_tokens": 20}, {"reference": oracle.tensors(reference)}
    )
    plain = oracle.Oracle(oracle.load(policy), oracle.load_critic(scorer) if critic else None, reference, **chosen)
    got = {}

    def keep_the_gradient(trainer):
        got[trainer.role.name] = assemble((box, one.cpu().clone()) for box, one in trainer.optimizer.slabs("gradient"))
        trainer.optimizer.clear_gradient()

    updater.callbacks.before_optim_step = keep_the_gradient

    @settings(max_examples=10, derandomize=True, deadline=None, database=None)
    @given(GROUPS)
    def matches(groups):
        metrics = take_step(updater, rows_of(groups))
        replayed = plain.step(rows_of(groups))
        for role, gradient in got.items():
            oracle.assert_close(gradient, plain.gradients[role][-1], 2e-4)
        distances = [d for sample in replayed for d in (sample["ref"] - sample["old"]).tolist()]
        assert math.isclose(metrics["kl"], sum(math.expm1(d) - d for d in distances) / len(distances), rel_tol=1e-3)

    matches()


def test_random_masks_match_a_plain_replay(model):
    policy, other = model(num_hidden_layers=1), model(num_hidden_layers=1, seed=1)
    scorer = model("llama", "SequenceClassification", num_labels=1, num_hidden_layers=1)
    cases = [("grpo", "token_mean"), ("gspo", "sequence_mean"), ("rloo", "sequence_sum"), ("dr_grpo", "constant")]
    cases += [("ppo", "token_mean"), ("ppo", "sequence_mean"), ("reinforce_pp", "token_mean")]
    on_ranks(1, lambda: [check(policy, other, scorer, *case) for case in cases])
