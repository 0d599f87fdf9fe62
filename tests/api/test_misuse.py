"""A wrong call raises on every rank, says how to put it right, and leaves the two objects usable."""

import contextlib
import os
import threading
from dataclasses import replace

import pytest
import torch

import megarl
from tests.api.test_trainer import SIZES
from tests.support.ranks import Ranks

GOOD = megarl.Datum([5, 6, 7], [0, 1, 1], {"w": [1.0, 2.0, 3.0]})
ASK = megarl.RolloutRequest([5, 6], seed=1)


def loss(logprobs, inputs):
    return -inputs["w"] * logprobs


def flip_a_byte(checkpoint):
    file = max(checkpoint.glob("*.distcp"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def wrong_calls(trainer, generator, rank, folder, model):
    """Each with words that its message must have."""

    def backward(data=(), function=loss, **changes):
        return lambda: trainer.forward_backward(data or [GOOD, replace(GOOD, **changes)], function)

    def generate(**changes):
        return lambda: generator.generate([ASK, replace(ASK, **changes)])

    return [
        (backward(inputs={"w": [1.0, 2.0, float(rank)]}), "Ranks 0 and 1 passed different arguments"),
        (backward([GOOD] * (1 + rank)), "different arguments to trainer.forward_backward"),
        (generate(seed=rank), "different arguments to generator.generate"),
        (lambda: trainer.optim_step(1e-3 * (1 + rank)), "different arguments to trainer.optim_step"),
        (lambda: trainer.export(folder / str(rank)), "different arguments to trainer.export"),
        (lambda: trainer.optim_step(0) if rank else trainer.forward([GOOD]), "while rank 1 reached trainer.optim_step"),
        (backward(inputs={"w": [1.0] * (3 - rank)}), "data[1] has 3 ids, and inputs['w'] of the shape [2]"),
        (backward(loss_mask=[0, 1]), "loss_mask of the shape [2]"),
        (backward(loss_mask=[1, 1, 1]), "Begin its loss_mask with 0"),
        (backward(loss_mask=[0, 0.5, 1]), "other values than 0 and 1"),
        (backward(ids=[5, 6, 131]), "outside the vocabulary of 131"),
        (backward(ids="abc"), "ids with something else than numbers"),
        (backward(ids=torch.tensor([[5, 6, 7]])), "one flat list"),
        (backward([megarl.Datum([5] * 41, [0] + [1] * 40)]), "raise max_prompt_tokens"),
        (backward([{"ids": [5, 6]}]), "is a dict"),
        (backward([(GOOD, GOOD), GOOD]), "Give all as tuples"),
        (lambda: trainer.forward(GOOD), "a list of megarl.Datum"),
        (backward(inputs={}), "KeyError: 'w'"),
        (backward(function=lambda logprobs, inputs: logprobs[1:]), "as long as the ids"),
        (backward([(GOOD, GOOD)], lambda logprobs, inputs: logprobs[0]), "one number"),
        (lambda: trainer.optim_step(-1), "0 or more"),
        (generate(prompt_ids=[]), "request 1 has no tokens"),
        (generate(prompt_ids="Hello"), "For text, give messages"),
        (generate(prompt_ids=[5] * 21), "above max_prompt_tokens 20"),
        (generate(messages=[{"role": "user", "content": "Hi"}]), "either prompt_ids or messages"),
        (generate(max_new_tokens=21), "Give 1 to 20"),
        (generate(seed=0.5), "Give a whole number"),
        (lambda: generator.update_weights(None), "it takes the trainer"),
        (lambda: trainer.export(folder), "which an export would delete"),
        (lambda: trainer.export(model), "the model that this job reads"),
        (lambda: trainer.save_state(model.parent), "the model that this job reads"),
        (lambda: trainer.export(folder / "models"), "holds base, which"),
        (lambda: trainer.save_state(folder / "state"), "also holds hf/"),
        (lambda: megarl.once(lambda: trainer.export(folder / "new")), "trainer.export was called inside megarl.once"),
        (lambda: trainer.export(folder / "new", adapter=True), "lora_rank"),
        (lambda: trainer.save_state(folder), "no checkpoint"),
        (lambda: trainer.load_state(folder), "is no checkpoint"),
        (lambda: megarl.once(threading.Lock), "cannot send"),
    ]


def test_each_wrong_call_is_refused_on_every_rank(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "models" / "base").mkdir(parents=True)
    folder = model()

    def script():
        rank = int(os.environ["RANK"])
        with pytest.raises(megarl.UsageError, match="only inside the block"):
            megarl.once(int)
        with pytest.raises(megarl.UsageError) as left, megarl.setup(SIZES | {"model": folder, "pp": 2}) as pair:
            trainer, generator = pair
            first = generator.generate([ASK])[0].sequences[0].logprobs
            trainer.save_state(tmp_path / "state")
            trainer.export(tmp_path / "state" / "hf")
            for call, words in wrong_calls(trainer, generator, rank, tmp_path, folder):
                with pytest.raises(megarl.UsageError) as caught:
                    call()
                assert words in str(caught.value), (words, str(caught.value))
            assert trainer.optim_step(1.0) == {"grad_norm": 0}, "no failed call left a gradient"
            assert megarl.once(lambda: rank + 7) == 7
            with pytest.raises(ZeroDivisionError):
                megarl.once(lambda: 1 / rank)

            trainer.forward_backward([GOOD], loss)
            trainer.optim_step(0.01)
            moved = trainer.forward([GOOD])[0]
            assert trainer.forward_backward([], loss) == {"loss": 0, "tokens": 0}
            trainer.optim_step(0.01)
            assert torch.equal(trainer.forward([GOOD])[0], moved), "Adam's momentum does not act on no data"
            with pytest.raises(megarl.UsageError, match="Call generator.update_weights"):
                generator.generate([ASK])
            generator.update_weights(trainer)
            assert generator.generate([ASK])[0].sequences[0].logprobs != first
            trainer.save_state(tmp_path / "damaged")
            megarl.once(lambda: flip_a_byte(tmp_path / "damaged"))
            with pytest.raises(megarl.UsageError, match="is damaged"):
                trainer.load_state(tmp_path / "damaged")
            with pytest.raises(megarl.UsageError, match="left the weights mixed"):
                trainer.forward([GOOD])
            assert trainer.load_state(tmp_path / "state") == 0
            print(f"rank {rank} prints")
            if rank == 0:
                trainer.export(tmp_path / "hf")
        with pytest.raises(megarl.UsageError, match="after the end of megarl.setup's block"):
            trainer.forward([GOOD])
        assert not any(weight.untyped_storage().nbytes() for weight in trainer.model.parameters.values())
        return str(left.value)

    ranks = Ranks(2, script)
    assert all("trainer.export while rank 1 reached the end of megarl.setup's block" in end for end in ranks.results())
    assert "rank 0 prints" in ranks.output and "rank 1 prints" in ranks.output
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "models", "state", "damaged"}


def test_a_caught_call_that_the_others_never_make_does_not_hang(model):
    folder = model()

    def script():
        with contextlib.suppress(megarl.UsageError), megarl.setup(SIZES | {"model": folder}) as (trainer, _):
            for _ in range(2 if os.environ["RANK"] == "0" else 0):
                with pytest.raises(megarl.UsageError, match="the end of megarl.setup's block"):
                    trainer.forward([GOOD])

    Ranks(2, script).results(120)


def test_an_error_of_one_rank_ends_all(model):
    folder = model()

    def script():
        with megarl.setup(SIZES | {"model": folder}) as (trainer, _):
            trainer.forward([GOOD] * (1 // (1 - int(os.environ["RANK"]))))

    ranks = Ranks(2, script)
    assert all(ranks.wait(120)) and "Rank 1 failed" in ranks.output and "ZeroDivisionError" in ranks.output
