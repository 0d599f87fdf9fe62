"""A vision model's export reads prompts as training did, and a tool's unusable image costs only that call."""

import json
import shutil

import pytest
import transformers

from megarl import images
from megarl.checkpoint.manifest import Manifest
from megarl.environments.process_messages import Observation
from megarl.rollout.observed_images import without_refused_images
from megarl.weights.assets import write_assets
from megarl.weights.image_encoding import ImageProcessor
from megarl.weights.model_files import ModelFiles
from tests.support import episodes, tiny, vision
from tests.support.commands import command
from tests.support.runs import Run

TEMPLATE = episodes.TEMPLATE.replace(
    "{{ m.content }}", vision.EITHER.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
)
CROP = '''
from PIL import Image

def crop():
    """Crops the image."""
    return Image.new("RGB", (640, 3))
'''


def as_released(folder):
    """Lays the processor's files out as Qwen2.5-VL's and SmolVLM's repositories do."""
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    config = json.loads((folder / "processor_config.json").read_text())
    images = config.pop("image_processor")
    if "shortest_edge" in images["size"]:
        size = images.pop("size")
        images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(config))
    return folder


def image_tokens(folder, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return processor(text=[processor.image_token], images=[[vision.image(0, 40, 24)]], **options)["input_ids"]


def templates(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return [processor.chat_template, processor.tokenizer.get_chat_template(tools=[{}])]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
@pytest.mark.parametrize("released", [True, False])
def test_the_exports_processor_has_the_runs_template_and_bound(tmp_path, family, released):
    source, export = vision.save(tmp_path / "source", family), tmp_path / "export"
    if released:
        as_released(source)
    else:
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates" / "tool_use.jinja").write_text("older")
    export.mkdir()
    files = ModelFiles.find(str(source))
    write_assets(files, files.architecture, "float32", "trained", [2], export, max_pixels=64)
    size = {"longest_edge": 8} if family == "idefics3" else {"shortest_edge": 16, "longest_edge": 64}
    assert image_tokens(export) == image_tokens(source, size=size) != image_tokens(source)
    assert templates(export) == ["trained"] * 2


def test_an_error_stands_where_a_refused_image_stood(tmp_path):
    files = ModelFiles.find(str(vision.save(tmp_path, "qwen3_vl")))
    image_processor = ImageProcessor(files.architecture.vision, files.processor, 0)
    thin, good = (images.encode(vision.image(0, *size)) for size in ((640, 3), (8, 8)))
    shown = without_refused_images(Observation("abc", 0.5, images=((1, thin), (2, good))), image_processor)
    assert shown.text.startswith("a{'error': 'The result has an image of 640 x 3") and shown.text.endswith("}bc")
    assert shown.images == ((len(shown.text) - 1, good),) and shown.reward == 0.5


def test_a_run_whose_tool_returns_a_thin_crop_and_its_exports(job, tmp_path):
    source = vision.save(tmp_path / "source", "qwen2_5_vl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([episodes.call("crop") + " " * count for count in range(12)])  # so that calls are frequent
    tokenizer.save_pretrained(source)
    as_released(source)
    config = json.loads((source / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 512
    (source / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    (tmp_path / "tools.py").write_text(CROP)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "What?"}] * 3)
    settings = {"model": str(source), "data": str(data), "tools": [f"{tmp_path}/tools.py:crop"], "max_pixels": 64}
    settings |= {"chat_template": str(tmp_path / "own.jinja"), "max_new_tokens": 200, "max_turns": 2, "steps": 1}
    run = Run(1, job(stop=list("0123456789"), temperature=4, **settings))
    results = [m["content"] for sample in run.rollouts(1) for m in sample["messages"] if m["role"] == "tool"]
    assert results and all("'error'" in result and "640 x 3" in result for result in results)
    assert run.metrics[0]["reward/tools/failed"] == 0 and run.metrics[0]["tools/crop/failed"] >= len(results)

    # Release 0.1.0 left the source's files in a checkpoint.
    checkpoint = run.path / "checkpoints" / "step_000001"
    stored = Manifest.read(checkpoint)
    for name in ("chat_template.json", "preprocessor_config.json"):
        shutil.copy(source / name, checkpoint / "policy")
    for path in checkpoint.iterdir():
        if path.is_file() and path.name not in stored.files:
            path.unlink()
    stored.write(checkpoint)
    assert command("export", run.path, tmp_path / "converted")[0] == 0
    bounded = image_tokens(source, size={"shortest_edge": 16, "longest_edge": 64})
    for export in (run.path / "hf", tmp_path / "converted"):
        assert templates(export) == [TEMPLATE] * 2 and image_tokens(export) == bounded
