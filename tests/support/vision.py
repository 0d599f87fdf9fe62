"""Small random models with a vision tower and a processor, and rows with images for them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import tiny

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "gemma3")
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TILE_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
TILE_TOKENS += [f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)]
SQUARE_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
# Like SmolVLM's own, the first shows nothing of a message whose content is plain text.
PARTS = "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% elif p.text %}{{ p.text }}{% endif %}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"


def save(folder, family, seed=0):
    tokenizer = tiny.tokenizer(None)
    kinds = {"idefics3": (TILE_TOKENS, _tiles), "gemma3": (list(SQUARE_TOKENS.values()), _squares)}
    tokens, make = kinds.get(family, (QWEN_TOKENS, _patches))
    tokenizer.add_tokens(tokens, special_tokens=True)
    config, processor = make(family, tokenizer)
    torch.manual_seed(seed)
    tiny.keep(transformers.AutoModelForImageTextToText.from_config(config), folder)
    if family == "qwen3_vl_moe":  # as it is released, and as vLLM reads it
        stored = load_file(folder / "model.safetensors")
        tiny.add_tensors(folder, {key: value.mT.contiguous() for key, value in stored.items() if ".experts." in key})
    if family == "gemma3":  # likewise, and with a projection that is not Transformers' zeros
        stored = load_file(folder / "model.safetensors")
        stored["multi_modal_projector.mm_input_projection_weight"] = torch.randn(16, 48) / 4
        stored = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in stored.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "chat_template.jinja").unlink()
    processor.save_pretrained(folder)
    return folder


def _template(content, image):
    return tiny.TEMPLATE.replace("{{ m.content }}", content.replace("IMAGE", image))


def _tiles(family, tokenizer):
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=tiny.config("llama", tie_word_embeddings=False).to_dict(),
        vision_config=tower | {"image_size": 8, "patch_size": 2, "initializer_range": 0.1},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    pixels = transformers.Idefics3ImageProcessor(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    return config, transformers.Idefics3Processor(pixels, tokenizer, 4, _template(PARTS, "<image>"))


def _squares(family, tokenizer):
    """An image has more tokens than the window. As in Gemma's own tokenizer, a run of newlines is one token."""
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    tokenizer._set_model_specific_special_tokens(SQUARE_TOKENS)
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.config("gemma3").to_dict(),
        vision_config=tower | {"image_size": 12, "patch_size": 2, "vision_use_head": False},
        mm_tokens_per_image=9,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in SQUARE_TOKENS.items()},
    )
    pixels = transformers.Gemma3ImageProcessor(size={"height": 12, "width": 12})
    return config, transformers.Gemma3Processor(pixels, tokenizer, _template(EITHER, "\n<start_of_image>"), 9)


def _patches(family, tokenizer):
    name, text = {
        "qwen2_5_vl": ("Qwen2_5_VL", "qwen2"),
        "qwen3_vl": ("Qwen3VL", "qwen3"),
        "qwen3_5": ("Qwen3_5", "qwen3_5"),
        "qwen3_vl_moe": ("Qwen3VLMoe", "qwen3_moe"),
    }[family]
    text = json.loads(tiny.config(text).to_json_string(use_diff=False))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
    tower |= {"patch_size": 2, "initializer_range": 0.1, "num_position_embeddings": 16}
    if family == "qwen2_5_vl":
        rope, text["hidden_size"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}, 64
        tower |= {"out_hidden_size": 64, "window_size": 8, "fullatt_block_indexes": [1]}
        del text["head_dim"]
    elif family.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = [0, 1]
        text |= {"norm_topk_prob": True} if "norm_topk_prob" in text else {}
    else:
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    del text["model_type"]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = getattr(transformers, f"{name}Config")(
        text_config=text | {"rope_parameters": rope},
        vision_config=tower,
        tie_word_embeddings=text["tie_word_embeddings"],
        **dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True)),
    )
    size = {"shortest_edge": 16, "longest_edge": 320}
    pixels = transformers.Qwen2VLImageProcessor(size=size, patch_size=2)
    older = family == "qwen2_5_vl"
    video = (transformers.Qwen2VLVideoProcessor if older else transformers.Qwen3VLVideoProcessor)(
        size=size, patch_size=2
    )
    template = _template(EITHER, "<|vision_start|><|image_pad|><|vision_end|>")
    kind = transformers.Qwen2_5_VLProcessor if older else transformers.Qwen3VLProcessor
    return config, kind(pixels, tokenizer, video, chat_template=template)


def image(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_rows(folder):
    """Two with one text and different images, one with two images, and one with none. Returns the file."""
    (folder / "images").mkdir()
    for seed, size in enumerate([(12, 8), (12, 8), (8, 20), (9, 7)]):
        image(seed, *size).save(folder / "images" / f"{seed}.png")
    rows = [("<image>What?", [0]), ("<image>What?", [1]), ("a<image>b<image>c", [2, 3]), ("No image.", [])]
    rows = [{"question": text, "images": [f"images/{n}.png" for n in names], "answer": 1} for text, names in rows]
    return tiny.write_rows(folder / "images.jsonl", rows)


def processed(model, data, sample, later=(), **options):
    """The sample with its `pixels`, as the model's own processor makes them from the row, and the prompt's ids."""
    processor = transformers.AutoProcessor.from_pretrained(model)
    row = json.loads(data.read_text().splitlines()[sample["row"]])
    parts = [
        part
        for text in row["question"].split("<image>")
        for part in ({"type": "text", "text": text}, {"type": "image"})
    ]
    text = processor.apply_chat_template([{"role": "user", "content": parts[:-1]}], add_generation_prompt=True)
    images = [Image.open(data.parent / name) for name in row["images"]]
    ids = processor(text=[text], images=[images] if images else None, add_special_tokens=False, **options)["input_ids"][
        0
    ]
    everything = [*images, *later]
    pixels = processor.image_processor([everything], return_tensors="pt", **options) if everything else {}
    return sample | {"pixels": {name: value for name, value in pixels.items() if name != "num_crops"}}, ids
