"""Reward models: which text each is given, and how its output becomes a score."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from megarl.config.data import DataSettings
from megarl.data.chat_template import Template
from megarl.data.control_tokens import encode_marked, has_marks
from megarl.data.reward_format import TrainedFormat, without_padding_tokens
from megarl.errors import UsageError
from megarl.families.weight_spec import SCORE
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.kwargs_checks import RewardOptions, read_options
from megarl.rewards.model_images import ModelInput, chat_input, chat_text, image_template, may_read_images, text_input
from megarl.rewards.return_values import as_score
from megarl.weights.assets import REWARD_FORMAT
from megarl.weights.model_files import ModelFiles
from megarl.weights.sources import read_whole

TEXT_DESCRIPTIONS = {
    "chat": "the whole chat, in its own template",
    "full": "the prompt and then the response, as plain text",
    "raw": "the prompt and the response in the policy's template",
    "response": "the response alone",
    "trained": "the prompt and the response, in the form that it was trained on",
}


class ModelOptions(RewardOptions):
    text: Literal["chat", "full", "raw", "response"] | None = None
    label: str = ""


@dataclass
class RewardModel:
    files: ModelFiles
    label: int
    text_option: str | None
    include_prompt: bool  # --reward-text full
    max_pixels: int = 0
    sharded: bool = False  # whether it runs on Megatron, which depends on the job's layout

    @classmethod
    def find(cls, spec: RewardSpec) -> "RewardModel":
        files = ModelFiles.find(str(spec.target).removeprefix("model:"), "--reward model:")
        classes = files.config.architectures or ["bare model"]
        options = read_options(ModelOptions, spec)
        if files.is_openrlhf_reward:
            _ = files.architecture  # only the supported families' heads can be read
        elif not any(name.endswith("ForSequenceClassification") for name in classes):
            raise UsageError(
                f"--reward {spec.target} has no score head: it is a {', '.join(classes)}. Give a reward model, whose "
                "architecture ends in ForSequenceClassification or whose config has OpenRLHF's value_head_prefix."
                + (" If this is the adapter/ of megarl rm, give that run's folder." if files.adapter else "")
            )
        label = -1 if files.is_openrlhf_reward else _label_index(files, options.label or spec.label)
        return cls(files, label, options.text, spec.include_prompt, spec.max_pixels)

    @property
    def text(self) -> str:
        if self.text_option:
            return self.text_option
        if getattr(self.files.config, REWARD_FORMAT, None):
            return "trained"
        if self._has_chat_template:
            return "chat"
        if self.files.is_openrlhf_reward:
            return "raw"
        return "given" if self.include_prompt else "response"

    @cached_property
    def _has_chat_template(self) -> bool:
        return bool((self.files.chat_tokenizer if may_read_images(self.files) else self.files.tokenizer).chat_template)

    @cached_property
    def template(self) -> Template | None:
        """The template and the image processor of a model that reads images."""
        return image_template(self.files, self.max_pixels)

    @property
    def _limit(self) -> int:
        context = getattr(self.files.config.get_text_config(), "max_position_embeddings", 1 << 20)
        return min(self.files.tokenizer.model_max_length, context)

    def describe(self, name: str) -> RewardInfo:
        if self.text == "chat" and not self._has_chat_template:
            raise UsageError(f"--reward-kwargs gives {name} the text chat, but it has no chat template. Choose full.")
        description = TEXT_DESCRIPTIONS["raw" if self.text == "given" else self.text]
        if self.text == "response" and not self.text_option:
            description += f""". To add the prompt, give --reward-kwargs '{{"{name}": {{"text": "full"}}}}'"""
        return RewardInfo(name, input_description=description)

    def input(self, item: RewardInput) -> ModelInput:
        """Returns the model's input, with the images in their places if it reads any."""
        with_images = self._with_images(item, self.template) if self.template else None
        return with_images.last(self._limit) if with_images else ModelInput(self.ids(item))

    def _with_images(self, item: RewardInput, template: Template) -> ModelInput | None:
        """Returns None where the text holds no image, and is tokenized as for any other model."""
        chat, sources = item.before_response_with_images
        if self.text == "chat":  # also with no image, since some templates show only content that is in parts
            return chat_input(template, [*chat, {"role": "assistant", "content": item.response}], sources)
        if not sources or self.text == "response":
            return None
        if self.text == "trained":
            if "chat" not in self._trained_format.forms:
                return None
            ids = self._trained_format.ids(
                chat, [{"role": "assistant", "content": item.response_with_tags}], item.columns
            )
            return ModelInput(*template.with_images(ids, sources))
        if self.text == "full":
            texts = [""]
            for content in (message["content"] for message in chat):
                for part in [{"text": content}] if isinstance(content, str) else content:
                    texts[-1:] = [texts[-1] + part["text"]] if "text" in part else [texts[-1], ""]
                texts[-1] += "\n\n"
            texts[-1] += item.response
        else:
            texts = [item.raw_prompt + item.raw_response]
            for tokens in item.raw_images:
                texts[-1:] = texts[-1].split(tokens, 1)
            sources = [*item.images, *item.observed_images][: len(texts) - 1]
        texts[-1] = self._with_ending(texts[-1])
        return text_input(template, texts, sources, is_templated=self.text != "full") if sources else None

    def _with_ending(self, text: str) -> str:
        """Returns the text with the end token that OpenRLHF trains its models on."""
        if not self.files.is_openrlhf_reward:
            return text
        text = text.rstrip("\n")
        return text if text.endswith(end := self.files.tokenizer.eos_token) else f"{text} {end}"

    def ids(self, item: RewardInput) -> list[int]:
        """Tokenize the model's input. Text with the prompt is cut from the left, a response alone from the right."""
        tokenizer = self.files.tokenizer
        text = self.text
        limit = self._limit
        if text == "trained":
            replies = [
                *item.before_response[len(item.chat) :],
                {"role": "assistant", "content": item.response_with_tags},
            ]
            prompt = item.prompt if isinstance(item.prompt, str) else item.chat
            return self._trained_format.ids(prompt, replies, item.columns)[-limit:]
        templated = text in ("chat", "raw")
        tokenizer.truncation_side = "right" if text == "response" else "left"
        input_text = self._with_ending(self._input_text(item))
        if text == "chat" and has_marks(input_text):
            return encode_marked(tokenizer, input_text)[-limit:]
        ids = tokenizer(input_text, add_special_tokens=not templated, truncation=True, max_length=limit)["input_ids"]
        return ids or [tokenizer.eos_token_id or 0]

    @cached_property
    def _trained_format(self) -> TrainedFormat:
        image_processor = self.template.image_processor if self.template else None
        return TrainedFormat(getattr(self.files.config, REWARD_FORMAT), self.files.chat_tokenizer, image_processor)

    @cached_property
    def _text_template(self) -> Template:
        return Template(DataSettings(), self.files.tokenizer)

    def _input_text(self, item: RewardInput) -> str:
        if self.text == "chat":
            chat = [*item.before_response, {"role": "assistant", "content": item.response}]
            return chat_text(self._text_template, chat)
        if self.text == "raw":
            return item.raw_prompt + item.raw_response
        if self.text == "full":
            if isinstance(item.prompt, str):  # which the response continues
                return item.prompt + item.response
            return "\n\n".join([*(message["content"] for message in item.before_response), item.response])
        return item.response if self.text == "response" and self.include_prompt else item.text

    def scored_input(self, item: RewardInput) -> ModelInput:
        """Returns the input up to the token whose value is the score: for Transformers, the last that is no padding."""
        whole = self.input(item)
        padding = None if self.files.is_openrlhf_reward else self.files.config.get_text_config().pad_token_id
        return replace(whole, ids=without_padding_tokens(whole.ids, padding))

    def as_score(self, value: torch.Tensor) -> Score:
        config = self.files.config
        if self.files.is_openrlhf_reward and getattr(config, "normalize_reward", False):
            value = (value - getattr(config, "mean", 0.0)) / getattr(config, "std", 1.0)
        return as_score(value)


def _label_index(files: ModelFiles, label: str) -> int:
    labels = files.config.id2label
    if not label or len(labels) == 1:
        return -1
    for index, name in labels.items():
        if label.lower() in (name.lower(), str(index)):
            return int(index)
    raise UsageError(f"--reward-label {label} is not one of {files.name}'s labels: {', '.join(labels.values())}.")


class CpuRewardModel:
    """A reward model that goes through Transformers, on the CPU, in a worker."""

    def __init__(self, spec: RewardSpec) -> None:
        from transformers import (
            MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            AutoModel,
            AutoModelForSequenceClassification,
        )

        torch.set_grad_enabled(False)
        self.reward = RewardModel.find(spec)
        self.info = self.reward.describe(spec.name)
        files = self.reward.files
        if files.checkpoint:
            raise UsageError(
                f"--reward {spec.target} is a checkpoint that this layout cannot shard, and Transformers cannot read "
                "one. Write it with `megarl export`, and give that folder."
            )
        files.download_weights()
        has_class = type(files.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not files.is_openrlhf_reward
        self.head = None if has_class else read_whole(files.weights(), SCORE).float()
        kind = AutoModelForSequenceClassification if self.head is None else AutoModel
        self.model, found = kind.from_pretrained(
            files.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        if missing := sorted(found["missing_keys"]):
            raise UsageError(f"The reward model in {files.folder} lacks {missing[0]}: it has no trained score head.")

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score]:
        return [self.reward.as_score(self._outputs(item)[self.reward.label]) for item in items]

    def _outputs(self, item: RewardInput) -> torch.Tensor:
        given = self.reward.input(item) if self.head is None else self.reward.scored_input(item)
        arguments = {"input_ids": torch.tensor([given.ids])}
        if self.reward.template:
            self.model.base_model.rope_deltas = None  # or a row without images would take the last row's
            processor: Any = self.reward.template.image_processor
            arguments = processor.model_inputs(given.ids, given.images) if given.images else arguments
        result = self.model(**arguments)
        return result.logits[0] if self.head is None else self.head @ result.last_hidden_state[0, -1]
