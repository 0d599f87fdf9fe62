"""Small jobs of the methods that have no generator, and their comparison with the oracle."""

import random

import pytest

from tests.support import oracle, tiny
from tests.support.offline_oracle import OfflineOracle, load_reward_model
from tests.support.runs import assert_same_change, lines

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>|{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def rows_for(method, count, seed=0):
    """Of mixed lengths, with several turns. Some pairs have a margin, and one rejected side begins its chosen."""
    rng = random.Random(seed)

    def message(role):
        return {"role": role, "content": "".join(rng.choices("abcdefgh123", k=rng.randint(1, 9)))}

    rows = []
    for number in range(count):
        prompt = [message(role) for role in ("user", "assistant") * rng.randint(0, 2) + ("user",)]
        chosen, rejected = message("assistant"), message("assistant")
        chosen["content"] += "!" if number else rejected["content"]
        pair = {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}
        pair |= {"margin": number % 3 / 2} if method == "rm" else {}
        rows.append({"messages": [*prompt, chosen]} if method == "sft" else pair)
    return rows


def offline_job(folder, method, model, out="run", **changes):
    (folder / "chat.jinja").write_text(TEMPLATE)
    data = tiny.write_rows(folder / f"{method}.jsonl", rows_for(method, 13))
    base = {"method": method, "model": str(model), "data": str(data), "out": str(folder / out), "steps": 3}
    base |= {"chat_template": str(folder / "chat.jinja"), "batch_size": 5, "micro_batch_tokens": 130}
    return base | {"dtype": "float32", "lr": 1e-3, "save_batches": True} | changes


def batch(run, step):
    return lines(run.path / "batches" / f"step_{step:06d}.jsonl")


def plain_trainer(settings, policy=None):
    load = load_reward_model if settings["method"] == "rm" else oracle.load
    reference = oracle.load(settings["reference_model"]) if "reference_model" in settings else None
    return OfflineOracle(policy or load(settings["model"]), reference, **settings)


def assert_same_figures(row, wanted, prefix=""):
    """A margin of exactly 0 counts as wrong, but rounding decides it in a model that is cut otherwise."""
    if abs(wanted.get("margin", 1)) < 1e-6:
        del wanted["accuracy"]
    assert {name: row[prefix + name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=2e-5)


def assert_matches_the_oracle(run, plain=None, sequences=batch):
    """Replays the saved batches, compares each step and the export, and returns the oracle."""
    plain = plain or plain_trainer(run.settings)
    before = oracle.tensors(plain.policy)
    steps = [row for row in run.metrics if row["step"]]
    for row in steps:
        assert_same_figures(row, plain.step(sequences(run, row["step"])))
    exported = (load_reward_model if run.settings["method"] == "rm" else oracle.load)(run.path / "hf")
    assert_same_change(before, oracle.tensors(exported), oracle.tensors(plain.policy))
    return plain
