"""Stop the run if a reward fails too often, and warn if it gives every sample the same score."""

from collections import defaultdict, deque

from megarl import console
from megarl.errors import RunError
from megarl.reporting.errors import MAX_VARIANTS, by_kind
from megarl.reward_types import RewardInfo, RewardInput, Score

WINDOW_STEPS = 3
SHOWN_CHARACTERS = 600
MAX_SHOWN_KINDS = 20  # on the console, for one reward


class FailureMonitor:
    """Tracks one reward's share of failures in each training step. Failures in an evaluation are only reported."""

    def __init__(self, name: str, limit: float, is_episodes: bool = False, task: str = "") -> None:
        self.name = name
        self.limit = limit
        self.subject = (f"The {name}" if is_episodes else f"The reward {name}") + _of_task(task)
        self.shares: deque[float] = deque(maxlen=WINDOW_STEPS)
        self.this_step: list[str] = []
        self.is_first_step = True
        self.seen: dict[str, set[str]] = defaultdict(set)  # the messages of each origin

    def record(self, errors: list[str], finished_steps: int, held_out: bool) -> None:
        """Count `errors`, one for each sample and empty where the reward worked. Show each new kind of error."""
        if not held_out:
            self.this_step += errors
            self.is_first_step = finished_steps == 0
        for kind, alike in by_kind(list(filter(None, errors))).items():
            messages = self.seen[kind.origin]
            if kind.message in messages or len(messages) >= MAX_VARIANTS:
                continue
            messages.add(kind.message)
            text = (
                f"{self.subject} failed on {len(alike)} of {len(errors)} {'held-out ' * held_out}samples with this "
                f"error. Later ones of its kind are only counted, in errors.jsonl:\n{alike[0]}"
            )
            print(console.printable(text), flush=True)  # to the rank's log
            if sum(map(len, self.seen.values())) <= MAX_SHOWN_KINDS:
                console.warn(text)

    def end_step(self) -> None:
        """Close the step's count. Raise `RunError` if recent failures are above --max-reward-failures."""
        errors = self.this_step
        if not errors:  # its task had no turn in this step
            return
        self.this_step = []
        failed = list(filter(None, errors))
        self.shares.append(len(failed) / len(errors))
        # A reward that fails from the start stops the run at once. One that has worked gets the whole window.
        share = self.shares[-1] if self.is_first_step else sum(self.shares) / WINDOW_STEPS
        if failed and share > self.limit:
            raise RunError(
                f"{self.subject} failed on {share:.0%} of recent samples, above "
                f"--max-reward-failures {self.limit:g}. Fix it and run again. The cause:\n{failed[0]}"
            )


def warn_if_constant(reward: RewardInfo, scores: list[Score], example: RewardInput, task: str = "") -> None:
    """Warn, with an example text and likely causes, if all scores are equal."""
    values = [score.value for score in scores if score.value is not None]
    if len(values) < 2 or len(set(values)) > 1 or any(score.error for score in scores):
        return
    text = example.text if reward.follows_text_flags else example.response_with_tags
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} [...] {text[-SHOWN_CHARACTERS // 2 :]}"
    hints = "Check --answer-column, and whether --max-new-tokens cuts responses off."
    if reward.follows_text_flags:
        hints = (
            "If it looks for words of the prompt, such as `Assistant:`, pass --reward-text full, and for a prompt that "
            f"has its template already, --chat-template none. If it looks for special tokens, pass "
            f"--reward-special-tokens. {hints}"
        )
    console.warn(
        f"The reward {reward.name}{_of_task(task)} gave all {len(values)} samples of the first step the score "
        f"{values[0]:g}, so it gives no advantage yet. One text that it scored: {text!r}\n{hints} "
        "`megarl score` tries a reward in seconds."
    )


def _of_task(task: str) -> str:
    return f" of the task {task}" if task else ""
