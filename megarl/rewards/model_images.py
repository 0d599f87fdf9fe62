"""The input of a reward model that reads images. It has its own processor, so its family need not be the policy's."""

from dataclasses import dataclass
from typing import Any

from megarl.config.data import DataSettings
from megarl.data.chat_template import Template
from megarl.errors import UsageError
from megarl.images import ImageInput, Source
from megarl.weights.image_encoding import ImageProcessor
from megarl.weights.model_files import ModelFiles
from megarl.weights.validation import has_tower


@dataclass(frozen=True)
class ModelInput:
    ids: list[int]
    images: tuple[ImageInput, ...] = ()

    def last(self, limit: int) -> "ModelInput":
        """Returns at most so many of its last tokens. An image that would be cut is dropped whole."""
        cut = max(0, len(self.ids) - limit)
        cut = max([cut, *(image.stop for image in self.images if image.start < cut)])
        return ModelInput(self.ids[cut:], tuple(image.moved(-cut) for image in self.images if image.start >= cut))


def may_read_images(files: ModelFiles) -> bool:
    """Whether its small files are those of a vision model of a supported family."""
    try:
        return bool(files.architecture.vision) and files.has_processor
    except UsageError:
        return False


def image_template(files: ModelFiles, max_pixels: int) -> Template | None:
    """Returns the model's template with its image processor. None if it has no tower, as a classifier may not."""
    if not may_read_images(files) or not has_tower(files.weights(), files.architecture):
        return None
    arch = files.architecture
    assert arch.vision
    template = Template(DataSettings(), files.chat_tokenizer)
    template.image_processor = ImageProcessor(arch.vision, files.processor, max_pixels)
    return template


def chat_input(template: Template, chat: list[dict[str, Any]], sources: list[Source]) -> ModelInput:
    return ModelInput(*template.with_images(template.encode([chat], [chat_text(template, chat)])[0], sources))


def chat_text(template: Template, chat: list[dict[str, Any]]) -> str:
    """Control tokens in it are marked as text, or a response could write further turns."""
    return template.render_prepared(*template.prepared(template.dropped.with_lone_results_shown(chat), {}))


def text_input(template: Template, texts: list[str], sources: list[Source], is_templated: bool) -> ModelInput:
    """Returns the input that has an image between each two texts. A placeholder inside a text is only a token."""
    assert template.image_processor
    margin = "" if is_templated else template.image_processor.margin
    ids = template.tokenizer.encode(texts[0] + margin, add_special_tokens=not is_templated)
    images = []
    for number, (source, text) in enumerate(zip(sources, texts[1:], strict=True), 1):
        tokens, (image,) = template.with_images([template.image_processor.token], [source])
        images.append(image.moved(len(ids)))
        framed = margin + text + (margin if number < len(sources) else "")
        ids += tokens + template.tokenizer.encode(framed, add_special_tokens=False)
    return ModelInput(ids, tuple(images))
