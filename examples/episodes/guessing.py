"""An environment with `reset` and `step`. examples/recipes/guessing.yaml trains on it."""

import re

COLOURS = {"red", "green", "blue", "yellow", "white", "black", "orange", "brown"}


class GuessingGame:
    """The prompt is the same for every secret, so only the hint after a wrong guess can tell which it is."""

    def reset(self, answer: str, thing: str, **row: object) -> str:
        self.secret, self.thing = answer, thing
        return "Name a color in one word."

    def step(self, reply: str) -> tuple[str, float, bool]:
        if COLOURS.intersection(re.findall(r"[a-z]+", reply.lower())) == {self.secret}:
            return "Right.", 1.0, True
        return f"No. What color is {self.thing}?", 0.0, False
