"""The doctor's job: a tiny random model of the user's family, with data, a reward and the user's features."""

import json
import string
from pathlib import Path
from typing import Any

from megarl.commands.doctor import tiny_examples
from megarl.config.methods import methods_taking
from megarl.config.rollout import FP8_SETTINGS
from megarl.config.root_config import Config
from megarl.errors import UsageError

LAYOUT = ("tp", "pp", "cp", "ep", "rollout_tp", "rollout_dp", "virtual_stages")
FEATURES: tuple[str, ...] = (
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "max_staleness",
    "routing_replay",
    "train_vision",
)
FEATURES += FP8_SETTINGS
PAIR_LOSS = ("loss", "beta", "sft_coef", "center_coef")
STEPS = 3
# An eighth of the vocabulary, so that nearly every response, and so the last of a rollout, ends on an end token.
END_TOKENS = range(200, 232)
CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
)
TEMPLATE = "{% for m in messages %}" + CONTENT + "{% endfor %}"
TEMPLATE_WITH_TURNS = (
    "{% for m in messages %}{{ m.role[0] }}0" + CONTENT + "<end>{% endfor %}{% if add_generation_prompt %}a0{% endif %}"
)


def taken(given: Config, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns those of these settings that the job's method takes."""
    return {name: getattr(given, name) for name in names if given.method in methods_taking(name)}


def write_model_and_data(given: Config, folder: Path) -> list[str]:
    """Writes the model and the data. Returns warnings about how they differ from the user's job."""
    import torch
    import transformers

    from megarl.families.registry import describe
    from megarl.families.tiny_config import tiny_text_config

    config, warnings = _users_config(given)
    arch = describe(config, given.model)
    vision = arch.vision
    has_unscaled_scores = any(getattr(block, "scale", None) == 1 for block in arch.blocks)
    text = tiny_text_config(config, given)
    tokenizer = _tokenizer()
    template = TEMPLATE_WITH_TURNS if given.is_offline else TEMPLATE
    torch.manual_seed(0)
    if vision:
        config, processor = vision.tiny(text, tokenizer, template)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = type(config.get_text_config()).from_dict(text)
        tokenizer.chat_template = template if given.is_offline else None
        processor = tokenizer
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.state_dict().items():
        if "norm" in name or "bias" in name or name.endswith(("scale", "scalar")):
            weight += 0.2 * torch.randn_like(weight)
        if has_unscaled_scores and name.endswith("k_norm.weight"):  # as in trained models, or rounding would decide
            weight *= len(weight) ** -0.5
        if name.endswith("A_log"):  # states that last, or the norm would magnify the rounding of outputs near zero
            weight -= 6
        weight.copy_(weight.bfloat16())  # so that both dtypes start from the same weights
    model.generation_config.eos_token_id = [*tokenizer.added_tokens_decoder, *(() if given.is_offline else END_TOKENS)]
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    images = _write_images(folder) if vision and _may_have_images(given) else []
    if given.is_offline:
        rows = tiny_examples.rows(given.method, images)
    else:
        rows = _prompt_rows(_longest_prompt(given, folder), images)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return warnings


def _users_config(given: Config) -> tuple[Any, list[str]]:
    """Returns Transformers' config of --model, or of a common family if there is none, and any warnings."""
    from transformers import AutoConfig

    from megarl.families.registry import SAMPLE_DENSE, SAMPLE_WITH_EXPERTS
    from megarl.weights.model_files import ModelFiles

    name = SAMPLE_WITH_EXPERTS if given.ep > 1 or given.rollout_dp > 1 or given.routing_replay else SAMPLE_DENSE
    warnings = []
    if given.model:
        try:
            return ModelFiles.find(given.model).config, []
        except UsageError as error:
            if given.model.startswith((".", "/", "~")) or Path(given.model).exists():
                raise
            warnings.append(f"A {name} model was checked, and not that model's family. {' '.join(error.problems)}")
    return AutoConfig.for_model(name, tie_word_embeddings=True), warnings


def _may_have_images(given: Config) -> bool:
    """Returns whether the user's job may have images. A job without any runs another of vLLM's model classes."""
    from megarl.startup.task_checks import open_data

    if given.tasks:
        return any(map(_may_have_images, given.by_task.values()))
    if given.train_vision or given.has_episodes or not given.data:
        return True
    try:
        return bool(open_data(given, given.data, given.data_split, "--data").validate().first_with_images)
    except UsageError:  # it may not have been prepared yet
        return True


def _tokenizer() -> Any:
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<end>", *string.ascii_letters, *string.digits, "\n"]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def _longest_prompt(given: Config, folder: Path) -> int:
    """Returns a length above one block of vLLM's cache on a GPU, so that a group shares part of its prompt."""
    from megarl.planning.engine_sizes import GPU_BLOCK_TOKENS, cache_block_tokens
    from megarl.weights.model_files import ModelFiles

    arch = ModelFiles.find(str(folder / "model")).architecture
    base = given.engine_options.get("block_size") or GPU_BLOCK_TOKENS
    return cache_block_tokens(arch, given.rollout_tp or given.tp, 2, base, given.kv_cache_dtype == "fp8") + 7


def _write_images(folder: Path) -> list[str]:
    import numpy as np
    from PIL import Image

    for number in (1, 2):
        pixels = np.random.default_rng(number).integers(0, 256, (8 * number, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return ["1.png", "2.png"]


def _prompt_rows(longest: int, images: list[str]) -> list[dict[str, Any]]:
    letters = string.ascii_letters * longest
    rows: list[dict[str, Any]] = [{"prompt": letters[n : n + size]} for n, size in enumerate((longest, 18, 1, 37))]
    for number, image in enumerate(images, 1):
        rows[number] = {"prompt": f"<image>{rows[number]['prompt']}", "images": [image]}
    return rows


def job_settings(given: Config, folder: Path, dtype: str, steps: int, ranks: int) -> dict[str, Any]:
    settings = taken(given, ("method", *LAYOUT, *FEATURES, "engine_options"))
    settings |= {"model": folder / "model", "data": folder / "data.jsonl", "out": folder / dtype, "dtype": dtype}
    settings |= {"steps": steps, "schedule_steps": STEPS, "lr": 1e-3, "grad_clip": 0, "recompute": "on"}
    settings |= {"timeout_minutes": 10, "save_timeout_minutes": 10}
    # The first start offloads everything, and the resumed one keeps the optimizer on the device.
    settings |= {"optimizer_offload": "on" if steps < STEPS else "off"}
    return settings | (_offline_settings if given.is_offline else _rl_settings)(given, folder, max(4, ranks // 2))


def _rl_settings(given: Config, folder: Path, prompts: int) -> dict[str, Any]:
    longest = _longest_prompt(given, folder)
    settings: dict[str, Any] = {"reward": "megarl.commands.doctor.tiny_job_reward:varies"}
    settings |= {"prompts_per_step": prompts, "samples_per_prompt": 3, "temperature": 0.8}
    settings |= {"max_prompt_tokens": longest, "max_new_tokens": 48, "micro_batch_tokens": longest + 48}
    settings |= {"algo": "ppo" if given.has_critic else "grpo", "kl_in": "loss", "kl_coef": 0.1, "tis_cap": 2}
    settings |= {"max_logprob_gap": 0, "bucket_mib": 0.25, "weight_offload": "all"}
    return settings | ({"critic_lr": 1e-3} if given.has_critic else {})


def _offline_settings(given: Config, folder: Path, examples: int) -> dict[str, Any]:
    settings = taken(given, PAIR_LOSS) | {"batch_size": examples, "max_tokens": 256, "micro_batch_tokens": 128}
    return settings | ({"reference_model": folder / "model"} if given.reference_model else {})
