"""Each method on rows with images, against plain Transformers with the model's own processor."""

import pytest

from tests.run.test_images import is_tower
from tests.support import tiny, vision
from tests.support.offline_oracle import load_reward_model
from tests.support.offline_runs import assert_matches_the_oracle, batch, offline_job, plain_trainer
from tests.support.runs import Run, lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "family", "more"),
    [
        ("sft", "qwen2_5_vl", {"pp": 2, "train_vision": True}),
        ("sft", "idefics3", {"tp": 2}),
        ("dpo", "qwen3_vl", {"tp": 2}),
        ("rm", "qwen3_5", {"pp": 2, "adam_eps": 1e-4}),  # test_oracle.py gives the reason for this epsilon
    ],
)
def test_a_run_with_images_is_the_oracles(tmp_path, method, family, more):
    model, questions = vision.save(tmp_path / "model", family), vision.write_rows(tmp_path)

    def said(text):
        return [{"role": "assistant", "content": text}]

    rows = []
    for number, row in enumerate(lines(questions)):
        prompt = [{"role": "user", "content": row["question"]}]
        pair = {"prompt": prompt, "chosen": said(f"It is {number}."), "rejected": said("No idea")}
        rows.append({"images": row["images"]} | ({"messages": prompt + pair["chosen"]} if method == "sft" else pair))
    settings = offline_job(tmp_path, method, model, batch_size=4, steps=2, **more)
    settings |= {
        "data": str(tiny.write_rows(tmp_path / "rows.jsonl", rows)),
        "chat_template": str(tmp_path / "own.jinja"),
    }
    template = (model / "chat_template.jinja").read_text()  # which closes no reply, and so would give it no end token
    (tmp_path / "own.jinja").write_text(
        template.replace("{% if not loop.last", "{{ '<end>' if m.role == 'assistant' }}{% if not loop.last")
    )

    def with_pixels(run, step):
        for sequence in batch(run, step):
            seen, prompt = vision.processed(model, questions, sequence)
            assert sequence["ids"][: len(prompt)] == prompt
            yield seen

    start = None
    if method == "rm":
        start = load_reward_model(Run(1, settings | {"lr": 0.0, "pp": 1, "out": str(tmp_path / "head")}).path / "hf")
    plain = plain_trainer(settings, start)
    for name, weight in plain.policy.named_parameters():
        weight.requires_grad_(more.get("train_vision", False) or not is_tower(name))
    assert_matches_the_oracle(Run(2, settings), plain, lambda run, step: list(with_pixels(run, step)))
