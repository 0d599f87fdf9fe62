"""Whole runs with --teacher-prompt-column. The teacher's prompts are rendered again by Transformers."""

import pytest
import torch
import transformers

from tests.commands.test_convert import commands
from tests.run.test_episodes import CALLS, TRL_TOOLS
from tests.run.test_images import CAMERA
from tests.support import episodes, oracle, tiny, vision
from tests.support.runs import Run, assert_identical, lines

slow = pytest.mark.slow
SYSTEM = {"role": "system", "content": "Sum."}
OVERLONG = 7


def user(text):
    return {"role": "user", "content": text}


def hinted_rows():
    """The longer a prompt, the shorter its teacher's, so that the two packings differ."""
    rows = []
    for n in range(OVERLONG):
        text = f"{n} + 1 = {n + 1}." + "?" * (60 - 10 * n)
        chat = [user(text), {"role": "assistant", "content": "Ok"}, user("So")]
        rows.append({"question": f"{n} + 1?" + "!" * 2 * n, "Hint": chat if n % 2 else text})
    return [*rows, {"question": "Long?", "Hint": "x" * 100}]


def teacher_ids(model, row, **variables):
    chat = [user(row["Hint"])] if isinstance(row["Hint"], str) else row["Hint"]
    render = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template
    return render([SYSTEM, *chat], add_generation_prompt=True, **variables)["input_ids"]


@torch.no_grad()
def divergence(plain, samples):
    """The mean, over the sampled tokens, of the engine's log-prob less the teacher's."""
    gaps = [oracle.chosen(sample, sample["logprobs"]) - plain.teacher_logprobs(sample) for sample in samples]
    return pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)  # float32 log-probs of two implementations


def assert_read_the_hints(run, **variables):
    rows = hinted_rows()
    for step in range(1, run.settings["steps"] + 1):
        for sample in run.rollouts(step):
            assert sample["teacher_prompt_ids"] == teacher_ids(run.settings["model"], rows[sample["row"]], **variables)


@pytest.fixture
def hinted(job, tmp_path):
    data = tiny.write_rows(tmp_path / "hinted.jsonl", hinted_rows())
    base = {"data": str(data), "reward": [], "system_prompt": SYSTEM["content"], "temperature": 0.8, "lr": 3e-3}
    base |= {"teacher_prompt_column": "Hint", "max_teacher_prompt_tokens": 100, "micro_batch_tokens": 88}
    return lambda out="run", **changes: job(out, **base | changes)


def count_teacher_prompts(folder):
    """Notes how many prompts each of this rank's teacher passes computes."""
    from megarl.rl.teacher import Teacher

    forward = Teacher.forward

    def counting(teacher, batches, *rest):
        with (folder / "prompts").open("a") as file:
            file.write(f"{sum(len(batch.by_prompt) for batch in batches) * teacher.trainer.model.reports}\n")
        return forward(teacher, batches, *rest)

    Teacher.forward = counting


def test_the_reference_teaches_from_its_own_prompts_on_two_replicas(hinted, tmp_path):
    """A group spans the two updates, one row is too long for the teacher, and one held-out row has no hint."""
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"question": "None?"}, *hinted_rows()[:2]])
    settings = hinted(kl_coef=0.1, teacher_coef=0.5, updates_per_step=2, eval_data=str(held_out))
    run = Run(2, settings, lambda: count_teacher_prompts(tmp_path))
    assert_read_the_hints(run)
    run.assert_matches_the_oracle()
    assert sum(map(int, (tmp_path / "prompts").read_text().split())) == 2 * 3 + 2 * 2  # two steps, two evaluations
    assert "; also reference\n" in run.output and "over 7 prompts, with 3 held out" in run.output
    assert "1 of 8 prompts of the teacher in --data exceed --max-teacher-prompt-tokens 100" in run.output
    assert "held_out.jsonl, line 1 has nothing in --teacher-prompt-column Hint (1 of 3 rows" in run.output

    start = oracle.load(settings["model"])
    plain = oracle.Oracle(start, teacher=start)
    render = transformers.AutoTokenizer.from_pretrained(settings["model"]).apply_chat_template
    gaps = []
    for row in hinted_rows()[:2]:
        prompt = render([SYSTEM, user(row["question"])], add_generation_prompt=True)["input_ids"]
        ids = start.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :].tolist()
        sample = {"prompt_ids": prompt, "response_ids": ids, "teacher_prompt_ids": teacher_ids(settings["model"], row)}
        gaps.append(plain.logprobs(start, sample)[0] - plain.teacher_logprobs(sample))
    assert run.metrics[0]["eval/teacher/kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("family", "size", "changes"),
    [
        ("llama", 4, {"pp": 2, "virtual_stages": 2, "weight_offload": "all", "teacher_model": "qwen3_5"}),
        ("qwen3", 4, {"tp": 2, "rollout_tp": 4, "kl_coef": 0.1, "reference_model": "qwen2"}),
        ("qwen3_moe", 4, {"cp": 2, "ep": 2, "routing_replay": True, "samples_per_prompt": 1}),
    ],
)
def test_other_layouts_and_teachers(hinted, model, family, size, changes):
    folders = {name: str(model(value)) for name, value in changes.items() if name.endswith("_model")}
    run = Run(size, hinted(model=str(model(family)), **changes | folders))
    assert_read_the_hints(run)
    run.assert_matches_the_oracle()


@slow
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 4, "lr": 0.03, "weight_offload": "all"}], ids=["whole", "lora"])
def test_the_starting_model_still_teaches_carried_groups_after_a_resume_and_in_eval(hinted, tmp_path, changes):
    changes = changes | {"max_staleness": 1, "steps": 3, "eval_data": hinted()["data"], "eval_samples": 2}
    unbroken = Run(2, hinted("unbroken", **changes))
    paused = Run(2, hinted(deadline=1.0, **changes))
    assert (paused.path / "checkpoints" / "step_000001" / "carried.json").exists()
    run = Run(2, hinted(**changes))
    assert_identical(run.stored(3), unbroken.stored(3))
    assert_read_the_hints(run)
    assert ("; also teacher\n" in run.output) != ("lora_rank" in changes)

    longer = Run(2, run.copy(tmp_path / "longer").settings | {"steps": 4})
    plain = oracle.Oracle(oracle.load(run.path / "hf"), teacher=oracle.load(run.settings["model"]), temperature=0.8)
    samples = [s | {"logprobs": plain.logprobs(plain.policy, s)[0].detach()} for s in longer.rollouts(4)]
    assert longer.metrics[-1]["teacher/kl"] == divergence(plain, samples)

    again = ["eval", "--config", run.path / "config.yaml", "--model", run.path / "hf", "--out", tmp_path / "scored"]
    assert commands(again, ["report", run.path])[0] == [0, 0]
    (scored,) = lines(tmp_path / "scored" / "metrics.jsonl")
    assert scored["eval/teacher/kl"] == pytest.approx(run.metrics[-1]["eval/teacher/kl"], abs=1e-4)


GAME = """
class Game:
    def reset(self, question, **row):
        return [{"role": "user", "content": question}, {"role": "user", "content": "Go"}]

    def step(self, reply):
        return f"n={len(reply)}", len(reply) % 3, False
"""


@slow
def test_the_teacher_reads_the_tools_what_reset_adds_and_every_turn(hinted, tmp_path):
    """`reset` repeats the row's prompt, which neither model reads twice. Its other message makes one hint too long."""
    (tmp_path / "tools.py").write_text(TRL_TOOLS)
    (tmp_path / "game.py").write_text(GAME)
    model = str(episodes.save(tmp_path / "model", CALLS))
    tools = [{"type": "function", "function": {"name": "add"}}]
    rows = [
        row | {"Hint": [*([user(row["Hint"])] if isinstance(row["Hint"], str) else row["Hint"]), user("Go")]}
        for row in hinted_rows()
    ]
    wanted = [teacher_ids(model, row, tools=tools) for row in rows[:OVERLONG]]
    changes = {"tools": [f"{tmp_path}/tools.py"], "environment": f"{tmp_path}/game.py:Game", "max_turns": 3}
    changes |= {"max_new_tokens": 60, "max_prompt_tokens": 48, "max_teacher_prompt_tokens": max(map(len, wanted)) - 1}
    run = Run(2, hinted(model=model, steps=1, prompts_per_step=OVERLONG, max_reward_failures=1, **changes))
    samples = run.rollouts(1)
    failed = [sample for sample in samples if "error" in sample]
    assert len(failed) == 4 and all("above --max-teacher-prompt-tokens" in sample["error"] for sample in failed)
    assert all(s["teacher_prompt_ids"] == wanted[s["row"]] for s in samples if "error" not in s)
    assert any(0 in sample["loss_mask"] for sample in samples)
    run.assert_matches_the_oracle()


@slow
@pytest.mark.parametrize(("family", "changes"), [("qwen3_vl", {"train_vision": True}), ("qwen2_5_vl", {"pp": 2})])
def test_the_teacher_sees_the_rows_images_and_an_environments(job, tmp_path, family, changes):
    model = str(vision.save(tmp_path / "model", family))
    rows = lines(vision.write_rows(tmp_path))
    hints = ["It is red.<image>", "<image>Blue", "<image>Two of them:<image>", "None."]
    data = tiny.write_rows(tmp_path / "a.jsonl", [row | {"hint": hint} for row, hint in zip(rows, hints, strict=True)])
    as_read = tiny.write_rows(tmp_path / "b.jsonl", [row | {"question": row["hint"]} for row in lines(data)])
    (tmp_path / "camera.py").write_text(CAMERA)
    (tmp_path / "drawing.py").write_text(
        "import numpy as np\nfrom PIL import Image\ndef image(seed, width, height):\n"
        "    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))"
    )
    settings = job(model=model, data=str(data), teacher_prompt_column="hint", prompts_per_step=4, steps=1, **changes)
    settings |= {"environment": f"{tmp_path}/camera.py:Camera", "stop": list("abcdefghijklmnopqrstuvwxyz")}
    run = Run(2, settings | {"max_prompt_tokens": 64, "max_new_tokens": 64})
    samples = []
    for sample in run.rollouts(1):
        shown = [vision.image(len(sample["messages"][0]["content"]), 8, 12), vision.image(7, 4, 4)]
        shown = shown[: sum(message["role"] == "user" for message in sample["messages"])]
        seen, ids = vision.processed(model, as_read, sample, shown)
        assert sample["teacher_prompt_ids"] == ids
        samples.append(seen)
    assert max(len(sample.get("pictures", ())) for sample in samples) >= 3
    start = oracle.load(model)
    assert run.metrics[0]["teacher/kl"] == divergence(oracle.Oracle(start, teacher=start), samples)
