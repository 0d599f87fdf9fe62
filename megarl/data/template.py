"""Prompts to token ids. This happens once; from here on only ids travel."""

import os
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megarl.config.data import DataSettings
from megarl.errors import UsageError, first_line
from megarl.text import read_text

MAX_TEXT_BYTES = 1 << 20
VARIABLES_COLUMN = "chat_template_kwargs"
Content = str | list[dict[str, Any]]
_as_switch = TypeAdapter(bool).validate_python


def row_variables(columns: dict[str, Any]) -> dict[str, Any]:
    """A row's own template variables. A problem is the rest of a sentence that starts with the row's place."""
    given = columns.get(VARIABLES_COLUMN)
    if given is None or given == "" or given != given:  # NaN is pandas' empty cell
        return {}
    if not isinstance(given, dict):
        raise UsageError(f'has a {VARIABLES_COLUMN} that is not an object. Write it as {{"enable_thinking": false}}.')
    return _with_switches({name: value for name, value in given.items() if value is not None})  # as tables fill gaps


def _with_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """To a template the text "false" is true, and Qwen's takes nothing but a real false to turn thinking off."""
    read = dict(variables)
    for name, value in variables.items():
        is_word = isinstance(value, str) and value.strip().lower() in ("true", "false")
        if is_word or (name == "enable_thinking" and value is not None):
            try:
                read[name] = _as_switch(value.strip() if isinstance(value, str) else value)
            except ValidationError:
                raise UsageError(f"sets {name} to {value!r:.40}. Make it true or false.") from None
    return read


class Template:
    def __init__(self, settings: DataSettings, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        try:
            self.variables = _with_switches(settings.chat_template_kwargs)
        except UsageError as error:
            raise UsageError(f"--chat-template-kwargs {error}") from None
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

    def render(self, content: Content, columns: dict[str, Any] | None = None, **variables: Any) -> str:
        """`variables` override those in the row's `columns`, which override those of --chat-template-kwargs."""
        if isinstance(content, str):
            return content
        if self.plain:
            return "\n\n".join(message["content"] for message in content)
        if not self.custom and not self.tokenizer.chat_template:
            raise UsageError("is a chat, but the model has no chat template. Give --chat-template a file, or none.")
        continues = content[-1]["role"] == "assistant"
        variables = self.variables | row_variables(columns or {}) | variables
        try:
            return self.tokenizer.apply_chat_template(
                content,
                chat_template=self.custom,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **variables,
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
