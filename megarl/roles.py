"""What a model is in a job for. Higher layers keep each role's architecture and files in dictionaries by role."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    name: str  # also its prefix in a checkpoint
    phase: str  # under which its time and memory are reported
    trains: bool = False
    gives_values: bool = False  # as opposed to log-probs
    reward_index: int | None = None  # its place among the rewards of all tasks

    def __str__(self) -> str:
        return self.name


POLICY = Role("policy", "policy", trains=True)
CRITIC = Role("critic", "critic", trains=True, gives_values=True)
REFERENCE = Role("reference", "reference")
TEACHER = Role("teacher", "teacher")


def reward_role(index: int) -> Role:
    return Role(f"reward {index + 1}", "reward", gives_values=True, reward_index=index)
