"""Which layout a job gets, in a plan and in a run, and the advice for one that does not fit."""

import json
import re
import shlex
from dataclasses import replace
from itertools import product

import pytest
import yaml

import megarl
from megarl.cli import main
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.config.planned import SIZES, given_layout
from megarl.planning import layout_search
from megarl.planning.advice import refusal, tight_warning
from megarl.planning.auto_settings import choose, resolved_config
from megarl.planning.estimate import GIB, Hardware, Traced
from megarl.planning.layout_choice import chosen_layout, with_record
from megarl.planning.layout_search import LayoutSearch, table_speeds
from megarl.planning.offline_timing import timing_of
from megarl.planning.workload import Workload
from megarl.startup.model_specs import find_models, within_context
from tests.planning.test_planner import RECIPES, plan
from tests.support.offline_runs import offline_job
from tests.support.ranks import ROOT, on_ranks
from tests.support.runs import Run
from tools.make_docs import plan_flags

SHAPES = ROOT / "tests" / "fixtures" / "shapes"
LARGE = RECIPES / "qwen2.5-72b-grpo.yaml"
slow = pytest.mark.slow


def h100s(nodes, gpus=8, host_gib=931):
    return Hardware(nodes, gpus, 79.2 * GIB, host_gib * GIB, "H100")


def shaped(name, **settings):
    config, problems = load_config({"model": SHAPES / name} | settings)
    assert not problems
    return config, find_models(config).architectures


def answer_to(capsys, name, nodes, *flags):
    hardware = ["--gpu", "H100", "--nodes", str(nodes), "--gpus-per-node", "8", "--host-memory-gib", "931"]
    code = main(["plan", "--quick", "--json", "--model", str(SHAPES / name), *hardware, *flags])
    answer = json.loads(capsys.readouterr().out)
    assert code == (0 if answer["fits"] else 1)
    return answer


def test_a_job_with_no_layout_flags_gets_the_fastest_that_fits_and_a_command_for_it(capsys):
    lengths = ["--prompts-per-step", "256", "--max-new-tokens", "16384"]
    flags = [
        *lengths,
        "--no-shuffle",
        "--system-prompt=-it's $HOME",
        "--reward",
        "math",
        "https://me:secret1@judge.test",
    ]
    answer = answer_to(capsys, "Qwen3-30B-A3B", 1, *flags)
    best = answer["layouts"][0]
    assert answer["fits"] and answer["layout"]["is_planners_choice"]
    assert answer["step_seconds"] == best["step_seconds"] == min(each["step_seconds"] for each in answer["layouts"])
    assert {2, 4, 8} <= {each["rollout_dp"] for each in answer["layouts"]} and len(answer["layouts"]) == 100

    words = shlex.split(answer["command"])
    assert words[:6] == ["torchrun", "--nproc-per-node", "8", "-m", "megarl", "train"] and "secret1" not in str(words)
    pasted = load_config(parse_settings(Parser("train", ""), words[6:]))[0]
    assert {name: getattr(pasted, name) for name in SIZES} == {name: best[name] for name in SIZES}
    assert (pasted.shuffle, pasted.system_prompt, pasted.max_new_tokens) == (False, "-it's $HOME", 16384)


def test_plain_data_parallelism_stays_where_it_fits_unless_auto_is_asked_for(capsys):
    plain, auto = (answer_to(capsys, "Qwen2.5-7B", 1, *flags) for flags in ([], ["--layout", "auto"]))
    assert {plain["layout"][name] for name in SIZES} == {1} and not plain["layout"]["is_planners_choice"]
    assert auto["step_seconds"] == plain["layouts"][0]["step_seconds"] < plain["step_seconds"]
    for layout in auto["layouts"][-1], auto["layouts"][1]:  # its flags leave nothing open
        again = answer_to(capsys, "Qwen2.5-7B", 1, "--layout", "auto", *layout["flags"].split())
        assert again["step_seconds"] == layout["step_seconds"] and len(again["layouts"]) == 1


@pytest.mark.parametrize(
    "given",
    [
        {"tp": 1},
        {"tp": 8, "rollout_dp": 4},  # the engine is then not as wide as --tp
        {"pp": 4, "rollout_tp": 2},
        {"virtual_stages": 2},
        {"stage_layers": [25, 23]},
        {"method": "sft", "ep": 2},
    ],
)
def test_layout_flags_that_are_given_stay_fixed(given):
    config, models = shaped("Qwen3-30B-A3B", layout="auto", **given)
    chosen = config.replace(**chosen_layout(config, models, h100s(1), {}))
    assert {name: getattr(chosen, name) for name in given} == given
    assert not choose(chosen, models, h100s(1)).shortfalls
    assert chosen.pp > 1 or not given.keys() & {"virtual_stages", "stage_layers"}


def test_a_given_layout_or_an_unchecked_one_is_never_replaced():
    for settings in ({"tp": 1}, {"memory_check": False}):
        assert chosen_layout(*shaped("Qwen2.5-72B", **settings), h100s(2), {}) == {}


@pytest.mark.parametrize(
    ("name", "hardware", "settings"),
    [
        ("Qwen2.5-72B", h100s(2), {"kl_coef": 0.1, "max_new_tokens": 8000}),
        ("Qwen2.5-3B", Hardware(1, 4, 0, 900 * GIB), {"algo": "ppo"}),
        pytest.param("Qwen3-30B-A3B", h100s(2), {"prompts_per_step": 512, "max_staleness": 1}, marks=slow),
        pytest.param("Qwen3.5-35B-A3B", h100s(1), {"lora_rank": 8, "kv_cache_dtype": "fp8"}, marks=slow),
        pytest.param("DeepSeek-V3", h100s(12), {"updates_per_step": 4, "rollout_dtype": "fp8"}, marks=slow),
    ],
)
def test_the_search_ranks_as_planning_every_layout_does_and_plans_few_for_the_first(name, hardware, settings):
    search = LayoutSearch(*shaped(name, **settings), hardware, {})
    every = [search.plan(trainer | engine) for trainer, engine in product(search.trainers, search.engines)]
    timings = (timing_of(one, table_speeds(hardware), Workload.expected(one.config)) for one in every)
    wanted = sorted(timing.phases()["step"] for timing in timings if not timing.estimate.shortfalls)
    assert [seconds for seconds, _ in search.ranked()] == wanted

    planned, plan_one = [], search.plan
    search.plan = lambda sizes: planned.append(sizes) or plan_one(sizes)
    assert search.fastest() and len(planned) <= len(every) / 3


def stored_after(given, models, hardware, before=None):
    """The settings that a start of this job stores."""
    config = load_config(given)[0]
    chosen = config.replace(**chosen_layout(config, models, hardware, before or {}))
    plain = resolved_config(with_record(config, choose(chosen, models, hardware))).plain()
    return yaml.safe_load(yaml.safe_dump(plain))


def sizes(settings):
    return {name: settings[name] for name in SIZES}


def test_a_resume_keeps_the_choice_only_on_the_same_hardware_with_the_same_flags(monkeypatch):
    given = {"model": SHAPES / "Qwen2.5-7B", "layout": "auto", "cp": 1}
    models = find_models(load_config(given)[0]).architectures
    first = stored_after(given, models, h100s(1))
    slow_links = replace(table_speeds(h100s(1)), link=1e8)  # as if the time model had changed since
    monkeypatch.setattr(layout_search, "table_speeds", lambda _: slow_links)
    anew = sizes(stored_after(given, models, h100s(1)))
    assert anew != sizes(first)
    for command in (given, {"config": first}):
        assert stored_after(command, models, h100s(1, host_gib=900), first) == first
        assert sizes(stored_after(command, models, replace(h100s(1), card="A100"), first)) == anew
        smaller = stored_after(command, models, h100s(1, gpus=3), first)
        assert smaller == stored_after(given, models, h100s(1, gpus=3)) and smaller["cp"] == 1
        assert stored_after(command | {"pp": 4}, models, h100s(1), first)["pp"] == 4
    plain = stored_after({"model": given["model"]}, models, h100s(1))
    assert sizes(stored_after({"config": plain, "layout": "auto", "cp": 1}, models, h100s(1), plain)) == anew


def test_stored_settings_count_as_given_only_if_the_user_gave_or_edited_them():
    given = {"model": SHAPES / "Qwen2.5-7B", "tp": 2, "pp": 1, "recompute": "on"}
    stored = stored_after(given, find_models(load_config(given)[0]).architectures, h100s(1))
    again = load_config({"config": stored})[0]
    assert given_layout(again) == {"tp": 2, "pp": 1} and again.rollout_tp == 2
    assert (again.recompute, again.optimizer_offload, again.kv_cache_gib) == ("on", "auto", 0)
    edited = load_config({"config": stored | {"cp": 2, "micro_batch_tokens": 3000}})[0]
    assert given_layout(edited)["cp"] == 2 and edited.micro_batch_tokens == 3000

    del stored["planned"], stored["layout"]  # as 0.1.0 wrote it
    released = load_config({"config": stored})[0]
    assert given_layout(released) == {"tp": 2} and released.kv_cache_gib == stored["kv_cache_gib"]


def advised(message):
    """The flags of each piece of advice."""
    for fix in re.search("What would[^:]*: (.*)\\.$", message)[1].split("; or "):
        more = re.match(r"(\d+) GPUs, the fewest that would do: \d+ nodes with (.*)", fix)
        yield (f"--nodes {int(more[1]) // 8} {more[2]}" if more else fix).split()


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ("--optimizer-offload off", "--optimizer-offload on"),
        ("--tp 2 --pp 1 --cp 2", "--tp"),
        ("--kv-cache-gib 70", "--kv-cache-gib 0"),
        ("--tp 2 --pp 1 --recompute off --optimizer-offload off", "--tp"),
        ("--host-memory-gib 256", "--lora-rank 16"),
        ("--layout auto --rollout-tp 1", "--tp"),
        ("--rollout-tp 2 --max-new-tokens 512", "--tp"),  # the peak is in the sync
    ],
)
def test_each_piece_of_advice_makes_the_job_fit(capsys, flags, first):
    answer = plan(capsys, LARGE, "--quick", *flags.split())
    assert not answer["fits"] and answer["command"] is None and f"What would: {first}" in answer["refusal"]
    for fix in advised(answer["refusal"]):
        assert plan(capsys, LARGE, "--quick", *flags.split(), *fix)["fits"], fix


def test_the_first_layout_that_is_advised_is_the_fastest(capsys):
    answer = answer_to(capsys, "Qwen2.5-72B", 2, "--tp", "1")
    assert next(advised(answer["refusal"])) == answer["layouts"][0]["flags"].split()


def test_a_tight_sync_is_not_told_to_shrink_its_micro_batches(capsys):
    flags = ["--quick", "--tp", "4", "--pp", "4", "--rollout-tp", "4", "--max-new-tokens", "64"]
    flags += ["--weight-offload", "all", "--recompute", "on"]  # so that two copies of the weights are the peak
    sync = sum(plan(capsys, LARGE, *flags)["phases"]["sync"].values())
    flags += ["--gpu", "H100", "--gpu-memory-gib", str(sync / 0.97)]
    answer = plan(capsys, LARGE, *flags)
    assert answer["peak_gpu_gib"] == pytest.approx(sync, abs=0.01) and "micro-batch" not in answer["warning"]
    for fix in advised(answer["warning"]):
        again = plan(capsys, LARGE, *flags, *fix)
        assert again["fits"] and not again["warning"], fix


def test_advice_allows_for_what_a_trace_found_beyond_the_formula():
    config, models = shaped("Qwen2.5-72B", tp=8, pp=2, max_new_tokens=16384)
    formula = choose(config, models, h100s(2))
    for policy_gib, say in ((74, refusal), (68, tight_warning)):
        peaks = dict.fromkeys(formula.phases, 1) | {"policy": policy_gib * GIB}
        traced = replace(formula, traced=dict.fromkeys(formula.stages, Traced(peaks, peaks)))
        for fix in advised(say(config, traced)):
            other = config.replace(**{k: v for k, v in dict(load_config(_flags(fix))[0]).items() if k in _flags(fix)})
            assert choose(other, models, h100s(2)).peak() + traced.peak() - formula.peak() < 79.2 * GIB, fix


def _flags(words):
    return parse_settings(Parser("train", ""), words)


def test_a_job_that_no_layout_holds_is_shown_the_closest(capsys):
    answer = answer_to(capsys, "Qwen3-235B-A22B", 1, "--layouts", "0")
    assert "does not fit in any layout" in answer["refusal"] and answer["peak_gpu_gib"] < 6 * 235 / 8 * 1.3
    for fix in advised(answer["refusal"]):
        assert answer_to(capsys, "Qwen3-235B-A22B", 1, "--layouts", "0", *fix)["fits"], fix
    assert main(["plan", *plan_flags(LARGE), "--gpu-memory-gib", "3", "--layouts", "0"]) == 1
    assert "No layout holds this model" in capsys.readouterr().out


def holding_less_than_data_parallelism_needs(settings, ranks):
    """Returns a function that gives a rank's job a host that is a little too small for plain data parallelism."""
    config = load_config(settings)[0]
    models = find_models(config, False).architectures
    need = choose(within_context(config, models.values()), models, Hardware(1, ranks, 0, 1e12)).host_bytes

    def before():
        from megarl.planning import auto_settings

        auto_settings.host_limit = lambda: need - 1000

    return before


def stored_layout(run):
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    return stored["layout"], stored["planned"]["hardware"], max(stored.get(name, 1) for name in SIZES)


def test_a_run_that_does_not_fit_plainly_trains_in_a_chosen_layout_and_resumes_on_other_hardware(job):
    settings = job(steps=1, schedule_steps=2, kv_cache_gib=0.01)
    run = Run(2, settings, holding_less_than_data_parallelism_needs(settings, 2))
    assert stored_layout(run) == ("auto", "1 x 2 CPU", 2) and "the planner's choice" in run.output
    Run(1, {"config": run.path / "config.yaml", "out": settings["out"], "steps": 2})
    assert stored_layout(run) == ("auto", "1 x 1 CPU", 1)
    run.assert_matches_the_oracle()


@slow
def test_a_resume_and_a_branch_keep_the_choice_and_an_evaluation_makes_its_own(job, tmp_path):
    settings = job(steps=1, kv_cache_gib=0.01)
    run = Run(2, settings, holding_less_than_data_parallelism_needs(settings, 2))
    first = sizes(yaml.safe_load((run.path / "config.yaml").read_text()))
    for again in (settings | {"steps": 2}, {"resume_from": str(run.path), "out": str(tmp_path / "branch"), "steps": 3}):
        assert sizes(yaml.safe_load((Run(2, again).path / "config.yaml").read_text())) == first
    words = ["--config", run.path / "config.yaml", "--eval-data", settings["data"], "--out", tmp_path / "scored"]
    assert on_ranks(1, lambda: main(["eval", *map(str, words)])) == [0]


@slow
@pytest.mark.parametrize("method", ["sft", "dpo", "rm"])
def test_the_other_methods_fall_back_on_a_chosen_layout(model, tmp_path, method):
    settings = offline_job(tmp_path, method, model(), steps=1)
    run = Run(2, settings, holding_less_than_data_parallelism_needs(settings, 2))
    assert stored_layout(run) == ("auto", "1 x 2 CPU", 2)


@slow
def test_a_script_falls_back_on_a_chosen_layout(model):
    settings = {"model": str(model()), "max_prompt_tokens": 16, "max_new_tokens": 4, "kv_cache_gib": 0.01}
    shrink_the_host = holding_less_than_data_parallelism_needs(settings, 2)

    def on_rank():
        shrink_the_host()
        with megarl.setup(settings) as (trainer, generator):
            assert generator.generate([megarl.RolloutRequest(prompt_ids=[1, 2, 3], seed=0)])
            return trainer.model.grid

    first, second = on_ranks(2, on_rank)
    assert first == second and max(first.tp, first.pp, first.cp, first.rollout_tp) == 2
