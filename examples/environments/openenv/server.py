"""A small OpenEnv server on loopback, with a session for each episode: python server.py [PORT]"""

import random
import re
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

GUESSES = 3


class Guess(Action):
    message: str


class Hint(Observation):
    message: str


class HigherOrLower(Environment):
    """The last guess earns 1 if it is right, and less the further off it is."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **_: object) -> Hint:
        self.secret = random.Random(seed).randint(1, 9)
        self.guesses = 0
        return Hint(message="Guess my number from 1 to 9. Reply with one digit.")

    def step(self, action: Guess, **_: object) -> Hint:
        self.guesses += 1
        digit = re.search("[1-9]", action.message)
        miss = int(digit[0]) - self.secret if digit else 9
        if miss == 0 or self.guesses == GUESSES:
            return Hint(message="The end.", reward=1 - abs(miss) / 9, done=True, metadata={"found": miss == 0})
        return Hint(message=("Lower." if miss > 0 else "Higher.") if digit else "Reply with one digit.", reward=0)

    @property
    def state(self) -> State:
        return State(step_count=self.guesses)


if __name__ == "__main__":
    app = create_fastapi_app(HigherOrLower, Guess, Hint, max_concurrent_envs=1024)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
