"""Run megarl and TRL in turn on the same cores, then the weight bridge and its baseline. Prints Markdown."""

import argparse
import json
import random
import statistics
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import transformers

from benchmarks import overlap, random_models
from benchmarks.bridge import print_plan_times
from benchmarks.offline import write_rows
from benchmarks.prediction import WORKLOADS
from benchmarks.profiling import print_profiles
from benchmarks.running import child, median, spread, write
from benchmarks.step import GROUP
from benchmarks.tail import MAX_TOKENS, PROMPTS
from megarl.config.data import DataSettings
from megarl.data.prompts import DataSet

PARTS = (
    "short",
    "long",
    "tail",
    "bfloat16",
    "moe",
    "pass",
    "profile",
    "overlap",
    "scaling",
    "optimizer",
    "save",
    "experts",
    "bridge",
    "judge",
    "sandbox",
    "episodes",
    "launches",
    "plan",
    "images",
    "sft",
    "dpo",
    "rm",
    "rows",
)


def step(scratch: Path, name: str, **arguments: Any) -> dict[str, Any]:
    return child(scratch, ["benchmarks.step", name], json.dumps(arguments))


def against_trl(scratch: Path, name: str, micro_batch: int, **workload: Any) -> dict[str, Any]:
    ours, theirs = (
        step(scratch, "with_megarl", **workload),
        step(scratch, "with_trl", micro_batch=micro_batch, **workload),
    )
    print(f"\n{name}: {statistics.mean(ours['prompt_tokens']):.0f} prompt and {workload['tokens']} response tokens\n")
    print("| | step, s | generation | training | sync | peak memory, GiB |\n|---|---|---|---|---|---|")
    for label, run in (("megarl", ours), ("TRL", theirs)):
        phases = [f"{median(run[phase]):.2f}" if phase in run else "" for phase in ("rollout", "train", "sync")]
        print(f"| {label} | {spread(run['step'])} | {' | '.join(phases)} | {run['peak_bytes'] / 2**30:.2f} |")
    ratios = median(ours["step"]) / median(theirs["step"]), ours["peak_bytes"] / theirs["peak_bytes"]
    print("| ratio | {:.2f} | | | | {:.2f} |".format(*ratios))
    print(f"\nThe rollout driver takes {ours['driver_share'][0]:.2%} of a step.")
    print(f"\nTraining pass: {median(ours['pass_flops']) / 1e9:.0f} GFLOP/s.", flush=True)
    return ours


def on_a_random_model(scratch: Path, config: Any, workload: dict[str, Any]) -> dict[str, Any]:
    """Returns the workload for a new model, with prompts as long as the short ones."""
    model = scratch / config.model_type
    print(f"\nA random {config.model_type} of {random_models.write_model(model, config) / 1e6:.0f} M parameters")
    return workload | {"model": str(model), "data": write(scratch / "letters.jsonl", random_models.texts([45] * 400))}


def tail(scratch: Path, data: str, steps: int) -> None:
    """Whole runs, with no warm-up left out: a first step that carries does work that later ones train on."""
    print("\n| Long tail | steps | mean length | s a 1,000 trained tokens | of it generation |\n|---|---|---|---|---|")
    for label, name, more in (
        ("megarl, waiting", "with_megarl", {"steps": 2 * steps, "staleness": 0}),
        ("megarl, carrying", "with_megarl", {"steps": 2 * steps, "staleness": 2}),
        ("TRL", "with_trl", {"steps": steps}),
    ):
        run = child(scratch, ["benchmarks.tail", name], json.dumps({"data": data, **more}))
        thousands, length = sum(run["tokens"]) / 1000, statistics.mean(run["tokens"]) / PROMPTS / GROUP
        seconds = " | ".join(f"{sum(run[phase]) / thousands:.1f}" for phase in ("step", "rollout"))
        print(f"| {label} | {more['steps']} | {length:.0f} | {seconds} |", flush=True)


def offline(scratch: Path, method: str, steps: int) -> None:
    """Each trainer runs at two sizes of a pass. The ratios are to TRL's faster one."""
    job = {"method": method, "data": write_rows(scratch / f"{method}.jsonl", method, steps), "steps": steps}

    def run(name: str, size: int) -> dict[str, Any]:
        return child(scratch, ["benchmarks.offline", name], json.dumps(job | {"micro_batch": size}))

    theirs = {f"TRL, {size} a pass": run("with_trl", size) for size in (1, 2)}
    ours = {"megarl": run("with_megarl", 0), "megarl, 256 tokens a pass": run("with_megarl", 256)}
    best = min(theirs.values(), key=lambda one: median(one["step"]))
    print(f"\n| {method} | step, s | ratio | peak memory, GiB | ratio |\n|---|---|---|---|---|")
    for label, one in (ours | theirs).items():
        seconds = f"{spread(one['step'])} | {median(one['step']) / median(best['step']):.2f}"
        memory = f"{one['peak_bytes'] / 2**30:.2f} | {one['peak_bytes'] / best['peak_bytes']:.2f}"
        print(f"| {label} | {seconds} | {memory} |", flush=True)


def predictions(scratch: Path, data: dict[str, str], steps: int) -> None:
    print("\n| Workload | predicted, s | measured, s | ratio | in generation |\n|---|---|---|---|---|")
    for name, (ranks, kind, settings) in WORKLOADS.items():
        launcher = ["torch.distributed.run", "--nproc-per-node", str(ranks), "-m", "benchmarks.prediction"]
        run = child(scratch, launcher, json.dumps(settings | {"data": data[kind], "steps": steps}))
        ratios = " | ".join(f"{median(run[f'predicted/{of}']) / median(run[of]):.2f}" for of in ("step", "rollout"))
        print(f"| {name} | {median(run['predicted/step']):.3g} | {spread(run['step'])} | {ratios} |", flush=True)


def saving(scratch: Path, data: str, pairs: int, rollout: str) -> None:
    run = child(scratch, ["benchmarks.saving"], data, str(pairs), rollout)
    added = [during - before for during, before in zip(run["with"], run["without"], strict=True)]
    print(
        f"\nA save of {run['bytes'] / 1e9:.2g} GB takes {run['alone']:.3g} s alone, and {spread(run['save'])} s beside "
        f"a rollout that {rollout} for {spread(run['without'])} s. "
        f"It adds {spread(added)} s to the step: "
        f"{median(added) / run['alone']:.2f} of its time alone.",
        flush=True,
    )


def experts(scratch: Path, **shape: Any) -> None:
    print(f"\n| 128 experts, 8 a token: {shape} | forward and backward, s | launches |\n|---|---|---|")
    for label, run in child(scratch, ["benchmarks.experts"], json.dumps(shape)).items():
        print(f"| {label} | {spread(run['seconds'])} | {run['launches']:,} |", flush=True)


def bridge(scratch: Path) -> None:
    shape = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=8192, num_hidden_layers=8, **shape))
    model.save_pretrained(scratch / "model")
    print(f"\nWeight sync of {model.num_parameters() / 1e6:.0f} M float32 parameters\n")
    print("| | bridge, s | gather and load, s | speed-up | bytes received | lower bound |\n|---|---|---|---|---|---|")
    for tp in (2, 4):
        launcher = ["torch.distributed.run", "--nproc-per-node", str(2 * tp), "-m", "benchmarks.bridge"]
        run = child(scratch, launcher, str(scratch / "model"), str(tp))
        times = (
            f"{spread(run['bridge'])} | {spread(run['gather'])} | {median(run['gather']) / median(run['bridge']):.1f}"
        )
        print(f"| TP{tp} x PP2 | {times} | {sum(run['received']):,} | {sum(run['lower_bound']):,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="A hub id, or a local copy of the training file.")
    parser.add_argument("--steps", type=int, default=3, help="Timed steps, after one warm-up.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="Sequences in one of TRL's training passes.")
    args, rng = parser.parse_args(), random.Random(0)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        scratch, ask = Path(name), "What is {} + {}? Please answer with one number."
        sums = [[{"role": "user", "content": ask.format(rng.randint(1, 20), rng.randint(1, 20))}] for _ in range(400)]
        short = {"data": write(scratch / "short.jsonl", sums), "tokens": 12, "prompts": 4, "steps": args.steps + 1}
        if {"long", "tail", "pass", "profile", "plan"} & set(
            args.only
        ):  # read first, so that a missing data set shows at once
            data = DataSet([args.gsm8k], "train", "--gsm8k", DataSettings())
            questions = [data.reader.read(row).content for _, row in islice(data.files()[0].rows(), 400)]
            long = short | {"data": write(scratch / "long.jsonl", questions), "tokens": 128}
        if "short" in args.only:
            ours, tied = (
                against_trl(scratch, "Short answers", args.trl_micro_batch, **short),
                step(scratch, "with_megarl", ties=True, **short),
            )
            print(
                f"With half of the groups tied, a step takes {spread(tied['step'])} s, "
                f"{median(tied['step']) / median(ours['step']):.2f} of that."
            )
        if "long" in args.only:
            against_trl(scratch, "Long answers", args.trl_micro_batch, **long)
        if "bfloat16" in args.only:
            small = on_a_random_model(scratch, random_models.dense(layers=2), short) | {"prompts": 2}
            against_trl(scratch, "In bfloat16", args.trl_micro_batch, dtype="bfloat16", **small)
        if {"moe", "profile"} & set(args.only):
            moe = on_a_random_model(scratch, random_models.with_experts(layers=8), short)
        if "moe" in args.only:
            against_trl(scratch, "With experts", args.trl_micro_batch, **moe)
        if "profile" in args.only:
            fixed = {"steps": 2, "every": 1, "sampling_options": {"ignore_eos": True}}
            long_tail = long | {"steps": 1, "every": 8, "prompts": PROMPTS, "tokens": MAX_TOKENS}
            print_profiles(scratch, {"Short": short | fixed, "Long tail": long_tail, "Experts": moe | fixed})
        if "overlap" in args.only:
            overlap.print_padding_at_full_size()
            overlap.print_measured(scratch)
        for method in ("sft", "dpo", "rm"):
            if method in args.only:
                offline(scratch, method, args.steps + 1)
        if "rows" in args.only:
            print("\n| SFT's data | checking, s | tokenizing, s | peak memory of a rank, MB |\n|---|---|---|---|")
            found = child(scratch, ["benchmarks.examples"], "5000")
            for run in (found["small"], found["large"]):
                seconds = f"{run['check_seconds']:.3g} | {run['tokenize_seconds']:.3g}"
                print(f"| {run['rows']:,} rows | {seconds} | {run['peak_bytes'] / 1e6:.0f} |", flush=True)
        if "tail" in args.only:
            tail(scratch, long["data"], args.steps)
        if "plan" in args.only:
            predictions(scratch, {"short": short["data"], "long": long["data"]}, args.steps + 1)
        if "optimizer" in args.only:
            rate = step(scratch, "host_optimizer")["rate"]
            print(f"\nThe host optimizer steps {spread(rate)} million parameters a second on one core.")
        if "save" in args.only:
            for rollout in ("waits", "computes"):
                saving(scratch, short["data"], args.steps + 1, rollout)
        if "experts" in args.only:
            experts(scratch, hidden=2048, width=768, tokens=1024, dtype="bfloat16")  # Qwen3-30B-A3B's
            experts(scratch, hidden=256, width=96, tokens=1024, dtype="bfloat16")
        if "pass" in args.only:
            for name, workload in (("Short", short), ("Long", long | {"prompts": 1})):
                run = step(scratch, "with_megarl", paired=True, **workload)
                shares = [100 * a / b for a, b in zip(run["pass_flops"], run["machine_flops"], strict=True)]
                rate = median(run["machine_flops"]) / 1e9
                print(f"\n{name} pass: {spread(shares)}% of the {rate:.0f} GFLOP/s sustained around it.", flush=True)
        if "scaling" in args.only:
            few, many = (step(scratch, "with_megarl", **short | {"prompts": count})["step"] for count in (2, 20))
            print(
                f"\n16 samples take {spread(few)} s and 160 take {spread(many)} s: "
                f"{median(many) / median(few):.1f} times as long."
            )
        if "bridge" in args.only:
            bridge(scratch)
            print_plan_times()
        if "judge" in args.only:
            seconds = child(scratch, ["benchmarks.judge"])["seconds"]
            print(f"\n256 samples are scored in {spread(seconds)} s by a judge that takes 1 s a call.")
        if "sandbox" in args.only:
            print("\n| A sample, ms | --reward code | bare python | bare python -S |\n|---|---|---|---|")
            for label, ways in child(scratch, ["benchmarks.sandbox"]).items():
                print(f"| {label} | {' | '.join(f'{milliseconds:.1f}' for milliseconds in ways.values())} |")
        if "launches" in args.only:
            for name, changes in (("as planned", {}), ("with every layer recomputed", {"recompute": "on"})):
                found = child(scratch, ["benchmarks.launches"], json.dumps(changes))
                kernels, waits = (sum(found[kind].values()) for kind in ("kernels", "waits"))
                print(f"\nA 72B micro-batch, {name}: {kernels:,.0f} launches and {waits:g} waits (traced).")
        if "images" in args.only:
            print("\n| Images | step, s | generation | training | peak memory, GiB |\n|---|---|---|---|---|")
            for label in ("megarl", "TRL"):
                run = child(scratch, ["benchmarks.images", f"with_{label.lower()}"], str(args.steps + 1))
                phases = " | ".join(f"{median(run[phase]):.1f}" for phase in ("rollout", "train"))
                print(f"| {label} | {spread(run['step'])} | {phases} | {run['peak_bytes'] / 2**30:.2f} |", flush=True)
        if "episodes" in args.only:
            print("\n| 64 episodes | step, s | generation and tools | calls |\n|---|---|---|---|")
            for label in ("megarl", "TRL"):
                run = child(scratch, ["benchmarks.episodes", f"with_{label.lower()}"], str(args.steps + 1))
                print(f"| {label} | {spread(run['step'])} | {median(run['rollout']):.1f} | {run['calls']:.0f} |")


if __name__ == "__main__":
    main()
