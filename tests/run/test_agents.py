"""Whole runs of agents on other people's clients, against a plain replay of what they saved."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers
from PIL import Image

from megarl.cli import main
from tests.run.test_carrying import assert_matches_each_version
from tests.run.test_images import watch
from tests.support import episodes, oracle, tiny, vision
from tests.support.episodes import call
from tests.support.learn import assemble
from tests.support.ranks import ROOT
from tests.support.runs import Run

CLIENTS = """
import agents, anthropic

@agents.function_tool
def add(a: int, b: int) -> int:
    '''Adds.'''
    return a + b

AGENT = agents.Agent(name="adder", instructions="Add.", tools=[add])

async def with_sdk(question, streams):
    try:
        if not streams:
            return (await agents.Runner.run(AGENT, question)).final_output
        result = agents.Runner.run_streamed(AGENT, question)
        async for _ in result.stream_events():
            pass
        return result.final_output
    except (agents.ModelBehaviorError, agents.MaxTurnsExceeded):
        return ""

async def with_anthropic(question, forces):
    client, chat = anthropic.AsyncAnthropic(), [{"role": "user", "content": question}]
    request = {"model": "m", "max_tokens": 30, "tools": [{"name": "add", "input_schema": {"type": "object"}}]}
    for turn in range(4):
        if forces and turn < 2:
            async with client.messages.stream(**request, messages=chat, tool_choice={"type": "any"}) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(**request, messages=chat)
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            break
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": str(c.input.get("a", 0) + 1)} for c in calls]
        chat += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    if forces:
        reply = await client.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": "Anew"}])
    return "".join(block.text for block in reply.content if block.type == "text")

async def run(row, base_url, api_key):
    client = with_sdk if row["answer"] < 2 else with_anthropic
    return len(await client(row["question"], row["answer"] % 2)) / 10
"""
SEEING = """
import anthropic, openai

async def run(row, base_url, api_key):
    urls, text = row["images"], "Look"
    again = (urls or [None])[0]
    if row["question"].startswith("a"):
        client = openai.OpenAI().chat.completions
        first = client.create(model="m", messages=row["prompt"], max_tokens=4).choices[0].message
        more = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": again}}]}
        text = client.create(model="m", messages=[*row["prompt"], first, more], max_tokens=4).choices[0].message.content
    elif row["answer"]:
        client = openai.OpenAI().responses
        parts = [*({"type": "input_image", "image_url": url} for url in urls), {"type": "input_text", "text": "What?"}]
        first = client.create(input=[{"role": "user", "content": parts}], max_output_tokens=4)
        more = [{"role": "user", "content": parts[:1]}]
        text = client.create(input=more, previous_response_id=first.id, max_output_tokens=4).output_text
    else:
        client = anthropic.Anthropic().messages
        assert again.startswith("data:image/png;base64,")
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": again[22:]}}
        chat = [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]
        chat.append({"role": "assistant", "content": client.create(model="m", messages=chat, max_tokens=4).content})
        chat.append({"role": "user", "content": [image]})
        text = client.create(model="m", messages=chat, max_tokens=4).content[0].text
    return sum(map(ord, text)) / 500
"""


@pytest.fixture
def settings(job, tmp_path):
    (tmp_path / "clients.py").write_text(CLIENTS)
    model = episodes.save(tmp_path / "model", [call("add", a=a, b=1) for a in range(14)], "qwen3_moe")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": f"Q{n}", "answer": n} for n in range(4)])
    base = {"model": str(model), "data": str(data), "agent": f"{tmp_path}/clients.py:run", "reward": None}
    return job(**base, steps=1, prompts_per_step=4, max_prompt_tokens=60, max_new_tokens=200, routing_replay=True)


def assert_same_gradient(folder, plain):
    gradient = assemble(torch.load(folder / "gradient_0.pt"))
    oracle.assert_close(gradient, plain.gradients["policy"][0])


def test_the_agents_sdk_and_anthropics_client_train_as_the_oracle_does(settings, tmp_path):
    run = Run(1, settings, lambda: watch(tmp_path))
    run.assert_matches_the_oracle()
    rows = run.rollouts(1)
    plain = oracle.Oracle(oracle.load(settings["model"]), **run.settings)
    plain.step(rows)
    assert_same_gradient(tmp_path, plain)
    assert not any("error" in row for row in rows) and run.metrics[0]["moe/routing_mismatch"] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    for client in range(4):
        own = [row for row in rows if row["answer"] == client]
        assert set(Counter(row["episode"] for row in own).values()) == {2 if client == 3 else 1}
        assert any(row["advantage"] and any(m["role"] == "tool" for m in row["messages"]) for row in own)
    for row in rows:
        pairs = zip(row["response_ids"], row["loss_mask"], strict=True)
        unsampled = tokenizer.decode([token for token, counts in pairs if not counts])
        assert all(f"t:{m['content']}<end>" in unsampled for m in row["messages"] if m["role"] == "tool")
        if row["answer"] == 3 and "Anew" not in row["prompt"]:
            assert unsampled.count(call("add")[:-14]) == 2 and not row["loss_mask"][0]
    assert run.output.count("How long the model thinks") == 1


def test_the_report_shows_an_agents_sequences_apart(tmp_path):
    sequences = [{"prompt": f"<i>ask {n}", "messages": [{"role": "assistant", "content": f"say {n}"}]} for n in (1, 2)]
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": 1}])
    tiny.write_rows(tmp_path / "samples.jsonl", [{"step": 1, "reward": 1, "sequences": sequences}])
    main(["report", str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    order = ["Sequence 1 of 2", "&lt;i&gt;ask 1", "say 1", "Sequence 2 of 2", "&lt;i&gt;ask 2", "say 2"]
    assert all(page.index(one) < page.index(other) for one, other in pairwise(order))


@pytest.mark.slow
def test_forced_tokens_in_carried_episodes_with_a_critic_and_a_resume(settings, tmp_path):
    data = tiny.write_rows(tmp_path / "forced.jsonl", [{"question": f"Q{n}", "answer": 3} for n in range(12)])
    settings |= {"data": str(data), "max_staleness": 1, "prompts_per_step": 2, "samples_per_prompt": 3, "algo": "ppo"}
    settings["routing_replay"] = False  # the oracle would not take the experts that older weights chose
    Run(1, settings | {"steps": 1})
    run = Run(1, settings | {"steps": 3})
    assert_matches_each_version(run)
    rows = [row for step in (1, 2, 3) for row in run.rollouts(step)]
    assert not any("error" in row for row in rows) and any(len(set(row["versions"])) > 1 for row in rows)
    main(["report", str(run.path)])
    assert "Sequence 2 of 2" in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_images_reach_the_agent_and_the_model_through_each_api(job, tmp_path):
    model = vision.save(tmp_path / "model", "qwen3_vl")
    (tmp_path / "seeing.py").write_text(SEEING)
    vision.write_rows(tmp_path)
    rows = [("<image>What?", [0]), ("<image>What?", [1]), ("a<image>b<image>c", [2, 3])]
    rows = [{"question": q, "images": [f"images/{n}.png" for n in ns], "answer": ns[0]} for q, ns in rows]
    data = tiny.write_rows(tmp_path / "seen.jsonl", rows)
    settings = job(model=str(model), data=str(data), agent=f"{tmp_path}/seeing.py:run", reward=None, steps=1)
    run = Run(1, settings | {"max_prompt_tokens": 70, "max_new_tokens": 50}, lambda: watch(tmp_path))
    policy = oracle.load(model)
    for name, weight in policy.named_parameters():
        weight.requires_grad_("visual" not in name)
    samples = []
    for sample in run.rollouts(1):
        again = Image.open(tmp_path / rows[sample["row"]]["images"][0])
        seen, ids = vision.processed(model, data, sample, [again])
        assert sample["prompt_ids"] == ids and len(sample["pictures"]) == len(rows[sample["row"]]["images"]) + 1
        samples.append(seen)
    plain = oracle.Oracle(policy, **run.settings)
    for sample in plain.step(samples):
        torch.testing.assert_close(oracle.chosen(sample, sample["logprobs"]), sample["old"], atol=1e-3, rtol=0)
    assert len(samples) == 12
    assert_same_gradient(tmp_path, plain)


@pytest.mark.slow
@pytest.mark.parametrize("example", ["agents_sdk", "anthropic_client"])
def test_the_examples_run(settings, example):
    run = Run(1, settings | {"agent": f"{ROOT}/examples/episodes/{example}.py:run", "prompts_per_step": 2})
    assert run.metrics[0]["tools/add/calls"] > 0 and run.metrics[0]["reward/failures"] == 0
    assert len(run.rollouts(1)) == 8 and run.metrics[0]["turns/mean"] > 1
