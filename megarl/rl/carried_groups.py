"""carried.json: the groups that a checkpoint's step had begun and not trained."""

import json
from dataclasses import dataclass
from pathlib import Path

from megarl.rl.pending_groups import PendingGroup
from megarl.rollout.sampled_turns import History, TurnRecord
from megarl.runtime.ranks import RankGroup

NAME = "carried.json"


@dataclass(frozen=True)
class CarriedGroup:
    position: int
    task: str
    task_position: int
    due: int
    is_kept: bool
    seeded_by_group: bool  # whether its environments began from one seed
    episodes: list[tuple[int, History]]  # each with its engine; the history is on that engine's first rank

    @classmethod
    def of(cls, group: PendingGroup) -> "CarriedGroup":
        episodes = [(submission.engine or 0, list(submission.history)) for submission in group.submissions]
        is_seeded = group.submissions[0].request.environment_seed is not None
        return cls(group.position, group.task, group.task_position, group.due, group.is_kept, is_seeded, episodes)


def to_files(groups: list[CarriedGroup], ranks: RankGroup) -> dict[str, str]:
    """Collective. Returns the file's text by its name, on rank 0."""
    if not groups:
        return {}
    mine = {
        (group.position, number): [turn.to_json() for turn in history]
        for group in groups
        for number, (_, history) in enumerate(group.episodes)
        if history
    }
    turns = {key: value for theirs in ranks.gather(mine) for key, value in theirs.items()}
    stored = [
        {
            "position": group.position,
            "task": group.task,
            "task_position": group.task_position,
            "due": group.due,
            "screened": group.is_kept,
            "samples": [
                {"engine": engine, "turns": turns.get((group.position, number), [])}
                for number, (engine, _) in enumerate(group.episodes)
            ],
            "seeded_by_group": group.seeded_by_group,
        }
        for group in groups
    ]
    return {NAME: json.dumps(stored)}


def read(checkpoint: Path) -> list[CarriedGroup]:
    return [
        CarriedGroup(
            stored["position"],
            stored.get("task", ""),
            stored.get("task_position", stored["position"]),
            stored["due"],
            stored["screened"],
            stored.get("seeded_by_group", False),
            [(sample["engine"], list(map(TurnRecord.from_json, sample["turns"]))) for sample in stored["samples"]],
        )
        for stored in json.loads((checkpoint / NAME).read_text())
    ]
