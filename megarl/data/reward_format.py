"""The text that a reward model reads: in training, and again when its export scores a response."""

from typing import Any, Literal

from megarl.config.data import DataSettings
from megarl.data.chat_renderer import ChatRenderer
from megarl.data.chat_template import TOOLS_COLUMN, Content, ImageTokenizer, Template
from megarl.data.conversations import read_conversation
from megarl.data.messages import Message
from megarl.data.transcripts import as_transcript
from megarl.data.turns import end_text
from megarl.images import with_marks

Form = Literal["chat", "text", "transcript"]


def reward_format(template: Template, forms: list[str]) -> dict[str, Any]:
    """Returns what an export must record for `TrainedFormat`. `forms` are those of the pairs that were trained."""
    return {
        "forms": forms,
        "chat_template": "none" if template.plain else "auto",
        "system_prompt": template.system,
        "chat_template_kwargs": template.variables,
    }


def scored_text(renderer: ChatRenderer, chat: list[Message], variables: dict[str, Any]) -> str:
    """Returns a whole conversation's text. Without a chat template it gets the end token, as plain text does."""
    text = renderer.text_of(chat, variables)
    return with_end_token(renderer.template, text) if renderer.template.plain else text


def with_end_token(template: Template, text: str) -> str:
    end = end_text(template)
    return text.removesuffix(end) + end


def without_padding_tokens(ids: list[int], pad_token: int | None) -> list[int]:
    """Returns the ids up to the last that is not padding, which is where Transformers reads the score."""
    stop = len(ids)
    while stop > 1 and ids[stop - 1] == pad_token:
        stop -= 1
    return ids[:stop]


class TrainedFormat:
    """Tokenizes a prompt with its replies as a recorded `reward_format` says."""

    def __init__(self, recorded: dict[str, Any], tokenizer: Any, image_processor: ImageTokenizer | None = None) -> None:
        settings = DataSettings(
            chat_template=recorded["chat_template"], chat_template_kwargs=recorded["chat_template_kwargs"]
        )
        self.forms = recorded["forms"]
        self.template = Template(settings, tokenizer)
        self.template.system = recorded["system_prompt"]  # this is the text, even if it also names a file
        self.template.image_processor = image_processor
        self.renderer = ChatRenderer(self.template)

    def ids(self, prompt: Content, replies: list[Message], columns: dict[str, Any]) -> list[int]:
        """Returns the ids in the prompt's own form if that was trained, and otherwise in one that was."""
        chat = [*([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt), *replies]
        if "chat" in self.forms and (not isinstance(prompt, str) or self.forms == ["chat"]):
            chat = self.template.chat_with_system(read_conversation("prompt", chat, is_sampled=True))
            chat = chat if self.template.plain else self.template.dropped.with_lone_results_shown(chat)
            if columns.get(TOOLS_COLUMN) and not self.template.shows_tools:  # then no pair had any either
                columns = columns | {TOOLS_COLUMN: None}
            text = scored_text(self.renderer, chat, self.template.variables_for(chat, columns))
            return self.template.encode([chat], [text])[0]
        if isinstance(prompt, str):
            text = prompt + "".join(with_marks(message["content"]) for message in replies)
        elif "transcript" in self.forms:
            text = as_transcript(chat)
        else:
            text = "\n\n".join(with_marks(message["content"]) for message in chat)
        text = with_end_token(self.template, text)
        return self.template.encode([text], [text])[0]
