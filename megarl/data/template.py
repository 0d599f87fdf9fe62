"""Prompts to token ids. This happens once; from here on only ids travel."""

import os
from pathlib import Path
from typing import Any

from megarl.config.data import DataSettings
from megarl.errors import UsageError, first_line
from megarl.text import read_text

MAX_TEXT_BYTES = 1 << 20
Content = str | list[dict[str, Any]]


class Template:
    def __init__(self, settings: DataSettings, tokenizer: Any) -> None:
        self.tokenizer, self.variables = tokenizer, settings.chat_template_kwargs
        self.system = settings.system_prompt
        if os.path.isfile(self.system) or (self.system.endswith((".txt", ".md")) and " " not in self.system):
            self.system = read_text(Path(self.system), "--system-prompt", MAX_TEXT_BYTES).strip()
        self.plain = settings.chat_template == "none"
        self.custom = None
        if settings.chat_template not in ("auto", "none"):
            self.custom = read_text(Path(settings.chat_template), "--chat-template", MAX_TEXT_BYTES)

    def with_system(self, content: Content) -> Content:
        if isinstance(content, str) or not self.system or content[0]["role"] == "system":
            return content
        return [{"role": "system", "content": self.system}, *content]

    def render(self, content: Content) -> str:
        if isinstance(content, str):
            return content
        if self.plain:
            return "\n\n".join(message["content"] for message in content)
        if not self.custom and not self.tokenizer.chat_template:
            raise UsageError("is a chat, but the model has no chat template. Give --chat-template a file, or none.")
        continues = content[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                content,
                chat_template=self.custom,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **self.variables,
            )
        except Exception as error:  # a template can raise anything
            raise UsageError(f"is refused by the chat template: {first_line(error)}") from None

    def encode(self, contents: list[Content], texts: list[str]) -> list[list[int]]:
        """A template writes its own special tokens. Plain text gets the tokenizer's, unless it has the BOS already."""
        bos = self.tokenizer.bos_token
        ids: dict[int, list[int]] = {}
        bare = [
            (self.plain or isinstance(content, str)) and not (bos and text.startswith(bos))
            for content, text in zip(contents, texts, strict=True)
        ]
        for special in set(bare):
            chosen = [index for index, wanted in enumerate(bare) if wanted == special]
            encoded = self.tokenizer([texts[index] for index in chosen], add_special_tokens=special, verbose=False)
            ids |= dict(zip(chosen, encoded["input_ids"], strict=True))
        return [ids[index] for index in range(len(texts))]
