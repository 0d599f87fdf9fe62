"""The doctor passes a sound stack, and names each planted fault."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from megarl.config.loading import load_config
from megarl.families.model_weights import parameter_count
from megarl.families.parallelism_checks import layout_problems
from megarl.families.registry import describe, read_config
from megarl.families.tiny_config import tiny_text_config
from megarl.runtime.microbenchmarks import BETWEEN_NODES, warnings
from tests.support import tiny, vision
from tests.support.ranks import ROOT, Ranks, own_network
from tools.make_docs import gpu_recipes, plan_flags

slow = pytest.mark.slow
FAULTS = {
    "bridge": (
        """
from megarl.weights import vllm_bridge
make_plan = vllm_bridge.make_plan
def forgetful(*args):
    plan = make_plan(*args)
    plan.local[:] = [transfer for transfer in plan.local if "layers.1.mlp.up_proj" not in transfer.box.key]
    return plan
vllm_bridge.make_plan = forgetful
""",
        "The weight bridge missed model.layers.1.mlp.up_proj.weight",
    ),
    "scale": (
        """
from megarl.rl import loss_inputs
weight = loss_inputs.token_weight
loss_inputs.token_weight = lambda *args: 2 * weight(*args)
""",
        "The gradient's scale is wrong: it is 2 times",
    ),
    "cache": (
        """
from vllm.v1.core.block_pool import BlockPool
BlockPool.reset_prefix_cache = lambda *args, **kwargs: True
""",
        "prefix cache was not reset",
    ),
}
BOTH_IN_FP8 = "--rollout-dtype fp8 --kv-cache-dtype fp8"
NO_DRAIN = "from megarl.rollout.engine import Engine; Engine._drain = lambda self: None"
SHAPES = ROOT / "tests" / "fixtures" / "shapes"
SCRIPT = """
import sys
from megarl.runtime import device
device.prepare_environment()
device.select()
{}
from megarl.cli import main
sys.exit(main(["doctor", *sys.argv[1:]]))
"""


def in_a_fork(out, *flags, fault=""):
    """On one rank, from the process that has the libraries loaded."""

    def run():
        import torch.distributed as dist

        from megarl.cli import main

        dist.destroy_process_group()
        exec(fault, {})
        return main(["doctor", *flags, *(["--out", str(out)] if flags else [])])

    ranks = Ranks(1, run)
    return ranks.results()[0], ranks.output


def test_the_installation():
    code, output = in_a_fork(None)
    assert code == 0 and "megatron-core       0.21.0" in output and "No problems found" in output
    code, output = in_a_fork(None, fault="from megarl.commands.doctor.installation import PINS; PINS['vllm'] = '1'")
    assert code == 1 and "megarl is written for 1" in output


def test_a_sound_stack_passes(tmp_path):
    code, output = in_a_fork(tmp_path, "--train")
    found = json.loads((tmp_path / "doctor.json").read_text())
    assert code == 0 and found["passed"] and "resuming after step 2" in output, output
    assert len(found["errors"]["float32"]) == 7 and 0 < found["errors"]["float32"]["gradient"]["worst"] < 1e-4
    assert found["rates"]["matmul"] > 0 and found["memory_gib"]["host process"]["measured"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["doctor.json"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(tmp_path, fault):
    code, output = in_a_fork(tmp_path, "--train", '--engine-options={"block_size": 64}', fault=FAULTS[fault][0])
    (problem,) = json.loads((tmp_path / "doctor.json").read_text())["problems"]
    assert code == 1 and FAULTS[fault][1] in problem and problem in output


def test_a_batch_left_in_flight_is_caught_on_an_moe_recipe(tmp_path):
    recipe = ["--config", str(ROOT / "examples/recipes/qwen3-30b-a3b.yaml"), "--model", str(SHAPES / "Qwen3-30B-A3B")]
    code, output = in_a_fork(
        tmp_path, "--train", *recipe, "--tp=1", "--ep=1", "--rollout-tp=1", "--rollout-dp=1", fault=NO_DRAIN
    )
    found = json.loads((tmp_path / "doctor.json").read_text())
    assert code == 1 and found["job"]["family"] == "qwen3_moe" and "output in flight" in output, output


def subject(model, tmp_path, name):
    if name in vision.FAMILIES and name != "gemma3":  # whose text model has a case of its own
        return vision.save(tmp_path / "given", name)
    return model(name) if name in tiny.VARIANTS else SHAPES / name


@pytest.mark.parametrize(
    ("name", "family", "flags", "features"),
    [
        (
            "DeepSeek-V3",
            "deepseek_v3",
            "--algo ppo --lora-rank 4 --max-staleness 1 --routing-replay",
            ["LoRA", "critic", "carried work", "routing replay"],
        ),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("Qwen2.5-VL-7B", "qwen2_5_vl", "--train-vision", ["images", "trained vision tower"]),
                ("Qwen3.5-35B-A3B", "qwen3_5_moe_text", "--dtype bfloat16", []),
                ("GLM-4.5-Air", "glm4_moe", "", []),
                ("qwen3_5", "qwen3_5", "--algo ppo", ["critic", "images"]),
                ("qwen3_vl", "qwen3_vl", "--max-staleness 1", ["carried work", "images"]),
                ("idefics3", "idefics3", "--lora-rank 2", ["LoRA", "images"]),
                ("gemma3", "gemma3_text", "--lora-rank 2 --dtype bfloat16", ["LoRA"]),
                ("mixtral", "mixtral", "", []),
                ("gemma-4-31B-it", "gemma4_text", "--dtype bfloat16", []),
                ("gemma-4-26B-A4B-it", "gemma4_text", "--lora-rank 2", ["LoRA"]),
                ("gemma-4-E2B-it", "gemma4_text", "--algo ppo", ["critic"]),
                ("GLM-4.7-Flash", "glm4_moe_lite", "", []),
                ("Qwen3-Next-80B-A3B", "qwen3_next", "--lora-rank 2", ["LoRA"]),
                ("MiniMax-M2", "minimax_m2", "--dtype bfloat16", []),
                (
                    "gpt-oss-20b",
                    "gpt_oss",
                    "--algo ppo --max-staleness 1 --routing-replay",
                    ["critic", "carried work", "routing replay"],
                ),
                (
                    "gpt-oss-120b",
                    "gpt_oss",
                    f"{BOTH_IN_FP8} --lora-rank 2 --dtype bfloat16",
                    ["LoRA", "FP8 weights", "FP8 cache"],
                ),
                ("Nemotron-H-8B", "nemotron_h", "--algo ppo", ["critic"]),
                ("Nemotron-3-Super", "nemotron_h", "--lora-rank 2 --routing-replay", ["LoRA", "routing replay"]),
                ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron_h", "--dtype bfloat16", []),
                ("Olmo-3-32B", "olmo3", "--algo ppo", ["critic"]),
                ("Qwen3-VL-30B-A3B", "qwen3_vl_moe", "", ["images"]),
                ("Gemma-3-27B", "gemma3", "--train-vision", ["images", "trained vision tower"]),
                ("qwen3_5", "qwen3_5", f"{BOTH_IN_FP8} --dtype bfloat16", ["images", "FP8 weights", "FP8 cache"]),
                ("idefics3", "idefics3", "--rollout-dtype fp8 --lora-rank 2", ["LoRA", "images", "FP8 weights"]),
                ("DeepSeek-V3", "deepseek_v3", f"{BOTH_IN_FP8} --dtype bfloat16", ["FP8 weights", "FP8 cache"]),
            ]
        ),
    ],
)
def test_it_checks_the_jobs_own_family_and_features(model, tmp_path, name, family, flags, features):
    code, output = in_a_fork(tmp_path, "--train", "--model", str(subject(model, tmp_path, name)), *flags.split())
    found = json.loads((tmp_path / "doctor.json").read_text())
    assert code == 0 and not found["warnings"], output
    assert found["job"] == {"family": family, "features": features}


OFFLINE_FAULTS = {
    "gradient": (
        """
from megarl.algorithms import offline_losses
terms = offline_losses.reward_model_terms
def without_the_rejected_sides_gradient(sides, center_coef):
    outputs = sides.outputs.clone()
    outputs[:, 1] = outputs[:, 1].detach()
    return terms(sides._replace(outputs=outputs), center_coef)
offline_losses.reward_model_terms = without_the_rejected_sides_gradient
""",
        "rm",
        "at step 1: The gradient of the policy's",
    ),
    "loss": (
        """
from megarl.offline.update import OfflineUpdater
means = OfflineUpdater._means
OfflineUpdater._means = lambda *args: {"loss": 1.01 * means(*args)["loss"]}
""",
        "sft",
        "at step 1: The loss is",
    ),
    "reference": (
        """
from megarl.offline.reference import ReferenceLogprobs
read = ReferenceLogprobs.__call__
ReferenceLogprobs.__call__ = lambda self, numbers: read(self, numbers[::-1])
""",
        "dpo",
        "at step 1: The gradient",
    ),
    "head": (
        """
import torch
from safetensors.torch import load_file, save_file
from megarl.training import export
write = export.write_export
def with_another_head(target, *args):
    write(target, *args)
    weights = {key: one.clone() for key, one in load_file(target / "model.safetensors").items()}
    save_file(weights | {"score.weight": -weights["score.weight"]}, target / "model.safetensors")
export.write_export = with_another_head
""",
        "rm",
        "The export's score.weight is not the trained one",
    ),
}


@pytest.mark.parametrize(
    "fault", ["gradient", *(pytest.param(one, marks=slow) for one in ("loss", "reference", "head"))]
)
def test_a_planted_fault_is_named_without_an_engine(tmp_path, fault):
    planted, method, named = OFFLINE_FAULTS[fault]
    code, output = in_a_fork(tmp_path, "--train", "--method", method, fault=planted)
    problem = json.loads((tmp_path / "doctor.json").read_text())["problems"][0]
    assert code == 1 and named in problem and problem in output, output


@pytest.mark.parametrize(
    ("name", "method", "flags", "features"),
    [
        ("Qwen2.5-72B", "dpo", "--config RECIPES/qwen2.5-72b-dpo.yaml --tp 1 --pp 1", []),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("Qwen2.5-VL-7B", "sft", "--train-vision", ["images", "trained vision tower"]),
                ("Qwen3.5-35B-A3B", "sft", "--dtype bfloat16", []),
                ("idefics3", "dpo", "--lora-rank 2 --loss ipo --sft-coef 0.5", ["LoRA", "images"]),
                ("mixtral", "dpo", "--loss sigmoid_norm --reference-model other", ["separate reference"]),
                ("gemma3", "dpo", "--dtype bfloat16", []),
                ("Qwen3-32B", "rm", "--center-coef 0.1 --dtype bfloat16", []),
                ("GLM-4.5-Air", "rm", "--lora-rank 2", ["LoRA"]),
                ("qwen3_vl", "rm", "", ["images"]),
            ]
        ),
    ],
)
def test_it_checks_the_methods_without_an_engine(model, tmp_path, name, method, flags, features):
    given = [word.replace("RECIPES", str(ROOT / "examples/recipes")) for word in flags.split()]
    given += [] if "--config" in flags else ["--method", method]
    code, output = in_a_fork(tmp_path, "--train", "--model", str(subject(model, tmp_path, name)), *given)
    found = json.loads((tmp_path / "doctor.json").read_text())
    assert code == 0 and not found["warnings"] and "resuming after step 2" in output, output
    assert found["job"]["features"] == [f"--method {method}", *features] and "rollout_tp" not in found["layout"]
    (errors,) = found["errors"].values()
    print(errors)
    assert errors.keys() == {"loss", "gradient scale", "gradient", "update", "export"} and errors["gradient"]["worst"]


@pytest.mark.parametrize("recipe", gpu_recipes(), ids=lambda path: path.stem)
def test_every_recipes_tiny_model_suits_its_layout(recipe):
    flags = plan_flags(recipe)
    real = read_config(Path(flags[flags.index("--model") + 1]))
    layout = load_config({"config": str(recipe), "stage_layers": []})[0]
    text = tiny_text_config(real, layout)
    whole = type(real)(text_config=text) if real.get_text_config() is not real else type(real).from_dict(text)
    wanted, arch = describe(real, "real"), describe(whole, "tiny").text_only()
    assert not layout_problems(arch, layout, "tiny", policy=True) and parameter_count(arch) < 1e8
    assert {type(block) for block in arch.blocks} == {type(block) for block in wanted.blocks}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("--tp 2 --pp 2 --algo ppo", None),
        ("--tp 2 --cp 2 --ep 2 --dtype bfloat16", None),
        ("--tp 2 --ep 2 --rollout-dp 2", None),
        ("--tp 2 --pp 2", "scale"),
        ("--tp 2 --pp 2 --method dpo", None),
        ("--tp 2 --cp 2 --ep 2 --method rm", None),
    ],
)
def test_under_torchrun(tmp_path, flags, fault):
    (tmp_path / "doctor.py").write_text(SCRIPT.format(FAULTS[fault][0] if fault else ""))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4", tmp_path / "doctor.py"]
    command += ["--train", *flags.split(), "--out", tmp_path / "out"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, preexec_fn=own_network, timeout=600)
    found = json.loads((tmp_path / "out" / "doctor.json").read_text())
    print(done.stdout)
    assert (done.returncode, found["passed"]) == ((1, False) if fault else (0, True)), done.stdout + done.stderr
    assert fault or found["rates"]["all-reduce, tensor"] > 0
    assert "--cp" not in flags or found["rates"]["all-reduce, context"] > 0
    assert not fault or FAULTS[fault][1] in found["problems"][0]


def test_socket_speed_is_a_warning_between_nodes_only():
    assert "socket speed" in warnings({BETWEEN_NODES: 1.1})[0]
    assert not warnings({BETWEEN_NODES: 20.0}) and not warnings({"all-reduce, all ranks": 1.1})
