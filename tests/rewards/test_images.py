"""Judges and reward models are shown the images."""

import asyncio
import base64
import io
import json

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from megarl.images import encode
from megarl.reward_types import RewardContext, RewardInput, RewardSpec
from megarl.rewards.judge import Judge
from megarl.rewards.models import CpuRewardModel
from tests.support import tiny, vision
from tests.support.runs import Run, weights
from tests.support.servers import completion, serving

slow = pytest.mark.slow
IMAGES = [vision.image(0, 12, 8), vision.image(1, 8, 20)]
IMAGE = {"type": "image"}
CHAT = [
    {"role": "user", "content": [IMAGE, {"type": "text", "text": "Why?"}]},
    {"role": "assistant", "content": "Look."},
    {"role": "user", "content": [{"type": "text", "text": "Here"}, IMAGE]},
    {"role": "assistant", "content": "So."},
]
ITEM = RewardInput("So.", prompt=CHAT[:1], messages=CHAT[1:], images=(encode(IMAGES[0]),))
ITEM.observed_images = (encode(IMAGES[1]),)


def judged(tmp_path, answer, **options):
    (tmp_path / "rubric.txt").write_text("Be fair.")
    with serving(lambda _, body: answer(body["messages"][1]["content"])) as url:
        judge = Judge(
            url, RewardSpec("judge", url, kwargs={"rubric": str(tmp_path / "rubric.txt"), "model": "m"} | options)
        )
        return asyncio.run(judge.score([ITEM, ITEM], RewardContext()))


def test_a_judge_gets_the_prompts_and_the_environments_images_in_order(tmp_path):
    def answer(parts):
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        shown = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).tobytes() for url in urls]
        is_right = shown == [image.tobytes() for image in IMAGES] and parts[0]["text"].count("<image>") == 2
        return completion(f"Score: {int(is_right)}")

    assert [score.value for score in judged(tmp_path, answer)] == [1, 1]


def test_a_judge_of_text_is_asked_again_without_images_unless_they_are_required(tmp_path, capsys):
    def answer(content):
        return completion("Score: 3") if isinstance(content, str) else (400, {"error": {"message": "no images"}})

    assert [score.value for score in judged(tmp_path, answer)] == [3, 3]
    assert capsys.readouterr().err.count("refuses images") == 1
    assert all("no images" in score.error for score in judged(tmp_path, answer, images=True))
    only_text = judged(tmp_path, lambda content: completion(f"Score: {int(isinstance(content, str))}"), images=False)
    assert [score.value for score in only_text] == [1, 1]


def test_an_image_that_truncation_dropped_or_that_is_not_at_hand_stays_a_mark():
    prompt = [{"role": "user", "content": [IMAGE, IMAGE]}]
    chat, shown = RewardInput("So.", prompt=prompt, messages=CHAT[1:], images=("b.png",)).before_response_with_images
    mark = {"type": "text", "text": "<image>"}
    assert (chat[0]["content"], chat[2]["content"][1], shown) == ([mark, IMAGE], mark, ["b.png"])


def reward_model(folder, family):
    """A vision model with a score head. Transformers has a class for few, so the oracle applies the head itself."""
    vision.save(folder, family, seed=1)
    stored = {key: value for key, value in weights(folder).items() if "lm_head" not in key}
    config = json.loads((folder / "config.json").read_text())
    stored["score.weight"] = torch.randn(1, config["text_config"]["hidden_size"])
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    name = config["architectures"][0].replace("ConditionalGeneration", "SequenceClassification")
    config |= {"architectures": [name], "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plain_score(folder, text, images):
    """With the model's own processor on the whole text. `text` may be a chat."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if not isinstance(text, str):
        as_parts = [
            m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
            for m in text
        ]
        text = processor.apply_chat_template(as_parts)
    inputs = processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(folder, experts_implementation="eager")(**inputs).last_hidden_state
    return (weights(folder)["score.weight"] @ hidden[0, -1]).item()


@pytest.mark.parametrize(
    "family", ["gemma3", *(pytest.param(name, marks=slow) for name in ("idefics3", "qwen3_vl", "qwen3_5"))]
)
def test_a_reward_model_on_the_cpu_reads_them_as_its_processor_does(tmp_path, family):
    folder = reward_model(tmp_path, family)
    mark = transformers.AutoProcessor.from_pretrained(folder).image_token
    for text, wanted in (("chat", CHAT), ("full", f"<s>{mark}Why?\n\nLook.\n\nHere{mark}\n\nSo.")):
        with torch.no_grad():  # which also undoes the model's own switch
            model = CpuRewardModel(RewardSpec("model", f"model:{folder}", kwargs={"text": text}))
            (score,) = model.score([ITEM], RewardContext())
        assert score.value == pytest.approx(plain_score(folder, wanted, IMAGES), abs=1e-4)


@slow
def test_sharded_reward_models_of_the_policys_family_and_of_another(job, tmp_path):
    data = vision.write_rows(tmp_path)
    policy = vision.save(tmp_path / "policy", "qwen3_vl")
    folders = [reward_model(tmp_path / family, family) for family in ("gemma3", "qwen3_vl")]
    settings = job(model=str(policy), data=str(data), reward=[f"model:{folder}" for folder in folders], steps=1)
    settings |= {"prompts_per_step": 4, "max_prompt_tokens": 96, "max_new_tokens": 3, "tp": 2, "pp": 2}
    run = Run(4, settings | {"reward_kwargs": {"model_2": {"text": "raw"}}})
    assert "also reward 1" in run.output
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    known = [s for s in run.rollouts(1) if max(s["response_ids"]) < 98 and min(s["response_ids"]) > 3]
    assert len({sample["row"] for sample in known}) >= 3
    for sample in known:
        row = rows[sample["row"]]
        images = [Image.open(tmp_path / name) for name in row["images"]]
        parts = [part for text in row["question"].split("<image>") for part in ({"type": "text", "text": text}, IMAGE)]
        response = tiny.tokenizer().decode(sample["response_ids"])
        chat = [{"role": "user", "content": parts[:-1]}, {"role": "assistant", "content": response}]
        wanted = {f"model_{n}": plain_score(folder, chat, images) for n, folder in enumerate(folders, 1)}
        assert sample["scores"] == pytest.approx(wanted, abs=1e-4)  # this template's chat is also its raw text


@slow
def test_a_trained_reward_model_scores_images_as_in_its_training(tmp_path):
    import megarl
    from tests.support.ranks import on_ranks

    IMAGES[0].save(tmp_path / "a.png")
    pair = {"prompt": [{"role": "user", "content": "<image>Why?"}], "images": ["a.png"]}
    pair |= {side: [{"role": "assistant", "content": text}] for side, text in (("chosen", "So."), ("rejected", "No."))}
    settings = {"method": "rm", "model": str(vision.save(tmp_path / "base", "gemma3")), "out": str(tmp_path / "run")}
    settings |= {"data": str(tiny.write_rows(tmp_path / "pairs.jsonl", [pair] * 2)), "batch_size": 2, "steps": 1}
    on_ranks(1, lambda: megarl.train(settings | {"save_batches": True}) and None)
    rows = [json.loads(line) for line in (tmp_path / "run/batches/step_000001.jsonl").read_text().splitlines()]
    item = RewardInput("So.", prompt=CHAT[:1], images=ITEM.images)
    with torch.no_grad():
        model = CpuRewardModel(RewardSpec("model", f"model:{tmp_path / 'run'}"))
        (score,) = model.score([item], RewardContext())
    assert model.reward.scored_input(item).ids == next(row["ids"] for row in rows if row["side"] == "chosen")
    assert score.value == pytest.approx(plain_score(tmp_path / "run/hf", [CHAT[0], CHAT[3]], IMAGES[:1]), abs=1e-4)
