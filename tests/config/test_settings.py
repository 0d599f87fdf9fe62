import json
import re
import subprocess
import sys

import pytest

from megarl.config.fields import flag
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.config.root_config import Config
from tests.support.ranks import ROOT
from tools.make_docs import settings_page


def settings(*argv):
    return load_config(parse_settings(Parser("train", ""), [str(word) for word in argv]))


def test_defaults():
    config, problems = settings("--tp", 4)
    assert not problems and (config.rollout_tp, config.prompts_per_step, config.samples_per_prompt) == (4, 64, 8)
    assert (config.lr, config.weight_decay, config.grad_clip, config.kl_coef, config.kl_in) == (1e-6, 0, 1, 0, "loss")
    ppo = settings("--algo", "ppo", "--model", "m")[0]
    assert (ppo.samples_per_prompt, ppo.kl_in, ppo.critic_model) == (1, "reward", "m")


def test_flags_override_a_recipe_which_overrides_the_preset(tmp_path):
    recipe = "\ufeffalgo: dapo\r\nlr: 1e-5\r\nclip-high: 0.3\r\noptimizer_offload: on\r\n"
    recipe += "max_logprob_gap: off\r\nseed: 1\r\nreward: math"
    (tmp_path / "r.yaml").write_text(recipe)
    config, problems = settings("--config", tmp_path / "r.yaml", "--seed=2", "--reward_weights", -1, "--no-shuffle")
    assert not problems and (config.lr, config.clip_high, config.resample_rounds, config.seed) == (1e-5, 0.3, 4, 2)
    assert (config.optimizer_offload, config.max_logprob_gap, config.reward_weights, config.shuffle) == (
        "on",
        0,
        [-1],
        False,
    )


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("kl_coeff: 1", "Did you mean --kl-coef?"),
        ("lr: 1\nlr: 2", "sets lr more than once"),
        ("lr:", "gives no value for lr"),
        ("lr: .nan", "finite"),
        ("steps: yes", "needs a value"),
        ("temperature: 0", "greater than 0"),
        ("a: b: c", "not valid YAML"),
        ("samples_per_prompt: 1", "at least 2"),
        ("steps: 1\nepochs: 1", "not both"),
        ("reward: [a, b]\nreward_weights: 1", "1 values for 2 rewards"),
        ("engine_options: '{a'", "JSON object"),
    ],
)
def test_problems(tmp_path, recipe, message):
    (tmp_path / "r.yaml").write_text(recipe)
    (problem,) = load_config({"config": tmp_path / "r.yaml"})[1]
    assert message in problem


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("examples/recipes/*.yaml")), ids=lambda path: path.stem)
def test_recipes_are_valid(recipe):
    assert not load_config({"config": recipe}, required=("model", "data", "reward", "out"))[1]


@pytest.mark.parametrize(
    "tool", sorted(set(ROOT.glob("tools/*.py")) - {ROOT / "tools/make_docs.py"}), ids=lambda path: path.stem
)
def test_help_loads_no_heavy_library(tool):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", tool, "--help"], capture_output=True, text=True, check=True
    )
    assert (
        "usage: megarl" in result.stdout and " torch\n" not in result.stderr and " transformers\n" not in result.stderr
    )
    if tool.stem.startswith("train_"):
        shown = {name for name in Config.model_fields if re.search(rf"^  {flag(name)}[ ,]", result.stdout, re.M)}
        assert shown == Config(method=tool.stem.removeprefix("train_")).plain().keys()


def test_repeating_a_list_flag_adds_to_it():
    assert settings("--reward", "math", "--reward", "format", "length")[0].reward == ["math", "format", "length"]


def test_a_saved_config_follows_a_changed_flag(tmp_path):
    saved = settings("--model", "a", "--reward", "math", "--clip-low", 0.1)[0].plain()
    (tmp_path / "config.yaml").write_text(json.dumps(saved))
    flags = ["--algo", "ppo", "--model", "b", "--tp", 2, "--reward", "math", "format"]
    assert settings("--config", tmp_path / "config.yaml", *flags) == settings(*flags, "--clip-low", 0.1)


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == settings_page(), "run `make docs`"
