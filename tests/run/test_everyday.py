"""The work around a run: each command of docs/everyday.md, and what they promise."""

import json
import math
import re
import shlex
import statistics
from itertools import batched

import pytest
import torch
import transformers

from megarl.checkpoint.manifest import Progress
from megarl.reporting.eval_metrics import eval_metrics
from megarl.run import best_checkpoint
from tests.support import oracle, tiny
from tests.support.commands import command
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import Run, assert_identical, lines, refusal, weights
from tests.support.samples import scored

slow = pytest.mark.slow


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def documented(folder, task, *more):
    """Runs that task's command from the page, in `folder`, with any further words."""
    section = (ROOT / "docs" / "everyday.md").read_text().split(f"## {task}\n")[1]
    program, *words = shlex.split(re.search(r"```sh\n(.*?)\n```", section, re.DOTALL)[1].replace("\\\n", ""))
    assert program == "megarl"

    def enter():
        import os

        os.chdir(folder)

    code, output = command(*words, *more, before=enter)
    assert code == 0, output
    return output


def test_the_everyday_commands(job, tmp_path):
    """On a run that stands where the page has it, with carried work and a reference."""
    data = tmp_path / "data" / "sums"
    data.mkdir(parents=True)
    sums = [row | {"guess": str(row["answer"] + (n >= 3))} for n, row in enumerate(lines(tmp_path / "train.jsonl"))]
    tiny.write_rows(data / "test.jsonl", sums)
    settings = job("runs/first", steps=3, save_every=1, keep_checkpoints=0, kl_coef=0.1, max_staleness=1, lr=0.01)
    settings |= {"eval_data": str(data / "test.jsonl"), "eval_every": 1, "eval_samples": 2, "pass_reward": 0.5}
    run = Run(1, settings | {"keep_best": "eval/reward/mean"})
    before, runs = contents(run.path), tmp_path / "runs"

    documented(tmp_path, "Evaluate")
    (row,), last = lines(runs / "scored" / "metrics.jsonl"), run.metrics[-1]
    assert row == {"step": 0} | {name: value for name, value in last.items() if name.startswith("eval/")}
    responses = [
        [r["response"] for r in lines(path)]
        for path in (runs / "scored/eval/step_000000.jsonl", run.path / "eval/step_000003.jsonl")
    ]
    assert responses[0] == responses[1] and len(responses[0]) == 20
    rewards = [sample["reward"] for sample in lines(runs / "scored/eval/step_000000.jsonl")]
    for name, of_pair in (("pass@2", lambda pair: float(max(pair) >= 0.5)), ("reward/mean", statistics.mean)):
        by_prompt = [of_pair(pair) for pair in batched(rewards, 2)]
        assert len(set(by_prompt)) > 1 and row[f"eval/{name}"] == pytest.approx(statistics.mean(by_prompt))
        assert row[f"eval/{name}/stderr"] == pytest.approx(statistics.stdev(by_prompt) / math.sqrt(len(sums)))

    code, output = command("train", "--resume-from", run.path / "checkpoints" / "step_000001", "--out", runs / "same")
    assert code == 0, output
    assert_identical(weights(runs / "same" / "hf"), weights(run.path / "hf"))
    assert [row["step"] for row in lines(runs / "same" / "metrics.jsonl")] == [0, 1, 2, 3]

    documented(tmp_path, "Pick the best")
    step = max(run.metrics[1:], key=lambda row: row["eval/reward/mean"])["step"]
    stored = {
        key.removeprefix("policy/"): value for key, value in run.stored(step).items() if key.startswith("policy/")
    }
    assert_identical(weights(tmp_path / "models" / "best"), stored)
    guessed = [int(row["guess"]) == row["answer"] for row in sums]
    for more, right in (((), [True] * len(sums)), (("--response-column", "guess"), guessed)):
        figures = re.search("^math (.*)", documented(tmp_path, "Try a reward", *more), re.MULTILINE)[1].split()
        assert list(map(float, figures)) == [len(sums), 0, statistics.mean(right), min(right), max(right)]
    assert contents(run.path) == before


@slow
def test_continuing_branching_comparing_and_exporting(job, tmp_path):
    settings = job(
        "runs/first", steps=2, save_every=1, keep_checkpoints=1, keep_best="min:length/mean", max_new_tokens=2
    )
    run, runs = Run(1, settings | {"sampling_options": {"ignore_eos": True}}), tmp_path / "runs"
    assert "Branching with changes to --lr" in documented(tmp_path, "Branch")
    assert [row["lr"] for row in lines(runs / "slower" / "metrics.jsonl")][1:3] == [1e-3, 5e-7]
    documented(tmp_path, "Continue")
    assert run.metrics[-1]["step"] == 20
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step_000001", "step_000020"]
    documented(tmp_path, "Compare")
    assert re.search("Settings that differ.*<td>lr</td>", (run.path / "report.html").read_text(), re.DOTALL)
    documented(tmp_path, "Export")
    assert_identical(weights(tmp_path / "models" / "first"), weights(run.path / "hf"))
    for words, message in {
        ("--resume-from", run.path, "--out", run.path / "inner"): "is inside the run",
        ("--resume-from", run.path, "--out", runs / "other", "--lora-rank", 2): "A branch cannot differ",
        ("--resume-from", runs / "slower", "--out", run.path): "not last started with this --resume-from",
        ("--resume-from", run.path / "hf", "--out", runs / "other"): "neither a checkpoint nor a run",
    }.items():
        code, output = command("train", *words)
        assert code == 2 and message in output, output
    assert not (run.path / "inner").exists()


NOTES = """
import json

def note(prompts, completion_ids):
    with open(__file__ + ".jsonl", "a") as file:
        file.writelines(json.dumps(pair) + "\\n" for pair in zip(prompts, completion_ids))
    return [0.0] * len(prompts)
"""


@torch.no_grad()
def divergence(student, teacher, samples):
    """The mean, over the tokens that the student drew, of its log-prob less the teacher's."""
    plain = oracle.Oracle(oracle.load(student), teacher=oracle.load(teacher))
    gaps = [plain.logprobs(plain.policy, s)[0] - plain.logprobs(plain.teacher, s)[0] for s in samples]
    return pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)  # float32 log-probs of two implementations


@pytest.mark.parametrize(
    ("student", "teacher", "size", "layout"),
    [
        ("gemma3", "glm4_moe", 2, {"tp": 2, "rollout_tp": 1}),
        pytest.param("nemotron_h", "llama", 2, {"tp": 2, "adam_eps": 1e-4}, marks=slow),
        pytest.param("llama", "qwen3_5", 4, {"tp": 2, "pp": 2}, marks=slow),
    ],
)
def test_distillation_alone_and_its_evaluation(job, model, tmp_path, student, teacher, size, layout):
    student, teacher = str(model(student)), str(model(teacher))
    settings = job(model=student, teacher_model=teacher, reward=[], samples_per_prompt=1, prompts_per_step=8, **layout)
    run = Run(size, settings | {"eval_data": settings["data"], "eval_samples": 2, "lr": 3e-3})
    run.assert_matches_the_oracle()
    assert "no learning signal" not in run.output and run.metrics[-1]["teacher/kl"] > 0
    assert run.metrics[1]["teacher/kl"] == divergence(student, teacher, run.rollouts(1))
    (tmp_path / "notes.py").write_text(NOTES)  # an evaluation saves no ids

    def on_rank():
        from megarl.cli import main

        words = ["--config", run.path / "config.yaml", "--model", run.path / "checkpoints" / "step_000002"]
        words += ["--reward", f"{tmp_path}/notes.py:note", "--out", tmp_path / "scored"]
        return main(["eval", *map(str, words)])

    ranks = Ranks(2, on_rank)
    assert ranks.results() == [0, 0], ranks.output
    (row,) = lines(tmp_path / "scored" / "metrics.jsonl")
    assert row["eval/teacher/kl"] == pytest.approx(run.metrics[-1]["eval/teacher/kl"], abs=1e-4)
    encode = transformers.AutoTokenizer.from_pretrained(student).apply_chat_template
    drawn = [
        {"prompt_ids": encode(prompt, add_generation_prompt=True)["input_ids"], "response_ids": ids}
        for prompt, ids in lines(tmp_path / "notes.py.jsonl")
    ]
    assert len(drawn) == 20 and row["eval/teacher/kl"] == divergence(run.path / "hf", teacher, drawn)


def test_a_teacher_with_another_tokenizer_is_refused_by_name(job, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", "qwen2")
    stored = json.loads((teacher / "tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(stored))
    error = refusal(job(teacher_model=str(teacher)))
    assert f"--teacher-model {teacher} has another tokenizer" in error and "'b' there, and 'a' here" in error


def test_the_standard_error_is_over_prompts():
    rewards = [[1, 1], [0, 0], [1, 0], [1, 1]]
    samples = [scored(g, reward=r) for g, own in enumerate(rewards) for r in own]
    metrics = eval_metrics(samples, 2, {"": 1.0})
    assert metrics["eval/reward/mean/stderr"] == pytest.approx(statistics.stdev([1, 0, 0.5, 1]) / 2)
    assert (metrics["eval/pass@2"], metrics["eval/pass@2/stderr"]) == (
        0.75,
        pytest.approx(statistics.stdev([1, 0, 1, 1]) / 2),
    )


@pytest.mark.parametrize(("setting", "step"), [("a", 2), ("min:a", 3), ("a/kl", 3), ("max:a/kl", 2)])
def test_which_step_is_best(setting, step):
    progress = Progress()
    for progress.step, value in enumerate([float("nan"), 5, 1, 5, 1], 1):
        best_checkpoint.note(setting, {"a": value, "a/kl": value}, progress)
    assert progress.best["step"] == step


def test_the_version_names_the_stack():
    code, output = command("--version")
    assert code == 0 and re.search(
        r"megarl \d.*megatron-core \d.*vllm \d.*transformers \d.*torch \d", output, re.DOTALL
    )
