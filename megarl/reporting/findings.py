"""What looks wrong in a run's metrics."""

import re
from statistics import fmean
from typing import Any

from megarl.config.algorithm import FP8_LOGPROB_GAP

WINDOW = 5
RISE = 1.05  # of the held-out loss over its lowest, above which it is not noise


def series(rows: list[dict[str, Any]], name: str) -> list[tuple[float, float]]:
    return [
        (row["step"], row[name]) for row in rows if isinstance(row.get(name), int | float) and abs(row[name]) < 1e300
    ]


def findings(rows: list[dict[str, Any]], uses_fp8: bool = False) -> list[str]:
    def values(name: str) -> list[float]:
        return [value for _, value in series(rows, name)] or [0.0]

    def early(name: str) -> float:
        return fmean(values(name)[: max(1, min(WINDOW, len(values(name)) // 3))])

    def late(name: str) -> float:
        return fmean(values(name)[-WINDOW:])

    held_out = values("eval/reward/mean")
    totals = {name: sum(values(name)) for name in {name for row in rows for name in row}}
    failures = sum(total for name, total in totals.items() if re.fullmatch(r"(eval/)?reward/.+/failed", name))
    calls, failed_calls = (
        sum(total for name, total in totals.items() if re.fullmatch(f"tools/.+/{kind}", name))
        for kind in ("calls", "failed")
    )
    rules = [
        (
            failed_calls > 0.25 * calls,
            f"Failing tools: {failed_calls:.0f} of {calls:.0f} calls failed. The conversations below show what the "
            "model got back.",
        ),
        (
            late("groups/tied") > 0.9 and "teacher/kl" not in totals,
            f"No learning signal: in {late('groups/tied'):.0%} of recent groups every response got the same reward. "
            "The task is too hard or already solved, or the reward does not see the answer.",
        ),
        (
            late("entropy") < 0.15 * early("entropy"),
            f"Collapsing entropy: it fell from {early('entropy'):.2f} to {late('entropy'):.2f}, so the policy explores "
            "little. If reward has stalled too, lower --lr or raise --clip-high or --entropy-coef.",
        ),
        (
            late("length/truncated") > 0.5,
            f"Mostly truncated: {late('length/truncated'):.0%} of recent responses hit --max-new-tokens.",
        ),
        (
            late("logprob_gap/mean") > (FP8_LOGPROB_GAP if uses_fp8 else 0.05),
            f"Trainer and engine differ by {late('logprob_gap/mean'):.3f} in log-prob. Keep --tis-cap above 0.",
        ),
        (
            late("clip_fraction") > 0.3,
            f"{late('clip_fraction'):.0%} of tokens are clipped. Lower --lr or --passes-per-step.",
        ),
        (held_out[-1] < held_out[0], f"Held-out reward fell from {held_out[0]:.3f} to {held_out[-1]:.3f}."),
        (failures, f"Rewards, environments or agents failed {failures:g} times."),
        (
            sum(values("eval/too_many_failures")),
            f"In {sum(values('eval/too_many_failures')):g} evaluations more responses failed than "
            "--max-reward-failures allows, so their figures mean little and --keep-best passed them over.",
        ),
        (
            sum(values("skipped_updates")),
            f"{sum(values('skipped_updates')):g} updates were skipped for gradients that were not finite.",
        ),
    ]
    return _offline_findings(rows) + [message for found, message in rules if found] + _task_findings(rows)


def _task_findings(rows: list[dict[str, Any]]) -> list[str]:
    """Returns what looks wrong in one task of several, which the means over all of them may hide."""
    names = (re.fullmatch(r"(?:eval/)?task/([^/]+)/.+", name) for row in rows for name in row)
    tasks = list(dict.fromkeys(name[1] for name in names if name))
    has_teacher = any("teacher/kl" in row for row in rows)
    found = []
    for task in tasks if len(tasks) > 1 else ():
        tied, truncated = (
            fmean([value for _, value in series(rows, f"task/{task}/{name}")[-WINDOW:]] or [0.0])
            for name in ("groups/tied", "length/truncated")
        )
        held_out = [value for _, value in series(rows, f"eval/task/{task}/reward/mean")] or [0.0]
        rules = [
            (tied > 0.9 and not has_teacher, f"in {tied:.0%} of recent groups every response got the same reward"),
            (truncated > 0.5, f"{truncated:.0%} of recent responses hit its max_new_tokens"),
            (held_out[-1] < held_out[0], f"held-out reward fell from {held_out[0]:.3f} to {held_out[-1]:.3f}"),
        ]
        found += [f"Task {task}: {message}." for applies, message in rules if applies]
    return found


def _offline_findings(rows: list[dict[str, Any]]) -> list[str]:
    """Returns what the held-out figures of supervised training, DPO or a reward model show. Other runs have none."""
    found = []
    if losses := series(rows, "eval/loss"):
        best_step, best = min(losses, key=lambda point: point[1])
        last = losses[-1][1]
        if last > RISE * best and best_step == losses[0][0]:
            found.append(f"Held-out loss rose from {best:.3f} to {last:.3f}. Lower --lr, or train on fewer --epochs.")
        elif last > RISE * best:
            found.append(
                f"Overfitting: held-out loss was {best:.3f} at step {best_step}, and is {last:.3f} now. "
                "Stop sooner, or give more data."
            )
    accuracies = series(rows, "eval/accuracy")
    if accuracies and accuracies[-1][0] >= WINDOW and accuracies[-1][1] <= 0.5:
        found.append(
            f"No better than chance: {accuracies[-1][1]:.0%} of the held-out pairs are ranked correctly. "
            "Check which side is the chosen one, and try another --lr."
        )
    return found
