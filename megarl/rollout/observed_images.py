"""The images in what a tool or an environment's step returns."""

from megarl import images
from megarl.data.chat_template import ImageTokenizer
from megarl.environments.process_messages import Observation, ObservedMessage
from megarl.errors import UsageError


def without_refused_images[T: (Observation, ObservedMessage)](
    observation: T, image_processor: ImageTokenizer | None
) -> T:
    """Puts an error for the model in place of each image that its processor refuses, such as a very thin crop."""
    if not image_processor:
        return observation
    text = ""
    kept = []
    taken = 0
    for place, content in observation.images:
        text += observation.text[taken:place]
        taken = place
        try:
            image_processor.tokens(*images.decode(content).size)
        except UsageError as error:
            text += str({"error": f"The result {error}"})
        else:
            kept.append((len(text), content))
    return observation._replace(text=text + observation.text[taken:], images=tuple(kept))
