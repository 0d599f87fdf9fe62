"""Distillation, another reference, and the user's own advantage and loss."""

import pytest
import torch

from megarl.config.loading import load_config
from megarl.errors import RunError, UsageError
from megarl.startup.user_functions import load_functions
from tests.support import oracle
from tests.support.learn import build, learn, make_samples, take_step
from tests.support.ranks import ROOT, on_ranks
from tests.training.test_gradients import SAMPLES, compare

GRPO = {name: f"{ROOT}/examples/research.py:{name}" for name in ("advantage", "loss")}
MASKED = [s | {"loss_mask": [int(at % 3 != 1) for at in range(len(s["response_ids"]))]} for s in SAMPLES]


def test_a_teacher_of_another_family_and_another_reference(model):
    """The teacher is shallower and its vocabulary is padded further."""
    teacher, reference = (
        model("gemma3", vocab_size=140, num_hidden_layers=2, layer_types=("full_attention",) * 2),
        model("qwen2"),
    )
    settings = {"teacher_coef": 0.5, "kl_coef": 0.2, "temperature": 0.8}
    outcome = learn(
        4, [MASKED], model=model(), teacher_model=teacher, reference_model=reference, tp=2, pp=2, **settings
    )
    plain = oracle.Oracle(oracle.load(model()), None, oracle.load(reference), oracle.load(teacher), **settings)
    gaps = torch.cat([plain.logprobs(plain.policy, s)[0] - plain.logprobs(plain.teacher, s)[0] for s in MASKED])
    compare(outcome, plain, MASKED)
    assert outcome["metrics"][0]["teacher/kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)


def test_a_token_that_only_the_policys_padding_has_is_not_taught(model):
    samples = [s | {"prompt_ids": [5, 6], "response_ids": [130], "logprobs": [-1.0]} for s in make_samples(groups=1)]
    (metrics,) = learn(1, [samples], model=model(), teacher_model=model("qwen2", vocab_size=120))["metrics"]
    assert metrics["teacher/kl"] == 0 and metrics["grad_norm"] > 0


@pytest.mark.parametrize("layout", [{"tp": 2, "pp": 2}, {"cp": 2}])
def test_grpo_as_the_users_functions_is_the_built_in(model, layout):
    settings = {"model": model(), "passes_per_step": 2, "lr": 3e-3, "kl_coef": 0.1, "micro_batch_tokens": 30} | layout
    own, built_in = learn(4, [MASKED], **settings, **GRPO), learn(4, [MASKED], **settings)
    for update in (0, 1):
        oracle.assert_close(
            own["policy", "gradient", update], built_in["policy", "gradient", update], 1e-3 if update else 1e-5
        )
    assert built_in["metrics"][0]["clip_fraction"] > 0


def test_advantages_by_token_and_a_loss_over_a_whole_sample(model):
    def advantage(rewards, mask):
        return rewards.nan_to_num()[:, None] * mask.cumsum(1)

    def loss(logprobs, advantages, mask):
        return -advantages * (logprobs * mask).sum()

    outcome, plain = (
        learn(2, [MASKED], model=model(), advantage=advantage, loss=loss, micro_batch_tokens=24),
        oracle.Oracle(oracle.load(model())),
    )
    logprobs = [plain.logprobs(plain.policy, sample)[0] for sample in MASKED]
    terms = [
        -(s["reward"] or 0) * torch.arange(1, len(own) + 1) * own.sum() for s, own in zip(MASKED, logprobs, strict=True)
    ]
    torch.cat(terms).mean().backward()
    oracle.assert_close(outcome["policy", "gradient", 0], oracle.tensors(plain.policy, "grad"))


def test_a_nan_names_the_function_on_every_rank_and_updates_nothing(model):
    def root(rewards):
        return (rewards - 0.5).sqrt()

    def log(logprobs):
        return logprobs.log()

    def on_rank():
        found = []
        for settings in ({"advantage": root}, {"loss": log}):
            updater = build({"model": folder, "pp": 2} | settings)
            with pytest.raises(RunError) as caught:
                take_step(updater, SAMPLES)
            found.append((str(caught.value), updater.policy.optimizer.updates))
        return found

    folder = model()
    for (advantage, updates), (loss, more) in on_ranks(2, on_rank):
        assert "--advantage" in advantage and ":root returned NaN" in advantage and "reward failed" in advantage
        assert "--loss" in loss and ":log returned NaN" in loss and updates == more == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda logprobs: logprobs.sum()}, r"--loss .*<lambda> returned the shape \[\], and must .* \[5\]"),
        ({"advantage": lambda rewards: rewards.tolist()}, "--advantage .* returned a list"),
        ({"loss": lambda logprob: logprob}, "requires logprob, but .* Did you mean logprobs"),
        ({"loss": lambda teacher_logprobs: 0}, "exist only with --teacher-model"),
        ({"loss": lambda mask: 1 / 0}, "raised ZeroDivisionError"),
        ({"loss": "nowhere.py:loss"}, "there is no file nowhere.py"),
    ],
)
def test_a_wrong_function_is_named_before_any_model_loads(settings, message):
    with pytest.raises(UsageError, match=message):
        load_functions(load_config(settings)[0])
