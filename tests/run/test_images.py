"""Whole runs with images, replayed through plain Transformers with the model's own processor."""

import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from megarl import UsageError
from megarl.config.loading import load_config
from megarl.data.row_checks import RawDataset
from megarl.startup.model_specs import find_models, open_image_processor
from tests.commands.test_convert import commands, round_trip
from tests.support import oracle, tiny, vision
from tests.support.learn import assemble
from tests.support.ranks import on_ranks
from tests.support.runs import Run, assert_identical, assert_same_change, lines, weights
from tests.training.test_packing import use_the_flash_branch

slow = pytest.mark.slow


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda family: vision.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def data(tmp_path):
    return vision.write_rows(tmp_path)


@pytest.fixture
def vision_job(job, vision_model, data):
    base = {"data": str(data), "prompts_per_step": 4, "samples_per_prompt": 3, "max_prompt_tokens": 96}
    return lambda family, **changes: job(model=str(vision_model(family)), **base | changes)


def watch(folder):
    """Keeps each rank's first gradient, and counts its towers' passes."""
    from megarl.runtime import world
    from megarl.training.optimizer import ShardedOptimizer
    from megarl.weights.image_encoding import ImageProcessor

    step, features = ShardedOptimizer.begin_step, ImageProcessor.features

    def keeping(optimizer, lr):
        if not optimizer.updates and not optimizer.model.arch.value_head:
            slabs = [(tuple(box), values.cpu().clone()) for box, values in optimizer.slabs("gradient", owned_only=True)]
            torch.save(slabs, folder / f"gradient_{world.rank()}.pt")
        return step(optimizer, lr)

    def counting(image_processor, tower, image):
        with (folder / "passes").open("a") as file:
            file.write(image.key + "\n")
        return features(image_processor, tower, image)

    ShardedOptimizer.begin_step, ImageProcessor.features = keeping, counting


def replayed(run, data, later=lambda sample: (), **options):
    """The oracle after the run's steps. The engine's log-probs and the ids are compared on the way."""
    settings, model = run.settings, oracle.load(run.settings["model"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(settings.get("train_vision", False) or not is_tower(name))
    plain = oracle.Oracle(model, **settings)
    for row in run.metrics:
        samples = []
        for sample in run.rollouts(row["step"]) if row["step"] else ():
            seen, ids = vision.processed(settings["model"], data, sample, later(sample), **options)
            assert sample["prompt_ids"] == ids
            samples.append(seen)
        for sample in plain.step(samples) if samples else ():
            torch.testing.assert_close(oracle.chosen(sample, sample["logprobs"]), sample["old"], atol=1e-3, rtol=0)
    return plain


def is_tower(name):
    return "vis" in name or "connector" in name or "projector" in name


def in_modules(tensors, family):
    if family == "gemma3":
        renamed = {key.replace("vision_model.", ""): value for key, value in tensors.items()}
        return {f"model.{key}".replace("language_model.model.", "language_model."): v for key, v in renamed.items()}
    if family != "qwen2_5_vl":
        return tensors
    renamed = {key.replace("model.", "model.language_model.", 1): value for key, value in tensors.items()}
    return {f"model.{key}" if key.startswith("visual") else key: value for key, value in renamed.items()}


@pytest.mark.parametrize(
    ("family", "trained"),
    [
        pytest.param(family, trained, marks=() if (family, trained) == ("qwen3_vl", True) else slow)
        for family in vision.FAMILIES
        for trained in (False, True)
    ],
)
def test_gradients_and_the_engines_logprobs(vision_job, data, tmp_path, family, trained):
    settings = vision_job(family, tp=2, pp=2, train_vision=trained, kl_coef=0.1, recompute="on" if trained else "off")
    run = Run(
        4, settings | {"micro_batch_tokens": 110, "passes_per_step": 1 if trained else 2}, lambda: watch(tmp_path)
    )
    plain = replayed(run, data)
    gradient = assemble([slab for rank in range(4) for slab in torch.load(tmp_path / f"gradient_{rank}.pt")])
    oracle.assert_close(in_modules(gradient, family), plain.gradients["policy"][0])
    assert any(map(is_tower, gradient)) == trained
    before, after = (oracle.tensors(oracle.load(folder)) for folder in (settings["model"], run.path / "hf"))
    assert_same_change(before, after, oracle.tensors(plain.policy), 0.05)
    assert weights(run.path / "hf").keys() == weights(settings["model"]).keys()
    assert transformers.AutoProcessor.from_pretrained(run.path / "hf").chat_template
    if not trained:  # for the engine, the old policy, the reference and both passes of both steps
        passes = (tmp_path / "passes").read_text().split()
        assert len(set(passes)) == 4 and len(passes) <= 8 and max(map(passes.count, passes)) <= 2


@slow
def test_flash_attention_is_told_that_an_images_tokens_see_each_other(vision_job, data):
    run = Run(1, vision_job("gemma3", steps=1, engine_options={"max_num_batched_tokens": 20}), use_the_flash_branch)
    assert run.metrics[0]["grad_norm"] == pytest.approx(replayed(run, data).norms["policy"][0], rel=1e-4)


@slow
def test_images_with_expert_parallelism(vision_job, data):
    run = Run(2, vision_job("qwen3_vl_moe", steps=1, ep=2, rollout_dp=2, routing_replay=True))
    assert run.metrics[0]["grad_norm"] == pytest.approx(replayed(run, data).norms["policy"][0], rel=1e-4)


def test_equal_texts_with_other_images_share_nothing_and_a_drawn_placeholder_is_a_token(vision_job, data, tmp_path):
    """One engine runs a sample at a time, so that each finds its predecessors' prompts in the cache."""
    reward = tmp_path / "reward.py"
    reward.write_text(
        "def size(completions, images):\n"
        "    return [sum(p.width for p in own) + len(c[0]['content']) / 100 for c, own in zip(completions, images)]"
    )
    settings = vision_job(
        "idefics3", steps=1, max_new_tokens=30, temperature=4, samples_per_prompt=6, engine_sequences=1, max_pixels=64
    )
    run = Run(
        1, settings | {"reward": [f"{reward}:size"], "eval_data": str(data), "shuffle": False}, lambda: watch(tmp_path)
    )
    replayed(run, data, size={"longest_edge": 8})
    samples, token = run.rollouts(1), json.loads((run.path / "hf" / "config.json").read_text())["image_token_id"]
    assert len({tuple(s["prompt_ids"]) for s in samples if s["row"] < 2}) == 1
    assert run.metrics[1]["rollout/cached_share"] > 0.5
    assert any(token in sample["response_ids"][:-1] for sample in samples)
    assert {(sample["row"], int(sample["reward"])) for sample in samples} == {(0, 12), (1, 12), (2, 17), (3, 0)}
    assert len((tmp_path / "passes").read_text().split()) == 4
    again = ["eval", "--config", run.path / "config.yaml", "--model", run.path / "hf", "--out", tmp_path / "scored"]
    assert commands(["report", run.path], again)[0] == [0, 0]
    assert lines(tmp_path / "scored" / "metrics.jsonl")[0]["eval/reward/mean"] == run.metrics[1]["eval/reward/mean"]
    assert '<img src="data:image/jpeg;base64,' in (run.path / "report.html").read_text()


CAMERA = """
from drawing import image  # a neighbour, which the reward's copy of the environment needs too

class Camera:
    def reset(self, **row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        shown = [{"type": "text", "text": "<|image_pad|>"}, {"type": "image", "image": image(len(reply), 8, 12)}]
        return shown if self.turns == 1 else image(7, 4, 4), len(reply) / 10, self.turns == 3
"""


@slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_vl", {"cp": 2, "train_vision": True}), ("idefics3", {"pp": 2}), ("gemma3", {"cp": 2})],
)
def test_an_environment_returns_images(vision_job, data, tmp_path, family, changes):
    (tmp_path / "camera.py").write_text(CAMERA)
    (tmp_path / "drawing.py").write_text(
        "import numpy as np\nfrom PIL import Image\ndef image(seed, width, height):\n"
        "    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))"
    )
    settings = vision_job(
        family, environment=f"{tmp_path}/camera.py:Camera", max_prompt_tokens=64, max_new_tokens=64, **changes
    )
    run = Run(
        2, settings | {"stop": list("abcdefghijklmnopqrstuvwxyz"), "max_pixels": 64 if family == "idefics3" else 0}
    )

    def later(sample):
        shown = [vision.image(len(sample["messages"][0]["content"]), 8, 12), vision.image(7, 4, 4)]
        return shown[: sum(message["role"] == "user" for message in sample["messages"])]

    replayed(run, data, later, **{"size": {"longest_edge": 8}} if family == "idefics3" else {})
    assert max(len(sample.get("pictures", ())) for sample in run.rollouts(1)) >= 3


@slow
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_ppo_resumes_with_its_towers_and_both_converters_keep_them(vision_job, tmp_path, family):
    settings = vision_job(
        family, algo="ppo", train_vision=True, weight_offload="all", kl_coef=0.1, dtype="bfloat16", steps=1
    )
    Run(2, settings | {"tp": 2})
    run = Run(2, settings | {"steps": 2, "max_staleness": 0})
    assert max(row["logprob_gap/mean"] for row in run.metrics) < 0.05
    assert commands(["export", run.path, tmp_path / "exported", "--verify"])[0] == [0]
    assert_identical(weights(tmp_path / "exported"), weights(run.path / "hf"))
    back, _ = round_trip(run.path / "hf", tmp_path)
    assert_identical(weights(back), weights(run.path / "hf"))
    assert transformers.AutoProcessor.from_pretrained(back).chat_template


@slow
@pytest.mark.parametrize(("family", "trained"), [("idefics3", False), ("qwen2_5_vl", True), ("gemma3", True)])
def test_an_adapter_loads_in_peft_and_the_export_in_vllm(vision_job, data, tmp_path, family, trained):
    settings = vision_job(family, lora_rank=2, lr=0.02, train_vision=trained, kl_coef=0.1)
    run = Run(1, settings)
    assert max(row["logprob_gap/max"] for row in run.metrics) < 1e-3
    sample = vision.processed(settings["model"], data, next(s for s in run.rollouts(1) if s["row"] == 2))[0]
    before, merged = (oracle.logits(oracle.load(folder), sample) for folder in (settings["model"], run.path / "hf"))
    adapted = peft.PeftModel.from_pretrained(oracle.load(settings["model"]), run.path / "adapter")
    torch.testing.assert_close(oracle.logits(adapted.base_model.model, sample), merged, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 0.01

    def load_in_vllm():
        from vllm import LLM

        from megarl.runtime import device

        device.select(0)
        options = {"distributed_executor_backend": "external_launcher", "enforce_eager": True, "max_model_len": 128}
        options |= {"kv_cache_memory_bytes": 1 << 22, "gpu_memory_utilization": 0.05, "skip_mm_profiling": True}
        loaded = LLM(str(run.path / "hf"), dtype="float32", **options)
        return loaded.apply_model(lambda model: sum(weight.double().sum().item() for weight in model.parameters()))[0]

    total = sum(weight.double().sum().item() for weight in weights(run.path / "hf").values())
    assert on_ranks(1, load_in_vllm)[0] == pytest.approx(total, rel=1e-6)


@slow
def test_a_model_saved_without_its_tower_takes_text_and_no_images(job, vision_job, vision_model, tmp_path):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "blind")
    save_file({k: v for k, v in weights(folder).items() if not is_tower(k)}, folder / "model.safetensors")
    assert Run(1, job(model=str(folder), steps=1)).metrics[0]["logprob_gap/max"] < 1e-3
    refused = Run(1, vision_job("gemma3", out="other") | {"model": str(folder)}, refused=True)
    assert "without its vision tower" in str(refused.error)


@slow
@pytest.mark.parametrize("family", [*vision.FAMILIES[:3], "qwen3_vl_moe"])
def test_text_alone_needs_no_tower(job, vision_model, family):
    run = Run(1, job(model=str(vision_model(family))))
    assert max(row["logprob_gap/max"] for row in run.metrics) < 1e-3
    before, after = (
        {k: v for k, v in weights(path).items() if is_tower(k)} for path in (vision_model(family), run.path / "hf")
    )
    assert_identical(after, before)


@pytest.mark.parametrize(
    ("family", "last", "marked", "refused"),
    [
        ("qwen3_vl", {"images": ["a.png"]}, 1, True),
        ("qwen3_vl", {"photo": "a.png"}, 4, True),
        ("qwen3_vl", {"question": "<image>And?", "photo": "a.png"}, 2, True),
        ("qwen3_vl", {}, 3, False),
        ("llama", {}, 3, False),
    ],
)
def test_a_mark_without_its_image_is_not_trained_as_text(
    job, vision_model, model, tmp_path, capsys, family, last, marked, refused
):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    rows = [{"question": "<image>" * (n < marked) + "What is it?"} for n in range(4)]
    rows[-1] |= last
    marked = sum("<image>" in row["question"] and "images" not in row for row in rows)
    data = tiny.write_rows(tmp_path / "marks.jsonl", rows)
    config, _ = load_config(job(model=str(model() if family == "llama" else vision_model(family)), data=str(data)))
    surveys = [RawDataset(config.data, "train", "--data", config).validate()]
    if refused:
        with pytest.raises(UsageError, match=rf"line 1 marks an image .* \({marked} such rows\).*--image-column"):
            open_image_processor(config, find_models(config), surveys)
    else:
        assert open_image_processor(config, find_models(config), surveys) is None
        assert ("the mark is text" in capsys.readouterr().err) == (family != "llama")
