"""The shipped recipes and the manual's planned figures, against the planner."""

import json
import re
import shlex

import pytest
import yaml

from megarl.cli import main
from megarl.commands.plan import HARDWARE, _parser
from megarl.config.flags import parse_settings
from megarl.config.loading import load_config
from megarl.config.planned import LAYOUT_FLAGS
from megarl.planning.auto_settings import choose
from megarl.planning.estimate import GIB, Hardware
from megarl.planning.layout_choice import layout_flags
from megarl.planning.layout_search import LayoutSearch
from megarl.startup.model_specs import find_models
from tests.support.ranks import ROOT
from tools.make_docs import gpu_recipes, plan_flags

OWN_FLAGS = (*HARDWARE, "gpu", "rates", "layouts", "json", "quick")
TIGHT = "# Layout: The faster layouts leave under 5% of the card to spare."


@pytest.mark.parametrize("recipe", gpu_recipes(), ids=lambda path: path.stem)
def test_a_recipe_has_the_fastest_layout_or_says_why_not(recipe):
    given = parse_settings(_parser(), plan_flags(recipe))
    nodes, gpus, gpu_gib, host_gib = (given[name] for name in HARDWARE)
    config = load_config({name: value for name, value in given.items() if name not in OWN_FLAGS})[0]
    job = (config, find_models(config).architectures, Hardware(nodes, gpus, gpu_gib * GIB, host_gib * GIB))
    faster = []
    for _, other in LayoutSearch(*job, {}).ranked():
        if other.grid == choose(*job).grid:
            break
        faster.append(other)
        assert other.is_tight, f"{layout_flags(config, other.grid)} is faster"
    assert bool(faster) == (TIGHT in recipe.read_text())


def test_a_recipe_for_no_stated_hardware_leaves_the_layout_open_or_says_why_not():
    for recipe in set(ROOT.glob("examples/**/*.yaml")) - set(gpu_recipes()):
        text = recipe.read_text()
        assert bool(yaml.safe_load(text).keys() & LAYOUT_FLAGS) == ("# Layout: " in text), recipe


def test_the_manual_has_the_planned_throughput_of_nemo_rls_workload(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs" / "planning.md").read_text().partition("## Beside published figures")[2]
    command = shlex.split(re.search(r"tools/plan.py (.*?)```", page, re.DOTALL)[1].replace("\\\n", ""))
    assert main(["plan", *command, "--json", "--layouts", "0"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert f"| 1,102 | {round(answer['tokens_per_gpu_second'], -2):,.0f} |" in page
    assert answer["layout"]["flags"] in page
