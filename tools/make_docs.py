"""Write docs/settings.md from the settings, and docs/report.png from the demo's report.

With --recipes, write docs/recipes.md from the planner instead, which takes some minutes.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from pydantic.fields import FieldInfo

from megarl.config.fields import flag
from megarl.config.flags import explain
from megarl.config.methods import METHODS, methods_taking
from megarl.config.root_config import SECTIONS

ROOT = Path(__file__).parents[1]


def setting_row(name: str, field: FieldInfo) -> str:
    """Returns a setting's line, with its meaning or default for each method where they differ."""
    methods = methods_taking(name)
    by_text: dict[str, list[str]] = {}
    for method in methods:
        by_text.setdefault(explain(name, field, method), []).append(method)
    first, *others = by_text
    meaning = first + "".join(f" **{', '.join(by_text[text])}:** {text}" for text in others)
    return f"| `{flag(name)}` | {'all' if methods == METHODS else ', '.join(methods)} | {meaning} |"


def settings_page() -> str:
    lines = [
        "# Settings\n",
        "Written by `make docs`. In a recipe (`--config recipe.yaml`) the keys are these names without the dashes in",
        "front, with `_` or `-` between words. Flags override the recipe. Paths are relative to the working folder.",
        "A switch such as `--shuffle` is turned off by `--no-shuffle`. A setting's type decides how a recipe's text is",
        "read, so `out: 1.10` is a folder's name and `steps: 010` is ten.",
    ]
    for section in SECTIONS:
        lines += [f"\n## {section.__doc__}\n", "| Flag | Methods | Meaning |", "|---|---|---|"]
        lines += [setting_row(name, field) for name, field in section.own_fields().items()]
    return "\n".join(lines) + "\n"


def plan_flags(recipe: Path) -> list[str]:
    """The recipe on the hardware in its first line, with the models' shapes from the tests' copies."""
    settings, shapes = yaml.safe_load(recipe.read_text()), ROOT / "tests" / "fixtures" / "shapes"
    flags = ["--config", str(recipe), *recipe.read_text().splitlines()[0].removeprefix("# Hardware:").split()]
    flags += ["--model", str(shapes / Path(settings["model"]).name.removesuffix("-Instruct"))]
    if teacher := settings.get("teacher_model"):
        flags += ["--teacher-model", str(shapes / Path(teacher).name.removesuffix("-Instruct"))]
    if str(settings.get("reward")).startswith("model:"):
        flags += ["--reward", f"model:{shapes / Path(settings['reward']).name}"]
    return flags


def gpu_recipes() -> list[Path]:
    return sorted(path for path in ROOT.glob("examples/recipes/*.yaml") if path.read_text().startswith("# Hardware:"))


def method_of(recipe: Path) -> str:
    return yaml.safe_load(recipe.read_text()).get("method", "rl")


def recipe_section(recipe: Path) -> str:
    command = [sys.executable, "-m", "megarl", "plan", *plan_flags(recipe)]
    return section_of(recipe, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def section_of(recipe: Path, output: str) -> str:
    """Returns the planner's output for a recipe, under its name and hardware and above its notes."""
    table = output.partition("\nTo train")[0]  # that command names the tests' copy of the model
    source = recipe.read_text().splitlines()
    hardware = source[0].removeprefix("# Hardware: ")
    notes = [f"\n{line.partition(': ')[2]}" for line in source if line.startswith(("# Note: ", "# Layout: "))]
    return "\n".join([f"## {recipe.stem}\n", f"`{hardware}`\n", f"```text\n{table}```", *notes])


def summary_row(section: str) -> str:
    """Returns a recipe's line of the opening table, with the figures that its section shows."""

    def find(pattern: str) -> str:
        match = re.search(pattern, section, re.MULTILINE)
        assert match, f"The planner's output has no {pattern!r}:\n{section}"
        return match[1]

    name = find(r"^## (.+)")
    settings = yaml.safe_load((ROOT / "examples" / "recipes" / f"{name}.yaml").read_text())
    method = "distillation" if "teacher_model" in settings else settings.get("algo", "grpo")
    method = {"sft": "sft", "dpo": "dpo", "rm": "reward model"}.get(settings.get("method"), method)
    layout = [f"{size.upper()}{settings[size]}" for size in ("tp", "pp", "cp", "ep") if settings.get(size, 1) > 1]
    engine = [f"TP{settings.get('rollout_tp', settings.get('tp', 1))}"]
    engine += [f"DP{settings['rollout_dp']}"] if "rollout_dp" in settings else []
    cells = [
        f"[{name}](#{name.replace('.', '')})",
        f"{method}, LoRA" if settings.get("lora_rank") else method,
        find(r"--nodes (\d+)") + " x " + find(r"--gpus-per-node (\d+)") + " " + find(r"the table's (.+?),"),
        " x ".join(layout) or "none",
        "" if "method" in settings else " x ".join(engine),
        find(r"with a peak of ([\d.]+) GiB") + " of " + find(r"--gpu-memory-gib ([\d.]+)"),
        find(r"\(activations (traced|by formula)"),
        find(r"^Host memory: (\d+) GiB"),
        find(r"^A step: +about ([\d,.]+) s"),
    ]
    return f"| {' | '.join(cells)} |"


def recipes_page(sections: list[str]) -> str:
    lines = [
        "# GPU recipes\n",
        "Written by `python tools/make_docs.py --recipes` from those in `examples/recipes/`. The figures are traced or",
        "computed. None of these recipes has run on a GPU, and their learning rates are starting points.\n",
        "| Recipe | Method | Nodes x GPUs | Trainer | Engine | Peak, GiB a GPU | Activations | Host, GiB a node "
        "| Step, s |",
        "|---|---|---|---|---|---|---|---|---|",
        *map(summary_row, sections),
        "\nThe peak leaves out the KV cache. Step times are [predictions](planning.md), for each recipe's own lengths.",
        "Each has the planner's fastest layout, unless its section says why not.",
        "Each section is the output of `tools/plan.py` for the hardware shown; [Memory](memory.md) explains its rows.",
    ]
    return "\n\n".join(["\n".join(lines), *sections]) + "\n"


def draw_report(page: Path, image: Path) -> None:
    browser = shutil.which("chromium")
    if not browser:
        sys.exit("Drawing docs/report.png needs Chromium. Install it, and run this again.")
    # Chromium will not start as root with its sandbox, and the page is our own and has no scripts.
    options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1100,820", f"--screenshot={image}"]
    subprocess.run([browser, *options, page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    if "--recipes" in sys.argv:
        (ROOT / "docs" / "recipes.md").write_text(recipes_page([recipe_section(one) for one in gpu_recipes()]))
    else:
        (ROOT / "docs" / "settings.md").write_text(settings_page())
        draw_report(ROOT / "runs" / "demo" / "report.html", ROOT / "docs" / "report.png")
