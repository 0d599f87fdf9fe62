"""Layout changes speed and memory, never the result: every case is compared with one plain Transformers model."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import lora, oracle, tiny
from tests.support.learn import as_samples, build, learn, make_samples, take_step
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, assert_same_change

SAMPLES = make_samples()
# On the CPU, bfloat16 moves the norm by 1% in Qwen3.5 and by at most 0.4% in the others. The rest is for GPU kernels.
BFLOAT16_NORM = 0.05


def compare(outcome, plain, samples=SAMPLES, tolerance=1e-4, norm_tolerance=1e-3):
    """Logits, values, the first update's gradients and norm. Returns the weights from before."""
    models = {"policy": plain.policy} | ({"critic": plain.critic} if plain.critic else {})
    before = {role: oracle.tensors(model) for role, model in models.items()}
    for role, model in models.items():
        with torch.no_grad():
            wanted = torch.cat([oracle.logits(model, sample) for sample in samples])
        got = torch.cat(outcome[role, "outputs"]).view(len(wanted), -1)[:, : wanted.shape[1]]
        assert (got - wanted).norm() <= tolerance * wanted.norm()
    plain.step(samples)
    for role in models:
        oracle.assert_close(outcome[role, "gradient", 0], plain.gradients[role][0], tolerance)
    norms = plain.norms["policy"]
    assert outcome["metrics"][0]["grad_norm"] == pytest.approx(sum(norms) / len(norms), rel=norm_tolerance)
    return before


def slow_unless(quick, cases):
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def crossed(firsts, cases):
    """Every combination. The quick suite takes each case once, with the firsts in turn."""
    quick = [(firsts[number % len(firsts)], *case) for number, case in enumerate(cases)]
    return slow_unless(quick, [(first, *case) for first in firsts for case in cases])


# Every family meets every size of TP, PP and DP, and both budgets. TP 4 is above the 2 KV heads; PP 3 is uneven.
LAYOUTS = [(1, 1, 1), (2, 2, 1), (4, 1, 2), (1, 3, 2)]
COVERING = [(f, *layout, (24, 1000)[(i + j) % 2]) for i, f in enumerate(tiny.DENSE) for j, layout in enumerate(LAYOUTS)]
QUICK = [case for case in COVERING if case[3] == 1 or case[0] == "llama"]  # one family takes six and eight ranks
EVERY_LAYOUT = [
    (tiny.DENSE[(i + i // 4) % 4], *case)
    for i, case in enumerate(itertools.product((1, 2, 4), (1, 2, 3), (1, 2), (24, 1000)))
]


@pytest.mark.parametrize(
    ("family", "tp", "pp", "dp", "budget"), slow_unless(QUICK, dict.fromkeys(COVERING + EVERY_LAYOUT))
)
def test_logits_and_grpo_gradients(model, family, tp, pp, dp, budget):
    settings = {"temperature": 0.7}
    recompute = "on" if budget == 24 else "off"
    outcome = learn(
        tp * pp * dp,
        [SAMPLES],
        model=model(family),
        tp=tp,
        pp=pp,
        micro_batch_tokens=budget,
        recompute=recompute,
        **settings,
    )
    compare(outcome, oracle.Oracle(oracle.load(model(family)), **settings))


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 3, "stage_layers": [1, 2, 1]},
        {"pp": 2, "virtual_stages": 2, "micro_batch_tokens": 24},
        {"pp": 2, "tp": 2, "virtual_stages": 2, "recompute": "on"},
    ],
)
def test_placed_and_interleaved_stages(model, layout):
    outcome = learn(layout["pp"] * 2, [SAMPLES], model=model(), kl_coef=0.1, **layout)
    compare(outcome, oracle.Oracle(oracle.load(model()), kl_coef=0.1))


def test_a_rank_without_samples(model):
    samples = make_samples(groups=1, size=2)
    compare(learn(4, [samples], model=model()), oracle.Oracle(oracle.load(model())), samples)


@pytest.mark.parametrize("algo", ["grpo", "dapo", "dr_grpo", "gspo", "rloo", "reinforce_pp", "cispo", "ppo"])
def test_each_preset_is_its_paper_over_several_updates(model, algo):
    settings = {"algo": algo, "kl_coef": 0.2, "entropy_coef": 0.05, "tis_cap": 1.5, "updates_per_step": 2}
    settings |= {"weight_decay": 0.1, "max_new_tokens": 16, "temperature": 1.3, "gamma": 0.9, "critic_lr": 1e-3}
    settings |= {"passes_per_step": 2, "lr": 4e-3 if algo == "cispo" else 1e-3}
    steps = [SAMPLES, make_samples(1)]
    outcome = learn(2, steps, model=model("mistral"), micro_batch_tokens=30, **settings)
    critic = oracle.load_critic(model("mistral")) if algo == "ppo" else None
    plain = oracle.Oracle(oracle.load(model("mistral")), critic, **settings)
    before = oracle.tensors(plain.policy)
    for samples in steps:
        plain.step(samples)
    for update, wanted in enumerate(plain.gradients["policy"]):
        oracle.assert_close(outcome["policy", "gradient", update], wanted, 2e-3 if update else 1e-4)
    assert_same_change(before, outcome["policy", "weights"], oracle.tensors(plain.policy))
    assert outcome["metrics"][1]["kl"] > 0
    assert sum(metrics["clip_fraction"] for metrics in outcome["metrics"]) > 0, "the case never reached the clip"


@pytest.mark.parametrize("kl_in", ["reward", "loss"])
def test_a_whole_ppo_update_with_a_critic_from_a_reward_model(model, kl_in):
    scorer = model("qwen2", "SequenceClassification", num_labels=1, num_hidden_layers=3)
    settings = {"algo": "ppo", "kl_coef": 0.1, "kl_in": kl_in, "updates_per_step": 2, "passes_per_step": 2}
    settings |= {"lr": 1e-3, "critic_lr": 1e-3, "value_clip": 0.05}
    outcome = learn(4, [SAMPLES], model=model(), critic_model=scorer, tp=2, pp=2, micro_batch_tokens=30, **settings)
    plain = oracle.Oracle(oracle.load(model()), oracle.load_critic(scorer), **settings)
    before = compare(outcome, plain)
    assert_same_change(before["policy"], outcome["policy", "weights"], oracle.tensors(plain.policy))
    assert_same_change(before["critic"], outcome["critic", "weights"], oracle.tensors(plain.critic))
    assert outcome["metrics"][0]["critic/clip_fraction"] > 0


def test_critic_warm_up_leaves_the_policy_alone(model):
    outcome = learn(1, [SAMPLES], model=model(), algo="ppo", critic_warmup=1, lr=0.1)
    oracle.assert_close(outcome["policy", "weights"], oracle.tensors(oracle.load(model())), 0)
    assert outcome["critic", "weights"]["score.weight"].any()


def test_before_the_first_update_the_ratio_is_one_and_kl_zero(model):
    (metrics,) = learn(2, [SAMPLES], model=model(), tp=2, algo="rloo", kl_coef=1.0, clip_low=0, clip_high=1e-6)[
        "metrics"
    ]
    assert metrics["kl"] < 1e-10 and metrics["clip_fraction"] == 0


def test_prompts_are_shared_and_tied_groups_skipped(model):
    (metrics,) = learn(1, [SAMPLES], model=model())["metrics"]
    live = [s for s in SAMPLES if s["group"] != 1 and s["reward"] is not None]
    prompts = {s["group"]: len(s["prompt_ids"]) for s in live}
    assert metrics["tokens/trained"] == sum(prompts.values()) + sum(len(s["response_ids"]) - 1 for s in live)


@pytest.mark.parametrize(
    ("family", "layout", "targets"),
    [
        ("qwen2", {"tp": 2, "pp": 2, "recompute": "on"}, []),
        ("llama", {"tp": 4}, ["k_proj", "up_proj", "o_proj"]),
        ("granite", {"pp": 2, "recompute": "on"}, ["q_proj", "v_proj"]),
        ("glm4_moe", {"tp": 2, "ep": 2}, []),
        pytest.param("mixtral", {"ep": 2, "optimizer_offload": "on"}, ["down_proj"], marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"tp": 2, "pp": 2, "recompute": "on"}, ["gate_up_proj"], marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {"cp": 2, "ep": 4}, [], marks=pytest.mark.slow),
        ("qwen2", {"tp": 2, "cp": 2, "recompute": "on"}, []),
    ],
)
def test_lora_matches_peft(model, family, layout, targets):
    adapted = lora.adapted(oracle.load(model(family)), 3, 5, targets)
    adapters = {key: value for key, value in oracle.tensors(adapted).items() if "lora" in key}
    settings = {"lora_rank": 3, "lora_alpha": 5, "lora_targets": targets, "kl_coef": 0.3, "lr": 1e-2}
    outcome = learn(4, [SAMPLES], {"policy": adapters}, model=model(family), **layout, **settings)
    before = compare(outcome, oracle.Oracle(adapted, reference=oracle.load(model(family)), **settings))["policy"]
    frozen = {key: value for key, value in before.items() if key not in adapters}
    oracle.assert_close({key: outcome["policy", "weights"][key] for key in frozen}, frozen, 0)
    assert outcome["policy", "exp_avg"].keys() == adapters.keys()


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    crossed(
        ["qwen3_moe", "mixtral"],
        [(2, {}), (4, {"tp": 2}), (4, {"pp": 2, "recompute": "on"}), (4, {"optimizer_offload": "on"})],
    ),
)
def test_experts(model, family, size, layout):
    outcome = learn(size, [SAMPLES], model=model(family), ep=2, lr=1e-3, micro_batch_tokens=30, **layout)
    plain = oracle.Oracle(oracle.load(model(family)), lr=1e-3)
    assert_same_change(compare(outcome, plain)["policy"], outcome["policy", "weights"], oracle.tensors(plain.policy))
    assert 1 <= outcome["metrics"][0]["moe/max_load"] <= 2


@pytest.mark.parametrize(("size", "layout"), [(2, {}), (4, {"tp": 2}), (4, {"pp": 2})])
def test_an_expert_that_gets_no_token(model, size, layout):
    folder, samples = model("qwen3_moe", num_experts=16), make_samples(groups=1, size=2, longest=3)
    outcome, plain = learn(size, [samples], model=folder, ep=2, **layout), oracle.Oracle(oracle.load(folder))
    compare(outcome, plain, samples)
    assert any(not gradient.any() for key, gradient in plain.gradients["policy"][0].items() if ".experts." in key)
    assert outcome["metrics"][0]["moe/idle_experts"] > 0


@pytest.mark.parametrize("cut", ["tp", "cp"])
def test_the_balancing_loss_is_the_switch_transformers(model, cut):
    sample = SAMPLES[-1] | {"reward": 1.0}
    outcome = learn(2, [[sample]], model=model("mixtral"), moe_balance_coef=0.5, **{cut: 2})
    plain, ids = oracle.load(model("mixtral")), torch.tensor([sample["prompt_ids"] + sample["response_ids"][:-1]])
    for logits in plain(ids, output_router_logits=True).router_logits:
        shares = torch.bincount(logits.topk(2).indices.flatten(), minlength=4) / (2 * len(logits))
        (0.5 * 4 * (shares * logits.softmax(-1).mean(0)).sum()).backward(retain_graph=True)
    wanted = {key: value for key, value in oracle.tensors(plain, "grad").items() if key.endswith("gate.weight")}
    oracle.assert_close({key: outcome["policy", "gradient", 0][key] for key in wanted}, wanted)


def test_bfloat16_is_close_to_the_oracle(model):
    """On a GPU this is the case that runs flash attention. On the CPU the worst tensor is off by 4.6%."""
    for family in ("mistral", "qwen3"):
        outcome = learn(1, [SAMPLES], model=model(family), dtype="bfloat16")
        compare(outcome, oracle.Oracle(oracle.load(model(family))), tolerance=0.12, norm_tolerance=BFLOAT16_NORM)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offload_changes_nothing(model, dtype):
    settings = {
        "model": model(),
        "pp": 2,
        "algo": "ppo",
        "kl_coef": 0.1,
        "lr": 1e-3,
        "weight_decay": 0.1,
        "dtype": dtype,
    }
    steps = [make_samples(seed) for seed in range(3)]
    kept, offloaded = (
        learn(4, steps, **settings),
        learn(4, steps, optimizer_offload="on", weight_offload="all", **settings),
    )
    for role in ("policy", "critic"):
        if torch.cuda.is_available():  # the two Adam kernels round differently
            oracle.assert_close(offloaded[role, "weights"], kept[role, "weights"], 1e-2)
        else:
            assert_identical(offloaded[role, "weights"], kept[role, "weights"])


@pytest.mark.parametrize("offload", ["on", "off"])
def test_master_weights(model, offload):
    """A step at rate 0 changes nothing, and steps too small for bfloat16 add up."""
    settings = {"model": model(), "dtype": "bfloat16", "optimizer_offload": offload}
    start = oracle.tensors(oracle.load(model()).bfloat16())
    oracle.assert_close(learn(1, [SAMPLES], lr=0, **settings)["policy", "weights"], start, 0)
    key = "model.norm.weight"
    coarse = start[key].abs() > 0.5  # neighbouring values there are at least 1/256 apart
    moved = [
        learn(1, [SAMPLES] * n, lr=4e-4, **settings)["policy", "weights"][key][:, 0] != start[key] for n in (1, 25)
    ]
    assert not moved[0][coarse].any() and moved[1][coarse].float().mean() > 0.5


@pytest.mark.parametrize("offload", ["on", "off"])
def test_one_ranks_nan_changes_nothing_anywhere(model, offload):
    settings = {"model": model(), "pp": 2, "lr": 0.1, "optimizer_offload": offload}

    def on_rank():
        updater = build(settings)
        optimizer = updater.policy.optimizer
        before = [tensor.clone() for shard in optimizer.shards for tensor in (shard.weights, *shard.state.values())]

        def poison(trainer):
            if trainer.ranks.rank == 1:
                next(s for s in optimizer.shards if "fc1" in s.name).gradient[0] = torch.nan

        updater.callbacks.before_optim_step = poison
        metrics = take_step(updater, SAMPLES)
        after = [tensor for shard in optimizer.shards for tensor in (shard.weights, *shard.state.values())]
        return metrics["skipped_updates"], optimizer.updates, all(map(torch.equal, before, after))

    assert on_ranks(2, on_rank) == [(1, 0, True)] * 2


@pytest.mark.parametrize("layout", [{"recompute_layers": 3}, {"pp": 2, "tp": 2, "recompute_layers": 1}])
def test_recomputing_some_layers(model, layout):
    outcome = learn(layout.get("pp", 1) ** 2, [SAMPLES], model=model(), recompute="on", **layout)
    compare(outcome, oracle.Oracle(oracle.load(model())))


@pytest.mark.parametrize(
    ("algo", "family", "layout"),
    crossed(
        ["grpo", "gspo", "ppo"],
        [
            ("mistral", {"cp": 2, "micro_batch_tokens": 24}),
            ("qwen3", {"tp": 2, "cp": 2, "recompute": "on"}),
            ("mistral", {"cp": 2, "pp": 2, "micro_batch_tokens": 24}),
        ],
    ),
)
def test_context_parallelism(model, family, layout, algo):
    """Mistral has a window. Two updates, so that ratios differ from 1; the first layout is data parallel too."""
    samples = [s | {"loss_mask": [int(at % 3 != 1) for at in range(len(s["response_ids"]))]} for s in SAMPLES]
    settings = {"algo": algo, "kl_coef": 0.1, "entropy_coef": 0.05, "passes_per_step": 2, "lr": 1e-3, "critic_lr": 1e-3}
    outcome = learn(4, [samples], model=model(family), **layout, **settings)
    critic = oracle.load_critic(model(family)) if algo == "ppo" else None
    plain = oracle.Oracle(oracle.load(model(family)), critic, **settings)
    before = compare(outcome, plain, samples)
    oracle.assert_close(outcome["policy", "gradient", 1], plain.gradients["policy"][1], 2e-3)
    assert_same_change(before["policy"], outcome["policy", "weights"], oracle.tensors(plain.policy))


@pytest.mark.parametrize(
    ("size", "family", "shape", "layout"),
    [
        (4, "qwen2", {}, {"cp": 4}),  # above the KV heads
        (3, "llama", {"num_attention_heads": 6, "hidden_size": 48}, {"cp": 3}),  # one rank's queries span two of them
        pytest.param(8, "llama", {}, {"cp": 2, "tp": 4, "optimizer_offload": "on"}, marks=pytest.mark.slow),
        (4, "granite", {}, {"cp": 2, "pp": 2, "virtual_stages": 2}),
        (4, "qwen3_moe", {}, {"cp": 2, "tp": 2, "ep": 2}),
        (4, "mixtral", {}, {"cp": 2, "ep": 4, "recompute": "on"}),
    ],
)
def test_context_parallelism_in_awkward_cuts(model, size, family, shape, layout):
    folder = model(family, **shape)
    one_token = [SAMPLES[0] | {"prompt_ids": [5], "response_ids": [n], "logprobs": [-1.0], "reward": n} for n in (6, 7)]
    compare(learn(size, [SAMPLES], model=folder, **layout), oracle.Oracle(oracle.load(folder)))
    got, plain = learn(size, [one_token], model=folder, **layout), oracle.Oracle(oracle.load(folder))
    plain.step(one_token)
    # As one vector: a lone token's gradients for queries and keys are 0 in the oracle, and any rounding is large.
    wanted = plain.gradients["policy"][0]
    flat = ({"all": torch.cat([side[k].flatten() for k in wanted])} for side in (got["policy", "gradient", 0], wanted))
    oracle.assert_close(*flat, 1e-5)
    others = [key for key in wanted if not re.search(r"\.[qk]_(proj|norm)\.", key)]
    oracle.assert_close(*({key: side[key] for key in others} for side in (got["policy", "gradient", 0], wanted)))


def test_a_deeper_moe_teacher_is_not_given_the_policys_experts(model):
    settings = {"model": model("qwen3_moe"), "teacher_model": model("qwen3_moe", num_hidden_layers=6)}

    def on_rank():

        (sample,) = as_samples(SAMPLES[-1:])
        (sequence,) = sample.trajectory.sequences
        routed = replace(sequence, routed_experts=np.zeros((len(sequence.ids) - 1, 4, 2), np.int16))
        sample = replace(sample, trajectory=replace(sample.trajectory, sequences=(routed,)))
        return build(settings).teacher.divergences([sample], None)[sample]

    plain = oracle.Oracle(oracle.load(settings["teacher_model"]))
    wanted = sum(SAMPLES[-1]["logprobs"]) - plain.logprobs(plain.policy, SAMPLES[-1])[0].sum().item()
    assert on_ranks(1, on_rank) == [pytest.approx(wanted, abs=1e-3)]
