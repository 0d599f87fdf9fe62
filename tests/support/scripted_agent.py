"""An agent's episode in which the test is the client. The process and the endpoint are real, and the turns scripted."""

import threading
from concurrent.futures import Future
from contextlib import contextmanager
from multiprocessing.connection import Listener

from megarl.config.root_config import Config
from megarl.environments.process_pool import EnvironmentPool
from megarl.rollout.agent import follow_agent
from megarl.rollout.episode_state import Episode, EpisodeConfig, SampledTurn
from megarl.trajectories import FinishReason, Prompt, RolloutRequest, SampleKey, Tokens

RELAY = """
import os
from multiprocessing.connection import Client

AT_IMPORT = dict(os.environ)

async def run(row, base_url, api_key):
    with Client(row["test"]) as test:
        test.send((row, base_url, api_key, dict(os.environ), AT_IMPORT))
        if test.recv() == "raise":
            raise RuntimeError("gave up")
    return 1.0
"""


class Relay:
    def __init__(self, folder, **settings):
        (folder / "relay.py").write_text(RELAY)
        self.settings = Config(agent=f"{folder}/relay.py:run", **settings)
        self.pool = EnvironmentPool(self.settings)
        self.close = self.pool.close

    def config(self, chat_tokenizer, max_prompt_tokens=4000, max_new_tokens=4000, **settings):
        limits = max_prompt_tokens, max_new_tokens
        return EpisodeConfig(self.settings.replace(**settings), chat_tokenizer, *limits, environments=self.pool)


class Played:
    """`turns` are texts, with their end token if they have one. `trajectory` is there once the episode is over."""

    def __init__(self, config, turns, prompt):
        self.episode = Episode(RolloutRequest.for_row(prompt, SampleKey(), 0), config)
        self.tokenizer = config.chat_tokenizer.tokenizer
        self.turns = list(turns)
        self.requests = []
        self.ending = "return"
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.trajectory = None

    def drive(self):
        steps = follow_agent(self.episode)
        value = None
        try:
            while True:
                wanted = steps.send(value)
                value = wanted.result() if isinstance(wanted, Future) else self.sample(wanted)
                self.may_answer.wait()
        except StopIteration:
            self.trajectory = self.episode.trajectory()

    def sample(self, request):
        self.requests.append(request)
        whole = self.tokenizer.encode(self.turns.pop(0), add_special_tokens=False)
        ids = whole[: request.max_tokens]
        reason = FinishReason.STOPPED if ids == whole else FinishReason.TRUNCATED
        return SampledTurn(Tokens.sampled(ids, [-n / 4 for n in range(len(ids))], version=3), reason)

    def texts(self):
        return [self.tokenizer.decode(sequence.ids) for sequence in self.trajectory.sequences]

    def sampled(self):
        responses = [sequence.response for sequence in self.trajectory.sequences]
        return [self.tokenizer.decode(response.ids[response.loss_mask]) for response in responses]


@contextmanager
def playing(config, *turns, prompt=None):
    with Listener(family="AF_UNIX") as listener:
        prompt = prompt or Prompt(0, [1], "")
        prompt.columns["test"] = listener.address
        played = Played(config, turns, prompt)
        driver = threading.Thread(target=played.drive, daemon=True)
        driver.start()
        with listener.accept() as agent:
            played.row, played.base_url, played.api_key, played.environ, played.environ_at_import = agent.recv()
            try:
                yield played
            finally:
                played.may_answer.set()
                agent.send(played.ending)
    driver.join(60)
