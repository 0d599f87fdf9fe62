"""Collect what the report shows. report.html lays it out, and escapes every value."""

import json
import re
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from megarl import console
from megarl.config import credentials
from megarl.config.rollout import FP8_SETTINGS
from megarl.config.yaml_recipe import read_recipe
from megarl.errors import UsageError
from megarl.images import with_marks
from megarl.reporting import records
from megarl.reporting.charts import Chart, Line
from megarl.reporting.errors import summarized
from megarl.reporting.eval_answer_changes import Changes
from megarl.reporting.findings import findings, series

SHOWN_STEPS = 5
SHOWN_CHANGES = 20
MAX_SHOWN_CHARACTERS = 20000
# A title, and a pattern for its metrics. The pattern's groups name each line.
CHARTS = {
    "Reward": r"reward/(mean)",
    "Held-out reward": r"eval/reward/(mean)|eval/(pass@\d+)|eval/source/(.+)/reward/mean",
    "Reward by task": r"task/([^/]+)/reward/mean",
    "Held-out reward by task": r"eval/task/([^/]+)/reward/mean",
    "Trained groups by task": r"task/([^/]+)/groups/trained",
    "Share of tied groups by task": r"task/([^/]+)/groups/tied",
    "Response length by task, tokens": r"task/([^/]+)/length/mean",
    "Retired prompts": r"prompts/(retired)|task/([^/]+)/prompts/retired",
    "Reward by function": r"reward/(.+)/mean",
    "Reward by data source": r"source/(.+)/reward/mean",
    "Failed samples": r"reward/(failures)|(eval)/reward/failures",
    "Response length, tokens": r"length/(mean)",
    "Turns in an episode": r"turns/(mean)",
    "Tool calls and failures": r"tools/(.+)",
    "Numbers from environments and agents": r"info/(.+)",
    "Shares": r"length/(truncated)|(groups/tied)|(clip_fraction)",
    "Engine occupancy": r"rollout/(occupancy)",
    "Entropy, nats": r"(entropy)",
    "KL from the reference, for each token": r"(kl)",
    "KL from the teacher, for each token": r"teacher/(kl)|(eval)/teacher/kl",
    "Loss": r"(loss)",
    "Learning rate": r"(lr)",
    "Gradient norm": r"(grad_norm)|(critic)/grad_norm",
    "Critic": r"critic/(loss|explained_variance)",
    "Expert load over the mean": r"moe/(max_load)",
    "Share of tokens routed otherwise than in the engine": r"moe/(routing_mismatch)",
    "Log-prob gap, trainer against engine": r"logprob_gap/(.+)",
    "Time by phase, seconds": r"time/((?:predicted/)?(?:step|rollout|scoring|reference|teacher|critic|policy|sync))",
    "Peak memory, GiB: measured and predicted": r"memory/((?:predicted/)?\w+)_gib",
}
# For supervised training, DPO and reward models.
OFFLINE_CHARTS = {
    "Loss": CHARTS["Loss"],
    "Held-out loss": r"eval/(loss)",
    "Share of pairs ranked correctly": r"(accuracy)|(eval)/accuracy",
    "Margin of the chosen side": r"(margin)|(eval)/margin",
    "Reward of each side": r"(chosen|rejected)_reward",
    **{title: CHARTS[title] for title in ("Learning rate", "Gradient norm", "Expert load over the mean")},
    "Tokens a second on each device": r"speed/(tokens)_per_device_second",
    **{title: CHARTS[title] for title in ("Time by phase, seconds", "Peak memory, GiB: measured and predicted")},
}
# The last columns of the opening table, by method, and the metric of each.
FIGURES = {
    "rl": {"Reward": "reward/mean", "Held-out": "eval/reward/mean"},
    "sft": {"Loss": "loss", "Held-out loss": "eval/loss"},
}
PAIR_FIGURES = FIGURES["sft"] | {"Held-out accuracy": "eval/accuracy"}


@dataclass
class Run:
    name: str
    status: str
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    changes: Changes | None = None
    errors: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (folder / "metrics.jsonl").is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.jsonl.")
        status = (folder / "status").read_text().strip() if (folder / "status").exists() else ""
        settings = credentials.stored(read_recipe(folder / "config.yaml")) if (folder / "config.yaml").exists() else {}
        return cls(
            str(folder),
            status,
            settings,
            records.read(folder / "metrics.jsonl"),
            records.read(folder / "samples.jsonl"),
            Changes.read(folder / "eval"),
            summarized(records.read(folder / "errors.jsonl")),
        )

    @property
    def method(self) -> str:
        return str(self.settings.get("method", "rl"))

    @property
    def uses_fp8(self) -> bool:
        return any(self.settings.get(name) == "fp8" for name in FP8_SETTINGS)

    @property
    def figures(self) -> dict[str, str]:
        return {title: self.course(name) for title, name in FIGURES.get(self.method, PAIR_FIGURES).items()}

    def course(self, name: str) -> str:
        points = series(self.rows, name)
        return f"{points[0][1]:.3f} → {points[-1][1]:.3f}" if points else ""

    def shown_groups(self) -> list[list[dict[str, Any]]]:
        """For each task, the best and the worst sample of one group, which are its first two records of a step.

        They are from a few even steps.
        """
        shown = []
        for task in dict.fromkeys(str(sample.get("task", "")) for sample in self.samples):
            own = (sample for sample in self.samples if str(sample.get("task", "")) == task)
            steps = [list(step)[:2] for _, step in groupby(own, key=lambda sample: sample["step"])]
            places = {round(index * (len(steps) - 1) / (SHOWN_STEPS - 1)) for index in range(SHOWN_STEPS)}
            shown += [steps[place] for place in sorted(places)]
        return shown


def page(runs: list[Run]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("megarl", "reporting"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"shown": _shown, "with_marks": lambda c: with_marks(c) if isinstance(c, list) else c}
    templates.filters["setting"] = _setting
    templates.tests["thumbnail"] = lambda text: bool(re.fullmatch(r"data:image/jpeg;base64,[\w+/=]+", str(text)))
    names = list(dict.fromkeys(name for run in runs for name in run.settings))
    if len(runs) > 1:
        names = [name for name in names if name != "out" and len({repr(run.settings.get(name)) for run in runs}) > 1]
    charts = {title: pattern for run in runs for title, pattern in _charts_of(run).items()}
    return templates.get_template("report.html").render(
        runs=runs,
        figure_titles=list(dict.fromkeys(title for run in runs for title in run.figures)),
        notes=[(run, note) for run in runs for note in findings(run.rows, run.uses_fp8)],
        charts=[Chart(title, lines) for title, pattern in charts.items() if (lines := _lines(runs, pattern))],
        setting_names=names,
        shown_changes=SHOWN_CHANGES,
    )


def _charts_of(run: Run) -> dict[str, str]:
    return CHARTS if run.method == "rl" else OFFLINE_CHARTS


def _setting(value: Any) -> str:
    """Returns a setting's value as a recipe would give it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shown(value: Any) -> str:
    text = str(value)
    return console.printable(text if len(text) <= MAX_SHOWN_CHARACTERS else text[:MAX_SHOWN_CHARACTERS] + "…")


def _lines(runs: list[Run], pattern: str) -> list[Line]:
    lines: list[Line] = []
    kinds: dict[str, int] = {}
    overall = [series(run.rows, name) for run in runs for name in ("reward/mean", "eval/reward/mean")]
    for number, run in enumerate(runs):
        for name in dict.fromkeys(name for row in run.rows for name in row):
            match = re.fullmatch(pattern, name)
            if not match or not (points := series(run.rows, name)):
                continue
            if "mean" not in match.groups() and "task/" not in name and points in overall:
                continue  # the only reward or source equals the mean
            if name == "turns/mean" and all(turns == 1 for _, turns in points):
                continue
            if name.endswith("/failures") and not any(count for _, count in points):
                continue
            what = next(filter(None, match.groups()))
            label = what.replace("predicted/", "predicted ")
            is_predicted = what.startswith("predicted/")
            if len(runs) == 1:
                colour = kinds.setdefault(what.removeprefix("predicted/"), len(kinds))
                lines.append(Line(label, points, colour, dashes=int(is_predicted)))
            elif not is_predicted:  # a run has one colour on the whole page, and a figure one kind of line
                lines.append(Line(f"{run.name}: {label}", points, number, kinds.setdefault(what, len(kinds))))
    return lines
