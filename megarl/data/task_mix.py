"""The mix of tasks: whose turn it is, which of its prompts comes next, and which have retired."""

import zlib
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache

import numpy as np

from megarl.checkpoint.manifest import Progress, TaskProgress
from megarl.data.prompts import Prompts
from megarl.trajectories import Prompt

MAX_OWED_STEPS = 2  # a task that fell further behind than this does not catch up on the rest
MIN_TIES_IN_A_ROW = 32  # or a step's groups, if those are more: then a task counts as always tying


class PromptStream:
    """One task's prompts in their seeded order, without those that have retired."""

    def __init__(self, prompts: Prompts, progress: TaskProgress, seed: int) -> None:
        self.prompts = prompts
        self.progress = progress
        self.seed = seed
        stored = zlib.decompress(b64decode(progress.retired)) if progress.retired else b""
        self.retired = np.unpackbits(np.frombuffer(stored, np.uint8), count=prompts.all_rows) if stored else None
        self.is_dry = self._all_retired()

    def draw(self) -> int:
        """Returns the next position whose prompt has not retired. The stream must not be dry."""
        while True:
            position = self.progress.position
            self.progress.position += 1
            if self.retired is None or not self.retired[self.prompts.rows[self._number(position)]]:
                self.progress.drawn += 1
                return position

    def at(self, position: int) -> Prompt:
        return self.prompts[self._number(position)]

    def retire(self, rows: list[int]) -> None:
        if self.retired is None:
            self.retired = np.zeros(self.prompts.all_rows, np.uint8)
        self.retired[rows] = 1
        self.progress.retired = b64encode(zlib.compress(np.packbits(self.retired).tobytes())).decode()
        self.is_dry = self._all_retired()

    @property
    def retired_count(self) -> int:
        return 0 if self.retired is None else int(self.retired.sum())

    def _number(self, position: int) -> int:
        return self.prompts.order.take(position, 1, self.seed)[0]

    def _all_retired(self) -> bool:
        return self.retired is not None and bool(self.retired[self.prompts.drawn_rows].all())


class TaskMix:
    """Tasks take turns by their weights. Training a group uses up a turn, so a dropped group's comes again."""

    def __init__(
        self, prompts: Mapping[str, Prompts], weights: Mapping[str, float], progress: Progress, seed: int, per_step: int
    ) -> None:
        self.progress = progress
        self.per_step = per_step
        self.streams = {
            task: PromptStream(own, progress.tasks.setdefault(task, TaskProgress()), seed)
            for task, own in prompts.items()
        }
        self.weights = {task: Fraction(str(weights[task])) for task in prompts if weights[task]}
        progress.is_dry = not self.shares

    @property
    def shares(self) -> dict[str, Fraction]:
        """Of the tasks that still have prompts."""
        weights = {task: weight for task, weight in self.weights.items() if not self.streams[task].is_dry}
        total = sum(weights.values())
        return {task: weight / total for task, weight in weights.items()}

    def upcoming(self, count: int) -> tuple[str, ...]:
        """Returns the tasks of the next `count` groups to train."""
        state = tuple((task, share, Fraction(self.progress.tasks[task].owed)) for task, share in self.shares.items())
        return _turns(state, count) if state else ()

    def use_turns(self, tasks: Iterable[str]) -> None:
        """Counts a group for each of these. What they take beyond their share, the others are owed."""
        used = Counter(tasks)
        shares = self.shares
        owed = {task: Fraction(self.progress.tasks[task].owed) - used[task] for task in shares}
        total = sum(owed.values())
        limit = MAX_OWED_STEPS * self.per_step
        for task, share in shares.items():
            self.progress.tasks[task].owed = str(max(-limit, min(limit, owed[task] - share * total)))

    def note_ties(self, groups: list[tuple[str, bool]]) -> None:
        """Takes each group's task and whether it tied, under dynamic sampling.

        The tied groups of a task that always ties use up its turns, or no step could be filled. A task counts as such
        until its first group that does not tie.
        """
        states = self.progress.tasks
        for task, is_tied in groups:
            ties = states[task].ties_in_a_row
            states[task].ties_in_a_row = (None if ties is None else ties + 1) if is_tied else 0
        limit = max(MIN_TIES_IN_A_ROW, self.per_step)
        always = {task for task, own in states.items() if own.ties_in_a_row is None or own.ties_in_a_row >= limit}
        self.use_turns(task for task, is_tied in groups if is_tied and task in always)

    def retire(self, task: str, rows: list[int]) -> None:
        self.streams[task].retire(rows)
        self.progress.is_dry = not self.shares


@lru_cache(maxsize=4)
def _turns(state: tuple[tuple[str, Fraction, Fraction], ...], count: int) -> tuple[str, ...]:
    """Smooth weighted round robin, from each task's share and what it is owed: the one that is owed most goes next."""
    owed = {task: own for task, _, own in state}
    turns = []
    for _ in range(count):
        for task, share, _ in state:
            owed[task] += share
        turns.append(max(owed, key=owed.__getitem__))
        owed[turns[-1]] -= 1
    return tuple(turns)
