"""The public `Generator`, and the two scripts of examples/scripts/."""

import ast
import json
import runpy
import subprocess
import sys
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import megarl
from tests.api.test_trainer import SIZES, plain_logprobs
from tests.support import oracle, tiny
from tests.support.ranks import ROOT, Ranks, own_network
from tests.support.runs import Run, assert_identical, assert_same_change, weights

SCRIPTS = ROOT / "examples" / "scripts"
GAME = """
class Game:
    def reset(self, secret, seed):
        return f"{secret}{seed}"

    def step(self, reply):
        return "ok", 1.5, False
"""


def example(name):
    return SimpleNamespace(**runpy.run_path(SCRIPTS / f"{name}.py"))


@pytest.mark.parametrize("path", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_uses_public_names_alone(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "megarl"
    }
    assert used and used <= set(megarl.__all__) and "from megarl" not in path.read_text()


def test_every_rank_gets_every_trajectory_in_order(model):
    folder, chat = model(), [{"role": "user", "content": "Hi"}]
    requests = [megarl.RolloutRequest([5] * (9 - n), seed=n, max_new_tokens=20 - n) for n in range(7)]
    requests += [requests[0], *(megarl.RolloutRequest(messages=chat) for _ in range(2))]

    def script():
        with megarl.setup(SIZES | {"model": folder, "temperature": 0.8, "engine_sequences": 2}) as (_, generator):
            trajectories = generator.generate(requests)
            assert generator.generate([]) == [] and [one.request for one in trajectories] == requests
            sequences = [trajectory.sequences[0] for trajectory in trajectories]
            return [(s.ids, s.loss_mask, s.logprobs, t.text) for s, t in zip(sequences, trajectories, strict=True)]

    found, other = Ranks(2, script).results()
    assert found == other and found[7][0] == found[0][0] and found[8][0] != found[9][0]
    plain, tokenizer = oracle.load(folder), tiny.tokenizer()
    for request, (ids, mask, logprobs, text) in zip(requests, found, strict=True):
        prompt = request.prompt_ids or tokenizer.encode("u:Hi|a:")
        response = ids[len(prompt) :]
        assert ids[: len(prompt)] == prompt and mask == [0] * len(prompt) + [1] * len(response)
        assert len(response) == (request.max_new_tokens or 20) or response[-1] in (2, 3)
        assert text == tokenizer.decode([i for i in response if i < len(tokenizer) and i not in (2, 3)])
        wanted = plain_logprobs(plain, megarl.Datum(ids, mask)).detach()
        torch.testing.assert_close(torch.tensor(logprobs), wanted, atol=1e-3, rtol=0)


def test_a_request_can_be_an_episode(model, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    settings = SIZES | {
        "model": model(),
        "environment": f"{tmp_path}/game.py:Game",
        "max_turns": 2,
        "stop": list("abcdefgh"),
    }

    def script():
        with megarl.setup(settings | {"max_new_tokens": 100}) as (_, generator):
            with pytest.raises(megarl.UsageError, match="Give messages"):
                generator.generate([megarl.RolloutRequest([5])])
            chat = [{"role": "user", "content": "Go "}]
            (one,) = generator.generate(
                [megarl.RolloutRequest(messages=chat, columns={"secret": "x"}, environment_seed=7)]
            )
            return generator.tokenizer.decode(one.sequences[0].prompt.ids), one.reward, one.sequences[0].loss_mask

    ((prompt, reward, mask),) = Ranks(1, script).results()
    assert "Go x7" in prompt and reward == 3 and [value for value, _ in groupby(mask)] == [0, 1, 0, 1]


def test_the_grpo_example_gives_a_built_in_runs_weights(job, tmp_path):
    settings = job(tp=2, pp=2)
    run = Run(4, settings)

    def as_pair(row):
        mask = [0] * len(row["prompt_ids"]) + row["loss_mask"]
        return SimpleNamespace(ids=row["prompt_ids"] + row["response_ids"], loss_mask=mask), row["reward"]

    steps = [
        [list(map(as_pair, rows)) for _, rows in groupby(run.rollouts(n), lambda row: row["group"])] for n in (1, 2)
    ]

    def script():
        with megarl.setup(settings | {"out": tmp_path / "own"}) as (trainer, _):
            norms = [example("grpo").update(trainer, groups, settings["lr"])["grad_norm"] for groups in steps]
            trainer.export(tmp_path / "own" / "hf")
        return norms

    assert Ranks(4, script).results()[0] == pytest.approx([row["grad_norm"] for row in run.metrics], rel=1e-5)
    assert_same_change(weights(settings["model"]), weights(tmp_path / "own" / "hf"), weights(run.path / "hf"), 1e-3)


def test_both_examples_run_and_rejection_sampling_resumes(job, tmp_path):
    recipe = job(steps=2)

    def rejection(out, steps):
        def script():
            example("rejection_sampling").main(recipe | {"steps": steps}, tmp_path / out, lambda text, _: len(text) % 2)

        ranks = Ranks(1, script)
        ranks.results()
        return ranks.output

    assert "step 2" not in rejection("resumed", 1) and "step 1" not in rejection("resumed", 2)
    assert "step 2  kept" in rejection("whole", 2)
    assert_identical(weights(tmp_path / "resumed" / "hf"), weights(tmp_path / "whole" / "hf"))
    assert not torch.equal(*(weights(f)["model.norm.weight"] for f in (recipe["model"], tmp_path / "whole" / "hf")))
    Ranks(1, lambda: example("grpo").main(recipe, tmp_path / "grpo")).results()
    assert weights(tmp_path / "grpo" / "hf").keys() == weights(recipe["model"]).keys()


@pytest.mark.slow
def test_the_grpo_example_learns_the_demos_task(tmp_path):
    def call(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def held_out(model, out):
        call(ROOT / "tools" / "evaluate.py", "--config", recipe, "--model", model, "--out", out)
        return json.loads((tmp_path / out / "metrics.jsonl").read_text())["eval/reward/mean"]

    recipe = ROOT / "examples" / "recipes" / "demo.yaml"
    call(ROOT / "tools" / "prepare_data.py", "sums", "data/sums")
    before = held_out("HuggingFaceTB/SmolLM2-135M-Instruct", "before")
    call(
        "-m", "torch.distributed.run", "--nproc-per-node", 2, SCRIPTS / "grpo.py", recipe, "own", preexec_fn=own_network
    )
    after = held_out("own/hf", "after")
    print(f"held-out reward {before} before, {after} after")
    assert after > before + 0.2
