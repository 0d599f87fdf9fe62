"""Other trainers' data and reward code, unchanged, in whole runs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.parquet
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.runs import Run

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
    error = str(Run(1, job(reward=[*rewards, f"model:{model()}"]), refused=True).error)
    for text in ("--reward-form", "Did you mean needs?", "not_installed", "there is no file", "has no score head"):
        assert text in error
    data = tiny.write_rows(tmp_path / "bare.jsonl", [{"prompt": "a", "answer": 1}, {"prompt": "b", "levels": 1}])
    error = str(Run(1, job(data=str(data), reward=["math", f"{tmp_path}/mine.py:needs"]), refused=True).error)
    assert "bare.jsonl, line 2 has none" in error and "Did you mean levels?" in error


@pytest.mark.parametrize(
    ("labels", "label", "settings"),
    [(1, "", {"tp": 2, "pp": 2}), (3, "LABEL_1", {"pp": 2, "weight_offload": "frozen"})],
)
def test_a_sharded_reward_model_scores_as_transformers_does(job, model, tmp_path, labels, label, settings):
    folder = tiny.save(
        tmp_path / "scorer", "qwen3", "SequenceClassification", seed=5, num_labels=labels, pad_token_id=2
    )
    tokenizer = tiny.tokenizer("{% for m in messages %}[{{ m.content }}]</s>{% endfor %}")
    tokenizer.save_pretrained(folder)
    run = Run(4, job(reward=f"model:{folder}", reward_label=label, eval_data=job()["data"], **settings))
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    for sample in run.rollouts(2):
        text = f"[{sample['prompt'].removeprefix('<s>u:').removesuffix('|a:')}]</s>[{sample['response']}]</s>"
        ids = torch.tensor([own.encode(text, add_special_tokens=False)])
        assert sample["reward"] == pytest.approx(plain(ids).logits[0, labels // 2].item(), abs=1e-4)


def test_any_other_classifier_sees_the_response_cut_to_its_limit(job, tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    plain = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=131, max_position_embeddings=5, initializer_range=0.5, **shape)
    ).eval()
    plain.save_pretrained(tmp_path / "bert")
    (tokenizer := tiny.tokenizer(None)).save_pretrained(tmp_path / "bert")
    for sample in Run(1, job(reward=f"model:{tmp_path}/bert", steps=1, reward_workers=1)).rollouts(1):
        ids = torch.tensor([tokenizer.encode(sample["response"])[:5]])
        assert sample["reward"] == pytest.approx(plain(ids).logits[0, -1].item(), abs=1e-5)
