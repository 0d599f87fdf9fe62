"""What --reward code costs a sample, beside running the same program and tests as a bare subprocess."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from megarl.reward_types import RewardContext, RewardInput, RewardSpec
from megarl.rewards.code_reward import CodeReward

SAMPLES = 60
FUNCTION = "def add(a, b):\n    return a + b\n"
PROGRAM = "print(sum(map(int, input().split())))"
ASSERTS = [f"assert add({n}, 1) == {n + 1}" for n in range(3)]
# Each has a row, a solution, and what a subprocess would be given in their place: a source and its inputs.
WORKLOADS = {
    "A function and 3 assertions": ({"test_list": ASSERTS}, FUNCTION, FUNCTION + "\n".join(ASSERTS), [""]),
    "A program and 1 input": ({"inputs": ["1 2"], "outputs": ["3"]}, PROGRAM, PROGRAM, ["1 2"]),
    "A program and 10 inputs": ({"inputs": ["1 2"] * 10, "outputs": ["3"] * 10}, PROGRAM, PROGRAM, ["1 2"] * 10),
}


def bare(source: str, inputs: list[str], *options: str) -> None:
    for stdin in inputs:
        subprocess.run([sys.executable, *options, "-c", source], input=stdin.encode(), capture_output=True, check=True)


def scored(reward: CodeReward, row: dict[str, Any], solution: str) -> None:
    (score,) = reward.score([RewardInput(f"```python\n{solution}\n```", columns=row)], RewardContext())
    if score.value != 1:
        sys.exit(f"A right program got {score}")


def median_milliseconds(ways: dict[str, Callable[[], None]]) -> dict[str, float]:
    """The ways take turns, so that all meet the same machine."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(SAMPLES):
        for name, way in ways.items():
            started = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(values) for name, values in seconds.items()}


def main(folder: Path) -> None:
    reward = CodeReward(RewardSpec("code", "code"))
    results = {
        label: median_milliseconds(
            {
                "reward": partial(scored, reward, row, solution),
                "python": partial(bare, source, inputs),
                "python -S": partial(bare, source, inputs, "-S"),  # without this environment's .pth files
            }
        )
        for label, (row, solution, source, inputs) in WORKLOADS.items()
    }
    (folder / "result.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
