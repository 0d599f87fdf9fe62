"""Score each sample with the rewards of its own task."""

from collections.abc import Mapping

from megarl.algorithms.failure_rewards import with_floors
from megarl.reward_types import RewardContext
from megarl.rewards.task_scorer import TaskScorer
from megarl.trajectories import ScoredTrajectory, Trajectory, TrajectoryHeader


class Scorer:
    def __init__(self, tasks: Mapping[str, TaskScorer]) -> None:
        self.tasks = tasks
        self.decode = next(iter(tasks.values())).texts.readable

    @property
    def needs_the_gpu(self) -> bool:
        return any(task.sharded for task in self.tasks.values())

    def begin(self, trajectory: Trajectory, context: RewardContext) -> None:
        """Starts the per-sample rewards. It is called on the trajectory's owner, as soon as that has finished."""
        self.tasks[trajectory.request.task].begin(trajectory, context)

    def finish(self, headers: list[TrajectoryHeader], context: RewardContext) -> list[ScoredTrajectory]:
        """Collective. Returns these with their scores. Others that have begun are left for later."""
        by_task = {name: own for name in self.tasks if (own := [one for one in headers if one.request.task == name])}
        for name, own in by_task.items():  # all before any is waited for
            self.tasks[name].start_batched(own, context)
        scored = {one.request: one for name, own in by_task.items() for one in self.tasks[name].finish(own, context)}
        return with_floors([scored[header.request] for header in headers])

    def end_step(self) -> None:
        """After a training step's last round. Stops the run if a reward fails too often in some task."""
        for task in self.tasks.values():
            for monitor in task.monitors:
                monitor.end_step()

    def close(self) -> None:
        for task in self.tasks.values():
            task.pool.close()
