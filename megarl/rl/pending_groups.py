"""The groups that have begun, and which of them a step takes.

`turns` are the tasks of the groups to train, in order. A task's oldest group stands for its first turn, and so on.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from megarl.rollout.dispatcher import Submission
from megarl.trajectories import Group


@dataclass(eq=False)
class PendingGroup:
    """A group that has begun and has not been trained."""

    position: int  # among all of the run's groups
    due: int  # the last step that may train it
    submissions: list[Submission]
    task: str = ""
    task_position: int = 0  # in its task's stream of prompts
    is_kept: bool = False  # by dynamic sampling
    scored: Group | None = None

    @property
    def is_finished(self) -> bool:
        return all(submission.result for submission in self.submissions)


def open_turns(turns: Iterable[str], tasks_of_groups: Iterable[str]) -> list[str]:
    """Returns the turns for which there is no group."""
    groups = Counter(tasks_of_groups)
    found = []
    for task in turns:
        groups[task] -= 1
        if groups[task] < 0:
            found.append(task)
    return found


def in_turn[T](groups: list[T], turns: Iterable[str], task_of: Callable[[T], str]) -> list[T]:
    """Returns the groups in the order of their turns. Those that have none come last."""
    numbers: dict[str, deque[int]] = defaultdict(deque)
    for number, group in enumerate(groups):
        numbers[task_of(group)].append(number)
    placed = [numbers[task].popleft() for task in turns if numbers[task]]
    return [groups[number] for number in placed + sorted(number for own in numbers.values() for number in own)]


def choose(groups: list[PendingGroup], turns: Sequence[str], count: int, step: int) -> list[PendingGroup] | None:
    """Returns the oldest finished groups that fill the first `count` turns, or None if this step must wait.

    It must if that would leave later steps more groups due than they can train. So none is ever dropped. Where the
    turns themselves would make a group late, as when a task has run dry, the groups go by age.
    """
    order = in_turn(groups, turns, _task)
    if not _in_time(order, count, step):
        order = groups
    tasks = [group.task for group in order]
    finished = [group for group in groups if group.is_finished]
    if open_turns(tasks[:count], map(_task, finished)):
        return None
    chosen = set(in_turn(finished, tasks[:count], _task)[:count])
    left = sorted((group for group in groups if group not in chosen), key=lambda group: group.due)
    all_oldest = chosen == set(order[:count])  # which is the best that can be done, should the settings have changed
    if all_oldest or _in_time(in_turn(left, tasks[count:], _task), count, step + 1):
        return [group for group in groups if group in chosen]
    return None


def _in_time(order: list[PendingGroup], count: int, first_step: int) -> bool:
    return all(first_step + place // count <= group.due for place, group in enumerate(order))


def _task(group: PendingGroup) -> str:
    return group.task
