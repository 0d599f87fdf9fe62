"""A vision tower: Transformers' own modules, and what the trainer and the engine must know about them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch


@dataclass(frozen=True)
class Vision:
    """Each family with images has a subclass."""

    modules: ClassVar[tuple[str, ...]]  # of Transformers' base model
    language_module: ClassVar[str]
    engine_body: ClassVar[str]  # vLLM's prefixes, in its class that takes images
    engine_head: ClassVar[str]
    engine_scratch: ClassVar[str] = ""  # a list of tensors there that must be zero, and that sleep discards
    is_bidirectional: ClassVar[bool] = False  # whether an image's tokens also attend to its later ones
    margin: ClassVar[str] = ""  # the text that the processor puts before and after an image's tokens

    config: Any = field(compare=False, repr=False)  # Transformers', of the whole model
    rope_fields: dict[str, Any] = field(compare=False, repr=False)  # what vLLM must find in `rope_parameters`
    trained: bool = False

    @property
    def token(self) -> int:
        """The id of the token whose embedding an image's features replace."""
        return self.config.image_token_id

    @property
    def placeholder(self) -> int:
        """The id of the token that the chat template writes for an image."""
        return self.token

    @property
    def later_layers(self) -> int:
        """How many of the first layers are followed by further features."""
        return 0

    @property
    def patches_a_token(self) -> int:
        raise NotImplementedError

    @property
    def tokenization(self) -> tuple[object, ...]:
        """A value that is equal for models that can read each other's tokens and pixels."""
        return type(self), self.token, self.config.vision_config.patch_size, self.patches_a_token

    @property
    def activations(self) -> tuple[int, int]:
        """For one of an image's tokens: a layer's input and all that it keeps for backward."""
        tower = self.config.vision_config
        inputs = self.patches_a_token * tower.hidden_size
        return inputs, 12 * inputs + 4 * self.patches_a_token * tower.intermediate_size

    @property
    def depth(self) -> int:
        raise NotImplementedError

    def build(self, dtype: torch.dtype) -> Any:
        """Transformers' base model without its language model, on the default device, with weights that are not set."""
        from transformers import AutoModel
        from transformers.initialization import no_init_weights

        config = copy.deepcopy(self.config)
        config.text_config.update({"num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": None})
        with no_init_weights():
            model = AutoModel.from_config(config, dtype=dtype)
        delattr(model, self.language_module)
        return model.eval()

    def processing(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """The processor's options for --max-pixels."""
        raise NotImplementedError

    def tiny(self, text: dict[str, Any], tokenizer: Any, template: str) -> tuple[Any, Any]:
        """For the doctor: the config of a tiny tower on the language model `text`, and a processor for it.

        It adds its tokens to `tokenizer`, and puts those of an image in place of IMAGE in the chat template.
        """
        raise NotImplementedError

    def _tiny_config(self, text: dict[str, Any], tower: dict[str, Any], token_ids: dict[str, int]) -> Any:
        tower = tower | {"hidden_size": 32, "intermediate_size": 48, "patch_size": 2, "initializer_range": 0.05}
        fields = {"text_config": text, "vision_config": self.config.vision_config.to_dict() | tower | {"dtype": None}}
        return type(self.config)(**fields, **token_ids, tie_word_embeddings=text["tie_word_embeddings"])

    def grid(self, inputs: Any) -> tuple[int, int] | None:
        return None

    def features(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """[tokens, width x (1 + later layers)], from the processor's output for one image."""
        raise NotImplementedError

    def model_inputs(self, ids: torch.Tensor, pixels: Any) -> dict[str, torch.Tensor]:
        """Returns the arguments of Transformers' whole model, from [1, tokens] and its image processor's output."""
        return {"input_ids": ids, **pixels}

    def engine_fields(self, features: torch.Tensor, grid: tuple[int, int] | None) -> dict[str, torch.Tensor]:
        return {"image_embeds": features}

    def adapt_engine(self, model: Any) -> None:
        """Prepares vLLM's built model to be given features."""

    @contextmanager
    def building_engine(self) -> Iterator[None]:
        yield
