"""From the same rows, each method gives the loss and the gradient of TRL's own trainer."""

import datasets
import pytest
import trl

from tests.support import oracle, tiny
from tests.support.offline_oracle import load_reward_model
from tests.support.offline_runs import TEMPLATE, offline_job, rows_for
from tests.support.runs import Run

slow = pytest.mark.slow
ROWS = 6
MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}|{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def as_text(row):
    if "messages" in row:
        return {"prompt": row["messages"][0]["content"], "completion": row["messages"][-1]["content"]}
    return row | {name: row[name][-1]["content"] for name in ("prompt", "chosen", "rejected")}


def trl_trainer(settings, rows, folder):
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    common |= {"per_device_train_batch_size": ROWS, "max_steps": 1, "output_dir": str(folder)}
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny.tokenizer(TEMPLATE)}
    if settings["method"] == "rm":
        config = trl.RewardConfig(center_rewards_coefficient=settings.get("center_coef"), **common)
        return trl.RewardTrainer(load_reward_model(settings["model"]), config, **parts)
    if settings["method"] == "sft":
        config = trl.SFTConfig(assistant_only_loss="messages" in rows[0], **common)
        return trl.SFTTrainer(
            oracle.load(settings["model"]), config, **parts | {"processing_class": tiny.tokenizer(MARKED)}
        )
    losses = {"loss_type": [settings["loss"], "sft"], "loss_weights": [1.0, settings.get("sft_coef", 0.0)]}
    config = trl.DPOConfig(beta=settings["beta"], **losses, **common)
    return trl.DPOTrainer(oracle.load(settings["model"]), oracle.load(settings["reference_model"]), config, **parts)


@pytest.mark.parametrize(
    ("method", "is_text", "more"),
    [
        ("sft", False, {}),
        ("dpo", False, {"loss": "sigmoid", "beta": 0.1, "sft_coef": 0.5}),
        ("rm", False, {"center_coef": 0.1}),
        pytest.param("sft", True, {}, marks=slow),
        pytest.param("dpo", True, {"loss": "ipo", "beta": 0.3}, marks=slow),
        pytest.param("dpo", False, {"loss": "sigmoid_norm", "beta": 2.0}, marks=slow),
        pytest.param("rm", True, {}, marks=slow),
    ],
)
def test_the_loss_and_the_gradient_are_trls(tmp_path, model, method, is_text, more):
    start = model("qwen3", "SequenceClassification", num_labels=1) if method == "rm" else model("qwen3")
    rows = [as_text(row) if is_text else row for row in rows_for(method, ROWS)]
    settings = offline_job(tmp_path, method, start, steps=1, batch_size=ROWS, grad_clip=0.0, **more)
    settings["data"] = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    if is_text:
        del settings["chat_template"]
    if method == "dpo":
        settings["reference_model"] = str(model("llama"))
    run = Run(1, settings)
    trainer = trl_trainer(settings, rows, tmp_path / "trl")
    loss = trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
    loss.backward()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    moments = {key: value for key, value in run.stored(1).items() if key.startswith("policy.exp_avg/")}
    gradient = {key.partition("/")[2]: value / (1 - 0.9) for key, value in moments.items()}  # Adam's first moment
    oracle.assert_close(gradient, oracle.tensors(trainer.model, "grad"))
