"""What an environment or an agent may rely on. Their processes are real, and the model's turns are scripted."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing

import pytest

from megarl.config.root_config import Config
from megarl.data.chat_template import Template
from megarl.data.end_of_turn import closing_text
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments import process_pool
from megarl.rollout.agent import MAX_REFUSALS, follow_agent
from megarl.rollout.episode_state import Episode, EpisodeConfig, SampledTurn
from megarl.rollout.tool_and_env_loop import converse
from megarl.trajectories import FinishReason, Prompt, RolloutRequest, SampleKey, Tokens
from tests.support import tiny

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no shouting') if m.content == 'SHOUT' }}"
    "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
CODE = """
import json, pathlib, random, time, urllib.request
import numpy as np

AT_IMPORT = [np.random.default_rng(), np.random.default_rng(0), np.random.RandomState(), random.Random()]

def draws(*more):
    return json.dumps([float(source.random()) for source in (random, np.random, *AT_IMPORT, *more)])

class Dice:
    def __init__(self):
        self.own = np.random.default_rng()

    def reset(self, seed=None):
        return json.dumps([seed, *json.loads(draws(self.own, random.Random()))])

    def step(self, reply):
        return draws(), 0, False

class Scripted:
    def reset(self, log=None, first=None, then="on", **row):
        self.log, self.then = log, then
        self.note("reset")
        assert first != "raise"
        return first

    def step(self, reply):
        return self.then if self.then != "echo" else reply, 0, False

    def close(self):
        time.sleep(0.3 if self.log else 0)
        self.note("close")

    def note(self, what):
        if self.log:
            with open(self.log, "a") as file:
                print(what, file=file)

async def run(row, base_url, api_key, seed):
    def post(*texts, **more):
        body = json.dumps({"messages": [{"role": "user", "content": text} for text in texts]} | more).encode()
        headers = {"Authorization": f"Bearer {api_key}"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as reply:
            return json.load(reply)["choices"][0]

    if row["act"] == "dice":
        post(json.dumps([seed, *json.loads(draws())]))
        post(draws())
    while row["act"] in ("SHOUT", "two", "slowly"):
        try:
            post("SHOUT" if row["act"] != "two" else "a", n=2 if row["act"] == "two" else 1)
        except urllib.error.HTTPError as error:
            assert error.code == 400
            time.sleep(0.5 * (row["act"] == "slowly"))
    if row["act"] == "huge":
        post("a" * 10**7)
    if row["act"] == "huge later":
        post("a")
        return float(post("b" * 10**7)["finish_reason"] == "length")
    if row["act"] == "parses":
        while True:
            post("a")["message"]["content"][0]
"""
CLIENTS = """
import aiohttp, httpx, openai

CHAT = {"model": "m", "messages": [{"role": "user", "content": "a"}]}

async def run(row, base_url, api_key):
    url, headers = f"{base_url}/chat/completions", {"Authorization": f"Bearer {api_key}"}
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=5, max_retries=0)
    if row["act"] == "openai":
        text = (await client.chat.completions.create(**CHAT)).choices[0].message.content
    elif row["act"] == "stream":
        chunks = await client.chat.completions.create(**CHAT, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
    elif row["act"] == "httpx":
        text = httpx.post(url, json=CHAT, headers=headers).json()["choices"][0]["message"]["content"]
    elif row["act"] == "refused":
        try:
            shout = [{"role": "user", "content": "SHOUT"}]
            await client.with_options(max_retries=2).chat.completions.create(model="m", messages=shout)
        except openai.BadRequestError:
            text = (await client.chat.completions.create(**CHAT)).choices[0].message.content
    else:
        async with aiohttp.ClientSession() as session, session.post(url, json=CHAT, headers=headers) as reply:
            assert session.timeout.total is None
            text = (await reply.json())["choices"][0]["message"]["content"]
    return float(text == "hi")
"""


class Game:
    """One episode, which can be played as far as a test wants."""

    def __init__(self, players, key=None, prompt="", turn="hi<end>", template=None, **columns):
        self.tokenizer = tiny.tokenizer(TEMPLATE)
        self.dialogue = MultiTurnTokenizer(Template(template or Config(), self.tokenizer), [2, 3])
        self.turn, chat = self.tokenizer.encode(turn, add_special_tokens=False), [{"role": "user", "content": prompt}]
        chat = self.dialogue.template.with_system(chat)
        request = RolloutRequest.for_row(
            Prompt(0, self.dialogue.prompt(chat, {}), chat, columns=columns), key or SampleKey(), 0
        )
        self.episode = Episode(
            request, EpisodeConfig(players.config, self.dialogue, 1000, 1000, environments=players.host)
        )
        self.play = (follow_agent if players.config.has_agent else converse)(self.episode)
        self.wanted = next(self.play)

    def finish(self):
        with pytest.raises(StopIteration):
            while True:
                if not isinstance(self.wanted, Future):
                    self.wanted = self.play.send(
                        SampledTurn(Tokens.sampled(self.turn, [0.0] * len(self.turn)), FinishReason.STOPPED)
                    )
                elif error := self.wanted.exception():
                    self.wanted = self.play.throw(error)
                else:
                    self.wanted = self.play.send(self.wanted.result())
        self.sample = self.episode.trajectory()
        return self.sample

    def text(self):
        sample = self.finish()
        assert not sample.error
        return self.tokenizer.decode(sample.sequences[0].ids)


class Players:
    def __init__(self, **settings):
        self.config = Config(max_turns=2, **settings)
        self.host = process_pool.EnvironmentPool(self.config)
        self.close = self.host.close


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "mine.py").write_text(CODE)
    return path


@pytest.fixture(scope="module")
def scripted(code):
    with closing(Players(environment=f"{code}:Scripted")) as players:
        yield players


@pytest.fixture(scope="module")
def agent(code):
    with closing(Players(agent=f"{code}:run")) as players:
        yield players


def numbers(players, group, number, **options):
    """What the episode drew at its start, and later."""
    sample = Game(players, SampleKey(1, group, 0, number), act="dice", **options).finish()
    return [json.loads(message["content"]) for message in (sample.sequences[0].prompt.content[-1], sample.messages[1])]


def assert_a_group_starts_alike(players):
    (start, later), (same, apart), (other, _) = (numbers(players, *key) for key in ((0, 0), (0, 1), (1, 0)))
    assert start == same and 0 <= start[0] < 2**31 and len(set(start)) == len(start)
    assert not set(start) & set(other) and not set(later) & set(apart + start)
    assert numbers(players, 0, 1) == [same, apart] and numbers(players, 0, 0, seed=7)[0][0] == 7


def test_a_groups_environments_start_alike_on_any_engine(code):
    with closing(Players(environment=f"{code}:Dice")) as one, closing(Players(environment=f"{code}:Dice")) as other:
        assert_a_group_starts_alike(one)
        assert numbers(one, 0, 1) == numbers(other, 0, 1)


def test_a_groups_agents_start_alike(agent):
    assert_a_group_starts_alike(agent)


@pytest.mark.slow
def test_torchs_generators_are_seeded_too(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nOWN = torch.Generator()\n"
        "def draws(): return str([torch.randint(2**31, (), generator=g).item() for g in (None, OWN)])\n"
        "class Dice:\n"
        "    def reset(self, seed): return f'[{seed}, {draws()[1:]}'\n"
        "    def step(self, reply): return draws(), 0, False"
    )
    with closing(Players(environment=f"{tmp_path}/mine.py:Dice")) as players:
        assert_a_group_starts_alike(players)


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("prompt", "first", "wanted"),
    [
        ("", [message("system", "S"), message("user", "U")], "s:S<end>u:U<end>"),
        ("", ([message("user", [{"type": "text", "text": "U"}])], {}), "s:D<end>u:U<end>"),
        ("Q", [message("assistant", "A"), message("human", "U")], "s:D<end>u:Q<end>a:A<end>u:U<end>"),
        ("Q", [message("system", "S"), message("user", "Q"), message("user", "U")], "s:S<end>u:Q<end>u:U<end>"),
        ("Q", message("user", "U"), "s:D<end>u:Q<end>u:U<end>"),
        ("Q", [], "s:D<end>u:Q<end>"),
        ("Q", {"role": "spy"}, "s:D<end>u:Q{'role': 'spy'}<end>"),
    ],
)
def test_messages_from_reset_and_step_are_messages(scripted, prompt, first, wanted):
    then = [message("tool", "T<end>"), message("user", "V")]
    game = Game(scripted, prompt=prompt, template=Config(system_prompt="D"), first=first, then=then)
    assert game.text() == f"{wanted}a:hi<end>t:T<end><end>u:V<end>a:hi<end>"
    assert game.sample.sequences[0].response.ids.tolist().count(3) == 4 and game.sample.messages[1:3] == then
    assert sum(game.sample.sequences[0].loss_mask) == 6


def test_a_broken_list_of_messages_fails_its_episode(scripted):
    error = Game(scripted, then=[message("user", "U"), "V"]).finish().error
    assert "A list of messages has 'V'" in error


@pytest.mark.parametrize(("after", "closes"), [("### End\n", "### End"), ("\n\n", "u:"), ("<end>\n", ""), ("\n", "u:")])
def test_a_templates_closing_text_ends_a_turn_and_is_written_once(scripted, tmp_path, after, closes):
    source = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content + AFTER }}{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    (tmp_path / "own.jinja").write_text(source.replace("AFTER", json.dumps(after)))
    turn = "hi" + (after + "u:").partition(closes or "<end>")[0] + (closes or "<end>")
    game = Game(scripted, prompt="Q", turn=turn, template=Config(chat_template=f"{tmp_path}/own.jinja"), then="echo")
    assert closing_text(game.dialogue.template) == closes
    assert game.text() == f"u:Q{after}a:hi{after}u:hi{after}a:{turn}"


def test_each_reset_gets_one_close(code, tmp_path):
    players, log = Players(environment=f"{code}:Scripted"), tmp_path / "log"
    assert process_pool.tool_schemas(players.config) == {None: []}  # its `close` needs what `reset` sets
    Game(players, log=str(log)).finish()
    assert Game(players, log=str(log), first="raise").finish().error
    Game(players, log=str(log)).wanted.result()  # still under way when the job ends
    players.close()
    assert log.read_text().split() == ["reset", "close"] * 3


def test_an_open_environment_is_closed_when_its_rank_is_killed(code, tmp_path):
    script = f"""
import os
from megarl.config.episodes import EpisodeSettings
from megarl.environments import process_pool, process_messages
process = process_pool.EnvironmentProcess(process_pool.EnvironmentPool(EpisodeSettings(environment="{code}:Scripted")), {{"log": "{tmp_path}/log"}}, process_messages.Seeds(0, 1))
process.send(process.reset_call).result()
os.kill(os.getpid(), 9)
"""  # noqa: E501
    # Its output ends when all of its processes have gone.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert result.returncode == -signal.SIGKILL and (tmp_path / "log").read_text().split() == ["reset", "close"]


@pytest.mark.parametrize(("act", "cause"), [("SHOUT", "no shouting"), ("two", "n must be 1")])
def test_an_agent_that_retries_a_refusal_is_ended_and_the_cause_is_told(agent, capsys, act, cause):
    error = Game(agent, act=act).finish().error
    assert cause in error and f"{MAX_REFUSALS} of its requests" in error and capsys.readouterr().out.count(cause) == 1


@pytest.mark.slow
def test_refusals_do_not_renew_an_agents_timeout(code, capsys):
    with closing(Players(agent=f"{code}:run", tool_timeout=5)) as players:  # half of what its refusals would take
        error = Game(players, act="slowly").finish().error
    assert "no shouting" in error and "--tool-timeout" in error and capsys.readouterr().out.count("no shouting") == 1


def test_a_huge_request_is_not_tokenized_whole(agent):
    for act in ("huge", "huge later"):
        game, lengths = Game(agent, act=act), []

        def counting(text, *args, encode=game.tokenizer.encode, lengths=lengths, **kwargs):
            lengths.append(len(text))
            return encode(text, *args, **kwargs)

        game.tokenizer.encode = counting
        trajectory = game.finish()
        assert 0 < sum(lengths) < 100_000
        assert "--max-prompt-tokens" in trajectory.error if act == "huge" else trajectory.reward == 1


def test_an_agent_that_raises_past_its_limits_is_noted(agent):
    trajectory = Game(agent, act="parses").finish()
    assert "IndexError" in trajectory.cut_off and trajectory.reward is None


def test_a_wait_longer_than_the_clients_timeout_does_not_matter(tmp_path):
    (tmp_path / "clients.py").write_text(CLIENTS)
    with closing(Players(agent=f"{tmp_path}/clients.py:run", tool_timeout=30)) as players:
        games = [Game(players, act=act) for act in ("openai", "stream", "httpx", "aiohttp", "refused")]
        for game in games:
            game.wanted = game.play.send(game.wanted.result())
        for game in games:
            game.wanted.result()  # its request has arrived
        time.sleep(6)  # a training phase, longer than the 5 s of that client and of httpx's default
        trajectorys = [game.finish() for game in games]
    assert [(one.error, one.reward) for one in trajectorys] == [("", 1.0)] * 5
