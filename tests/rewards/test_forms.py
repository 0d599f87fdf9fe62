"""Other trainers' data and reward code, unchanged, in whole runs."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.parquet
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.commands import command
from tests.support.runs import Run, refusal, weights
from tests.support.servers import completion, serving

VERL = """
import os

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    with open(__file__ + ".calls", "a") as calls:
        calls.write("x")
    return {"score": len(solution_str) + ground_truth["target"], "index": extra_info["index"], "pred": data_source}
"""
TRL = """
import asyncio

def ranks(completions, **kwargs):
    assert kwargs["trainer_state"].global_step == 0 and completions[0][0]["role"] == "assistant"
    kwargs["log_metric"]("size", len(completions))
    return list(range(len(completions)))

async def only_even(prompts, completions, task):
    await asyncio.sleep(0)
    lengths = [len(p[0]["content"]) + len(c[0]["content"]) for p, c in zip(prompts, completions)]
    return [length if t == "even" else None for length, t in zip(lengths, task)]

class Scaled:
    def __call__(self, completion_ids, scale):
        return [len(ids) * factor for ids, factor in zip(completion_ids, scale)]

scaled = Scaled()
"""
SWIFT = """
from swift.plugin import ORM, orms

class Matches(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [len(text.strip()) + int(wanted) for text, wanted in zip(completions, solution)]

orms["external_matches"] = Matches
"""


def chat(text):
    return [{"role": "user", "content": text}]


def run_with(job, tmp_path, data, code, *names, size=2, **settings):
    (tmp_path / "mine.py").write_text(code)
    rewards = [f"{tmp_path}/mine.py:{name}" for name in names]
    run = Run(size, job(data=str(data), reward=rewards, steps=1, shuffle=False, **settings))
    return run.metrics[0], run.rollouts(1)


def test_verl(job, tmp_path):
    rows = [
        {
            "prompt": chat("q"),
            "data_source": "ab"[n % 2],
            "reward_model": {"ground_truth": {"target": 100 * n}},
            "extra_info": {"index": n},
        }
        for n in range(3)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "verl.parquet")
    metrics, samples = run_with(job, tmp_path, tmp_path / "verl.parquet", VERL, "compute_score", size=4, tp=2)
    assert [s["reward"] for s in samples] == [len(s["response"]) + 100 * s["group"] for s in samples]
    assert [s["group"] for s in samples] == [0] * 4 + [1] * 4 + [2] * 4, "equal prompts are separate groups"
    assert metrics["reward/compute_score/index"] == 1 and 100 <= metrics["source/b/reward/mean"] <= 112
    assert (tmp_path / "mine.py.calls").read_text() == "x" * 12


def test_trl_with_three_weighted_rewards(job, tmp_path):
    data = tiny.write_rows(
        tmp_path / "trl.jsonl", [{"prompt": chat("abc"), "task": t, "scale": 3} for t in ("even", "odd", "even")]
    )
    metrics, samples = run_with(job, tmp_path, data, TRL, "ranks", "only_even", "scaled", reward_weights=[1, 0.5, -2])
    for number, sample in enumerate(samples):
        even = 0.5 * (3 + len(sample["response"])) * (sample["group"] != 1)
        assert sample["reward"] == number + even - 6 * len(sample["response_ids"])
    assert metrics["reward/ranks/mean"] == 5.5 and metrics["reward/ranks/size"] == 12


def test_ms_swift(job, tmp_path):
    rows = [
        {"messages": [*chat("q"), {"role": "assistant", "content": "secret"}], "solution": str(n)} for n in range(3)
    ]
    _, samples = run_with(job, tmp_path, tiny.write_rows(tmp_path / "swift.jsonl", rows), SWIFT, "external_matches")
    assert all(s["reward"] == len(s["response"].strip()) + s["group"] and s["prompt"] == "<s>u:q|a:" for s in samples)


def test_an_openrlhf_server_that_fails_once(job, tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(503 if len(requests) == 1 else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"rewards": [len(query) for query in body["query"]]}).encode())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    data = tiny.write_rows(tmp_path / "open.jsonl", [{"input": "q", "label": "7"}] * 3)
    try:
        run = Run(
            2,
            job(
                data=str(data),
                reward=f"http://127.0.0.1:{server.server_port}/get_reward",
                steps=1,
                reward_special_tokens=True,
            ),
        )
    finally:
        server.shutdown()
    queries = [sample["prompt"] + sample["response"] for sample in run.rollouts(1)]
    assert requests == [{"query": queries, "prompts": ["<s>u:q|a:"] * 12, "labels": ["7"] * 12}] * 2
    assert [sample["reward"] for sample in run.rollouts(1)] == [len(query) for query in queries]


def test_failures_are_counted_and_left_out(job, tmp_path):
    code = """
import os, time

def moody(solution_str, ground_truth):
    acts = {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(99), "crash": os.abort, "nan": lambda: float("nan")}
    return acts[ground_truth]() if ground_truth in acts else len(solution_str) + 5
"""
    rows = [{"prompt": "q", "answer": act} for act in ("raise", "hang", "crash", "nan", "a", "b", "c", "d", "e")]
    (tmp_path / "mine.py").write_text(code)
    settings = job(
        data=str(tiny.write_rows(tmp_path / "moods.jsonl", rows)), reward=[f"{tmp_path}/mine.py:moody", "length"]
    )
    settings |= {"prompts_per_step": 9, "samples_per_prompt": 2, "steps": 1, "shuffle": False, "reward_timeout": 2}
    run = Run(1, settings)
    assert [(s["reward"], s["advantage"]) for s in run.rollouts(1)[:8]] == [(None, 0)] * 8
    assert run.metrics[0]["reward/moody/failed"] == 8 and run.metrics[0]["reward/mean"] >= 5
    assert run.output.count("ZeroDivisionError") == 1

    error = Run(1, job("short", reward=[lambda completions: [1.0]]), refused=True).error
    assert "failed on 100%" in str(error) and "expected a list of 12 rewards" in str(error)


def test_bad_rewards_are_refused_together(job, model, tmp_path):
    (tmp_path / "mine.py").write_text("def odd(x, y): ...\ndef needs(completions, level): ...")
    (tmp_path / "broken.py").write_text("import not_installed")
    rewards = [f"{tmp_path}/{name}" for name in ("mine.py:odd", "mine.py:need", "broken.py:f", "gone.py:f")]
    error = refusal(job(reward=[*rewards, f"model:{model()}"]))
    for text in ("--reward-form", "Did you mean needs?", "not_installed", "there is no file", "has no score head"):
        assert text in error
    data = tiny.write_rows(tmp_path / "bare.jsonl", [{"prompt": "a", "answer": 1}, {"prompt": "b", "levels": 1}])
    error = refusal(job(data=str(data), reward=["math", f"{tmp_path}/mine.py:needs"]))
    assert "bare.jsonl, line 2 has none" in error and "Did you mean levels?" in error


def test_any_other_classifier_sees_the_response_cut_to_its_limit(job, tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    plain = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=131, max_position_embeddings=5, initializer_range=0.5, **shape)
    ).eval()
    plain.save_pretrained(tmp_path / "bert")
    (tokenizer := tiny.tokenizer(None)).save_pretrained(tmp_path / "bert")
    run = Run(1, job(reward=f"model:{tmp_path}/bert", steps=1, reward_workers=1))
    assert "model sees the response alone. To add the prompt" in run.output
    for sample in run.rollouts(1):
        ids = torch.tensor([tokenizer.encode(sample["response"])[:5]])
        assert sample["reward"] == pytest.approx(plain(ids).logits[0, -1].item(), abs=1e-5)


TINY_ZERO = """
def compute_score(solution_str, ground_truth, method="strict", format_score=0.1, score=1.0):
    if "Assistant:" not in solution_str:
        return 0
    return len(solution_str.split("Assistant:", 1)[1])
"""


def test_a_scorer_that_needs_the_prompt_is_told_which_flags_give_it(job, tmp_path):
    data = tiny.write_rows(tmp_path / "zero.jsonl", [{"prompt": chat("User: q Assistant:"), "answer": 1}] * 3)
    (tmp_path / "mine.py").write_text(TINY_ZERO)
    settings = job(data=str(data), reward=[f"{tmp_path}/mine.py", "length"], steps=1)
    run = Run(1, settings)
    assert "compute_score gave all 12 samples of the first step the score 0" in run.output
    assert repr(run.rollouts(1)[0]["response"]) in run.output
    assert "--reward-text full" in run.output and "--chat-template none" in run.output
    run = Run(1, settings | {"out": str(tmp_path / "told"), "chat_template": "none", "reward_text": "full"})
    for sample in run.rollouts(1):
        length = 1 - len(sample["response_ids"]) / 12
        assert sample["scores"] == {"compute_score": len(sample["response"]), "length": length}
        assert sample["answer"] == 1 and sample["source"] == "" and sample["row"] in range(3)
    assert "compute_score gave all" not in run.output


@pytest.mark.parametrize(("prefix", "text"), [("value_head", None), ("score", "full")])
def test_an_openrlhf_reward_model(job, tmp_path, prefix, text):
    folder = tiny.save(tmp_path / "rm", "llama", "SequenceClassification", seed=5, num_labels=1, pad_token_id=2)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    save_file({k.replace("score", prefix): t for k, t in weights(folder).items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["RewardModel"]}
    config |= {"value_head_prefix": prefix, "normalize_reward": True, "mean": 0.5, "std": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink()
    data = tiny.write_rows(tmp_path / "open.jsonl", [{"prompt": "q?"}] * 3)
    kwargs = {"model": {"text": text}}
    run = Run(1, job(data=str(data), reward=f"model:{folder}", reward_kwargs=kwargs, steps=1, max_new_tokens=5))
    assert "model sees the prompt and " in run.output
    tokenizer = tiny.tokenizer()

    def wanted(shown):
        shown = shown.rstrip("\n")
        ids = tokenizer.encode(f"q?{shown}" + ("" if shown.endswith("</s>") else " </s>"))
        return pytest.approx((plain.score(plain.model(torch.tensor([ids]))[0][0, -1]).item() - 0.5) / 2, abs=1e-4)

    for sample in run.rollouts(1):
        raw = tokenizer.decode([i for i in sample["response_ids"] if i < 101])
        assert sample["reward"] == wanted(sample["response"] if text else raw)
    if text:
        flags = ["--reward-kwargs", json.dumps(kwargs), "--response-column", "prompt", "--json"]
        output = command("score", "--data", data, "--reward", f"model:{folder}", *flags)[1]
        assert json.loads(output.splitlines()[-1])["reward"] == wanted("q?")


def test_credentials_are_never_stored_shown_or_compared(job, tmp_path, monkeypatch):
    (tmp_path / "rubric.txt").write_text("Be fair.")
    (tmp_path / "mine.py").write_text(
        "def mine(solution_str, api_key):\n    if len(solution_str) % 7 == 5: raise ValueError(api_key)\n    return 1"
    )
    requests = []

    def answer(request, body):
        requests.append(f"{request.path} {dict(request.headers)}")
        if request.path.startswith("/v1"):
            return completion("1") if len(requests) % 9 else (401, {"error": requests[-1]})
        return 200, {"rewards": list(range(len(body["query"])))}

    def settings(address, tag, steps):
        server = address.replace("//", f"//me:SECRET{tag}1@") + f"/score?token=SECRET{tag}2&mode=fast"
        kwargs = {"server": {"headers": {"X-Api-Key": f"SECRET{tag}3"}}, "mine": {"api_key": f"SECRET{tag}4"}}
        kwargs["judge"] = {"rubric": str(tmp_path / "rubric.txt"), "model": "m", "key_variable": "OPENAI_API_KEY"}
        rewards = [server, f"judge:{address}/v1?key=SECRET{tag}5", f"{tmp_path}/mine.py:mine"]
        options = {"engine_options": {"hf_token": f"SECRET{tag}6"}, "tensorboard": True, "max_reward_failures": 1}
        return job(reward=rewards, reward_kwargs=kwargs, steps=steps, reward_workers=1, **options)

    def with_a_key():
        os.environ["OPENAI_API_KEY"] = "SECRET7"

    with serving(answer) as address:
        runs = [Run(1, settings(address, tag, steps), with_a_key) for tag, steps in (("a", 1), ("b", 2))]
        runs.append(Run(1, settings(address + "/other", "c", 3), with_a_key, refused=True))
    runs.append(Run(1, {"config": tmp_path / "run" / "config.yaml", "out": tmp_path / "run"}, refused=True))
    assert all(f"SECRET{mark}" in " ".join(requests) for mark in ("a2", "a3", "b2", "b5", "7"))
    assert "differs in --reward" in str(runs[2].error) and "Give --reward again" in str(runs[3].error)
    assert command("report", tmp_path / "run")[0] == 0 and "failed on" in runs[0].output
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    assert not [run.output for run in runs if "SECRET" in f"{run.output}{run.error}"]
