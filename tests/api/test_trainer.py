"""The public `Trainer`, on one group of processes for each layout, against a plain Transformers model."""

import random

import peft
import pytest
import torch
import torch.nn.functional as F

import megarl
from tests.support import oracle
from tests.support.ranks import Ranks
from tests.support.runs import assert_identical, assert_same_change, weights

SIZES = {"max_prompt_tokens": 20, "max_new_tokens": 20, "micro_batch_tokens": 40, "dtype": "float32"}
LAYOUTS = {
    "tp2 pp2": (4, "llama", {"tp": 2, "pp": 2}),
    "dp2 cp2 offloaded": (4, "qwen2", {"cp": 2, "weight_offload": "all", "optimizer_offload": "on"}),
    "moe": (2, "qwen3_moe", {"ep": 2, "weight_offload": "all"}),
}


def make_data(seed):
    """Three share each prompt, out of order. Masks have holes, one has no target, and the prompt's inputs count."""
    rng, data = random.Random(seed), []
    prompts = [[rng.randrange(131) for _ in range(size)] for size in (1, 7, 12)]
    for number, prompt in enumerate(3 * prompts):
        mask = [0] * len(prompt) + [int(number != 4 and (at == 0 or rng.random() < 0.7)) for at in range(number + 1)]
        ids = prompt + [rng.randrange(131) for _ in range(number + 1)]
        form = (list, torch.tensor)[number % 2]
        data.append(megarl.Datum(form(ids), form(mask), {"w": form([rng.gauss(0, 1) for _ in ids])}))
    return data


def token_loss(logprobs, inputs):
    """Off the mask it is not finite, nor is its gradient."""
    return inputs["w"] * inputs["w"].mean() * (-logprobs).log()


def pair_loss(logprobs, inputs):
    return -F.logsigmoid(0.3 * (logprobs[0].sum() - logprobs[1].sum()) + inputs[1]["w"][0])


def pairs_of(data):
    return [(data[0], data[3]), (data[1], data[8]), (data[5], data[2])]


def plain_logprobs(model, datum):
    ids = torch.as_tensor(datum.ids)
    picked = (model(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return F.pad(picked, (1, 0)) * torch.as_tensor(datum.loss_mask)


def plain_loss(model, data):
    total = 0
    for datum in data:
        mask, w = torch.as_tensor(datum.loss_mask).bool(), torch.as_tensor(datum.inputs["w"])
        total = total + (w[mask] * w.mean() * (-plain_logprobs(model, datum)[mask]).log()).sum()
    return total


def plain_step(model, adam, loss, lr):
    adam.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    adam.param_groups[0]["lr"] = lr
    adam.step()
    return norm


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_script_is_a_plain_loop_and_its_state_loads_in_another_layout(model, tmp_path, layout):
    size, family, flags = LAYOUTS[layout]
    settings = SIZES | {"model": model(family), "temperature": 0.8}
    first, second = make_data(0), make_data(1)

    def last_step(trainer, name):
        summary = trainer.forward_backward(pairs_of(second), pair_loss)
        norm = trainer.optim_step(2e-3)["grad_norm"]
        trainer.export(tmp_path / name)
        return summary["loss"], norm

    def script():
        with megarl.setup(settings | flags) as (trainer, generator):
            found = {"forward": trainer.forward(first), "summary": trainer.forward_backward(first[:4], token_loss)}
            # A gradient that is not stepped yet outlasts whatever takes the GPU, and a call that fails.
            generator.generate([megarl.RolloutRequest([5], seed=0)])
            trainer.forward_backward(first[4:6], token_loss)
            trainer.forward_backward(first[6:], token_loss)
            with pytest.raises(megarl.UsageError, match="as long as the ids"):
                trainer.forward_backward(first, lambda logprobs, inputs: logprobs.sum())
            trainer.forward(second)
            found["norms"] = [trainer.optim_step(lr=1e-3)["grad_norm"], trainer.optim_step(lr=1.0)["grad_norm"]]
            trainer.save_state(tmp_path / "state")
            found["last"] = last_step(trainer, "hf")
            assert trainer.load_state(tmp_path / "state") == 1
            assert last_step(trainer, "again") == found["last"] or torch.cuda.is_available()
        return found

    def elsewhere():
        with megarl.setup(settings) as (trainer, _):
            trainer.load_state(tmp_path / "state")
            return last_step(trainer, "elsewhere")

    found, *others = Ranks(size, script).results()
    for other in others:
        torch.testing.assert_close(other, found, atol=0, rtol=0)
    plain = oracle.load(model(family))
    before, adam = oracle.tensors(plain), torch.optim.AdamW(plain.parameters(), weight_decay=0)
    torch.testing.assert_close(found["forward"], [plain_logprobs(plain, d).detach() for d in first], atol=1e-4, rtol=0)
    assert found["summary"]["loss"] == pytest.approx(plain_loss(plain, first[:4]).item(), rel=1e-4)
    assert found["summary"]["tokens"] == sum(sum(datum.loss_mask) for datum in first[:4])
    assert found["norms"] == [pytest.approx(plain_step(plain, adam, plain_loss(plain, first), 1e-3), rel=1e-4), 0]
    loss = sum(
        pair_loss([plain_logprobs(plain, d) for d in pair], [d.inputs for d in pair]) for pair in pairs_of(second)
    )
    assert found["last"] == pytest.approx((loss.item(), plain_step(plain, adam, loss, 2e-3)), rel=2e-3)
    assert_same_change(before, oracle.tensors(oracle.load(tmp_path / "hf")), oracle.tensors(plain))
    if not torch.cuda.is_available():  # where some backward kernels add in no fixed order
        assert_identical(weights(tmp_path / "again"), weights(tmp_path / "hf"))
    if layout == "tp2 pp2":
        assert Ranks(1, elsewhere).results()[0] == pytest.approx(found["last"], rel=1e-4)
        assert_same_change(before, oracle.tensors(oracle.load(tmp_path / "elsewhere")), oracle.tensors(plain))


def test_lora_in_bfloat16_exports_both_ways_and_refuses_another_base(model, tmp_path):
    settings = SIZES | {"model": model(), "lora_rank": 2, "dtype": "bfloat16", "temperature": 0.8}
    data = make_data(0)

    def script():
        with megarl.setup(settings) as (trainer, _):
            before = trainer.forward(data)
            trainer.forward_backward(data, token_loss)
            trainer.optim_step(0.05)
            trainer.export(tmp_path / "adapter", adapter=True)
            trainer.export(tmp_path / "hf")
            trainer.save_state(tmp_path / "state")
            return torch.cat(before), torch.cat(trainer.forward(data))

    def with_another_base():
        with (
            megarl.setup(settings | {"model": other}) as (trainer, _),
            pytest.raises(megarl.UsageError, match="another"),
        ):
            trainer.load_state(tmp_path / "state")

    other = model(seed=1)
    ((before, after),) = Ranks(1, script).results()
    for plain in (
        peft.PeftModel.from_pretrained(oracle.load(model()), tmp_path / "adapter"),
        oracle.load(tmp_path / "hf"),
    ):
        wanted = torch.cat([plain_logprobs(plain, datum) for datum in data]).detach()
        assert (after - wanted).norm() < 0.1 * (before - wanted).norm()
    Ranks(1, with_another_base).results()
