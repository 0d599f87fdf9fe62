"""Make one self-contained HTML page from a run, finished or not, or compare several."""

import re
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any

from megarl import console
from megarl.config.flags import Parser
from megarl.config.resolve import read_recipe
from megarl.errors import UsageError
from megarl.reporting import records
from megarl.reporting.charts import Line, chart
from megarl.reporting.findings import findings, series

SHOWN_STEPS = 5
MAX_SHOWN_CHARACTERS = 20000
# A title, and a pattern for its metrics. The pattern's groups name each line.
CHARTS = {
    "Reward": r"reward/(mean)",
    "Held-out reward": r"eval/reward/(mean)|eval/(pass@\d+)|eval/source/(.+)/reward/mean",
    "Reward by function": r"reward/(.+)/mean",
    "Reward by data source": r"source/(.+)/reward/mean",
    "Response length, tokens": r"length/(mean)",
    "Shares": r"length/(truncated)|(groups/tied)|(clip_fraction)",
    "Entropy, nats": r"(entropy)",
    "KL from the reference, for each token": r"(kl)",
    "Gradient norm": r"(grad_norm)|(critic)/grad_norm",
    "Critic": r"critic/(loss|explained_variance)",
    "Expert load over the mean": r"moe/(max_load)",
    "Log-prob gap, trainer against engine": r"logprob_gap/(.+)",
    "Time by phase, seconds": r"time/(step|rollout|scoring|reference|critic|policy|sync)",
    "Peak memory, GiB: measured and predicted": r"memory/((?:predicted/)?\w+)_gib",
}


@dataclass
class Run:
    name: str
    status: str
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (folder / "metrics.jsonl").is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.jsonl.")
        status = (folder / "status").read_text().strip() if (folder / "status").exists() else ""
        settings = read_recipe(folder / "config.yaml") if (folder / "config.yaml").exists() else {}
        return cls(
            str(folder),
            status,
            settings,
            records.read(folder / "metrics.jsonl"),
            records.read(folder / "samples.jsonl"),
        )


def main(argv: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("--output", type=Path, help="Default: report.html in the first run's folder.")
    args = parser.parse_args(argv)
    runs, output = [Run.read(folder) for folder in args.runs], args.output or args.runs[0] / "report.html"
    try:
        output.write_text(page(runs), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from None
    console.say(f"The report is in {output}.")
    return 0


def page(runs: list[Run]) -> str:
    notes = [f"{run.name}: " * (len(runs) > 1) + note for run in runs for note in findings(run.rows)]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if len(runs) == 1 or len({repr(run.settings.get(name)) for run in runs}) > 1]
    return Template(Path(__file__).with_name("report.html").read_text()).substitute(
        title=escape(" and ".join(run.name for run in runs)),
        summary=_table([["Run", "Model", "Algorithm", "Status", "Steps", "Reward", "Held-out"], *map(_summary, runs)]),
        findings="".join(f"<li>{escape(note)}</li>" for note in notes) or '<li class="fine">Nothing looks wrong.</li>',
        charts="".join(chart(title, _lines(runs, pattern)) for title, pattern in CHARTS.items()),
        samples="".join(_samples(run, len(runs) > 1) for run in runs) or "<p>None yet.</p>",
        settings_title="Settings" if len(runs) == 1 else "Settings that differ",
        settings=_table(
            [["", *(run.name for run in runs)], *([n, *(run.settings.get(n) for run in runs)] for n in differing)]
        ),
    )


def _summary(run: Run) -> list[Any]:
    def course(name: str) -> str:
        points = series(run.rows, name)
        return f"{points[0][1]:.3f} → {points[-1][1]:.3f}" if points else ""

    steps = run.rows[-1]["step"] if run.rows else 0
    about = run.settings.get("model", ""), run.settings.get("algo", ""), run.status
    return [run.name, *about, steps, course("reward/mean"), course("eval/reward/mean")]


def _table(rows: list[list[Any]]) -> str:
    tags = ["th", *["td"] * len(rows[1:])]
    cells = (
        "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _lines(runs: list[Run], pattern: str) -> list[Line]:
    lines: list[Line] = []
    colours: dict[str, int] = {}
    overall = [series(run.rows, name) for run in runs for name in ("reward/mean", "eval/reward/mean")]
    for run in runs:
        for name in dict.fromkeys(name for row in run.rows for name in row):
            if match := re.fullmatch(pattern, name):
                if "mean" not in match.groups() and series(run.rows, name) in overall:
                    continue  # the only reward or source says the same as the mean
                label = f"{run.name}: " * (len(runs) > 1) + next(filter(None, match.groups())).replace(
                    "predicted/", "predicted "
                )
                colour = colours.setdefault(label.replace("predicted ", ""), len(colours))
                lines.append(Line(label, series(run.rows, name), colour, dashed="predicted" in name))
    return lines


def _samples(run: Run, named: bool) -> str:
    """Each step's first two records are the best and the worst of one group."""

    def text(value: str) -> str:
        return escape(console.printable(value[:MAX_SHOWN_CHARACTERS]) + "…" * (len(value) > MAX_SHOWN_CHARACTERS))

    steps = [list(step)[:2] for _, step in groupby(run.samples, key=lambda sample: sample["step"])]
    blocks = []
    for index in sorted({round(i * (len(steps) - 1) / (SHOWN_STEPS - 1)) for i in range(SHOWN_STEPS) if steps}):
        sides = "".join(
            f"<div><b>{side}: reward {'none' if s['reward'] is None else format(s['reward'], '.3g')}"
            f"{', cut off' * (s['finish_reason'] == 'length')}</b>"
            f'<pre class="prompt">{text(s["prompt"])}</pre><pre>{text(s["response"])}</pre></div>'
            for side, s in zip(("Best", "Worst"), steps[index], strict=False)
        )
        blocks.append(
            f'<h3>{escape(f"{run.name}, ") * named}Step {steps[index][0]["step"]}</h3><div class="pair">{sides}</div>'
        )
    return "".join(blocks)
