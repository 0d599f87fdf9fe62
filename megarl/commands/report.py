"""Make one self-contained HTML page from a run, finished or not, or compare several."""

from pathlib import Path

from megarl import console
from megarl.config.flags import Parser
from megarl.errors import UsageError
from megarl.reporting.report import Run, page


def main(argv: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("--output", type=Path, help="Default: report.html in the first run's folder.")
    args = parser.parse_args(argv)
    runs = [Run.read(folder) for folder in args.runs]
    output = args.output or args.runs[0] / "report.html"
    try:
        output.write_text(page(runs), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from None
    console.say(f"The report is in {output}.")
    return 0
