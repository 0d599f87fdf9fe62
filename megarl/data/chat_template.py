"""Prompts to token ids. This happens once; from here on only ids travel."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError

from megarl import images
from megarl.config.data import DataSettings
from megarl.data.control_tokens import ControlTokens, any_unmarked, encode_marked, has_marks, mark
from megarl.data.dropped_messages import INSTRUCTION_ROLES, DroppedMessages
from megarl.errors import UsageError, first_line
from megarl.families import harmony, thought_channel
from megarl.images import ImageInput, Source
from megarl.text_files import read_text

MAX_TEXT_BYTES = 1 << 20
VARIABLES_COLUMN = "chat_template_kwargs"
TOOLS_COLUMN = "tools"
ENVIRONMENT_COLUMN = "environment"
IGNORES_TOOLS = (
    "the chat template ignores tools, so the model would never see them. "
    "Give --chat-template a file that shows tools, such as another model's chat_template.jinja."
)
Schema = dict[str, Any]  # of one tool, as OpenAI writes it
Content = str | list[dict[str, Any]]
_as_switch = TypeAdapter(bool).validate_python


def row_variables(columns: dict[str, Any]) -> dict[str, Any]:
    """Returns a row's own template variables. An error is to follow the row's location."""
    given = columns.get(VARIABLES_COLUMN)
    if given is None or given == "" or given != given:  # NaN is pandas' empty cell
        return {}
    if not isinstance(given, dict):
        raise UsageError(f'has a {VARIABLES_COLUMN} that is not an object. Write it as {{"enable_thinking": false}}.')
    return _with_switches({name: value for name, value in given.items() if value is not None})  # as tables fill gaps


def row_tools(columns: dict[str, Any]) -> list[Schema]:
    """Returns the tools that a row describes to the model. An error is to follow the row's location."""
    given = columns.get(TOOLS_COLUMN)
    if not given or given != given:
        return []
    tools: list[Any] = [_without_nulls(tool) for tool in given] if isinstance(given, list) else [None]
    tools = [{"type": "function", "function": t} if isinstance(t, dict) and "name" in t else t for t in tools]
    if not all(isinstance(t, dict) and isinstance(t.get("function"), dict) and "name" in t["function"] for t in tools):
        raise UsageError(
            f'has a column {TOOLS_COLUMN} that is not a list of {{"type": "function", "function": {{"name": ...}}}}. '
            "Write it so, or rename it if only a reward needs it."
        )
    return tools


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _for_harmony(tool: Schema) -> Schema:
    """Its template fails on a tool with no description, and on a choice whose default is not text."""
    function = tool.get("function", tool)
    function = function | {"description": function.get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
        properties = {name: _with_text_default(schema) for name, schema in parameters["properties"].items()}
        function["parameters"] = parameters | {"properties": properties}
    return {"type": "function", "function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


def _with_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """To a template the text "false" is true, and some take nothing but a real false to turn thinking off."""
    read = dict(variables)
    for name, value in variables.items():
        is_word = isinstance(value, str) and value.strip().lower() in ("true", "false")
        if is_word or (name == "enable_thinking" and value is not None):
            try:
                read[name] = _as_switch(value.strip() if isinstance(value, str) else value)
            except ValidationError:
                raise UsageError(f"sets {name} to {value!r:.40}. Make it true or false.") from None
    return read


class ImageTokenizer(Protocol):
    """The part of a model's processor that turns images into tokens."""

    token: int  # the placeholder that the template writes for each
    margin: str  # text on both sides of it, which is tokenized together with its neighbours

    @property
    def recipe(self) -> str: ...

    @property
    def tokens(self) -> Callable[[int, int], tuple[tuple[int, ...], tuple[int, int] | None]]: ...


class Template:
    def __init__(self, settings: DataSettings, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.image_processor: ImageTokenizer | None = None  # in a job with images
        try:
            self.variables = _with_switches(settings.chat_template_kwargs)
        except UsageError as error:
            raise UsageError(f"--chat-template-kwargs {error}") from None
        self.system = settings.system_prompt
        if os.path.isfile(self.system) or (self.system.endswith((".txt", ".md")) and " " not in self.system):
            self.system = read_text(Path(self.system), "--system-prompt", MAX_TEXT_BYTES).strip()
        self.plain = settings.chat_template == "none"
        self.tools: dict[str | None, list[Schema]] = {None: []}  # by a row's environment, or None for every row
        self.custom = None
        if settings.chat_template not in ("auto", "none"):
            self.custom = read_text(Path(settings.chat_template), "--chat-template", MAX_TEXT_BYTES)

    def with_system(self, content: Content) -> Content:
        return content if isinstance(content, str) else self.chat_with_system(content)

    def chat_with_system(self, chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.system or chat[0]["role"] in INSTRUCTION_ROLES:
            return chat
        return [{"role": "system", "content": self.system}, *chat]

    @property
    def source(self) -> str:
        has_one = self.custom or self.tokenizer.chat_template
        return self.tokenizer.get_chat_template(self.custom, tools=[]) if has_one and not self.plain else ""

    @cached_property
    def controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self.source)

    @cached_property
    def is_harmony(self) -> bool:
        return harmony.is_written_by(self.source)

    @cached_property
    def starts_with_bos(self) -> bool:
        """Whether plain text begins with that token. Models with a thought channel need it, but may not add it."""
        bos = self.tokenizer.bos_token_id
        is_needed = thought_channel.OPEN in self.tokenizer.get_added_vocab()
        return bos is not None and (is_needed or self.tokenizer.encode("a")[:1] == [bos])

    def with_bos(self, ids: list[int]) -> list[int]:
        """Returns the ids of plain text with that token first, if the model takes it."""
        bos = self.tokenizer.bos_token_id
        return [bos, *ids] if self.starts_with_bos and ids[:1] != [bos] else ids

    @cached_property
    def shows_tools(self) -> bool:
        function = {"name": "megarlprobe", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        return "megarlprobe" in self._apply([{"role": "user", "content": "a"}], self.variables | {"tools": tools})

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content must be a list of parts. Some vision models' templates silently drop plain text."""
        text = {"role": "user", "content": "megarlprobe"}
        parts = text | {"content": [{"type": "text", "text": "megarlprobe"}]}
        return "megarlprobe" not in self.render_finished([text]) and "megarlprobe" in self.render_finished([parts])

    @cached_property
    def needs_text_arguments(self) -> bool:
        """Whether the template takes a call's arguments only as JSON text. Most take an object."""
        call = {"id": "call00000", "type": "function", "function": {"name": "a", "arguments": {"megarlprobe": 1}}}
        chat: list[dict[str, Any]] = [{"role": "user", "content": "a"}]
        chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        as_text = list(map(_with_text_arguments, chat))
        return "megarlprobe" not in self.render_finished(chat) and "megarlprobe" in self.render_finished(as_text)

    @cached_property
    def dropped(self) -> DroppedMessages:
        return DroppedMessages(self._render_probe)

    def _render_probe(self, chat: list[dict[str, Any]]) -> str:
        return self.render_finished(self.prepared(chat, {})[0])

    def render_finished(self, chat: list[dict[str, Any]]) -> str:
        """The template's own text for a conversation that is over, or "" if it refuses. This is for probing it."""
        try:
            return self.tokenizer.apply_chat_template(chat, chat_template=self.custom, tokenize=False, **self.variables)
        except Exception:  # a template can raise anything
            return ""

    def with_images(self, ids: list[int], sources: Sequence[Source]) -> tuple[list[int], tuple[ImageInput, ...]]:
        """Returns the ids with each placeholder replaced by its image's tokens, and the images' inputs."""
        if not self.image_processor:
            if sources:
                raise UsageError("has an image, and the model cannot be shown any.")
            return ids, ()
        places = [at for at, token in enumerate(ids) if token == self.image_processor.token]
        if len(places) != len(sources):
            raise UsageError(
                f"has {len(sources)} images, and {len(places)} placeholders after the chat template. "
                "Check its marks, and that the template shows images in such a message."
            )
        whole: list[int] = []
        found = []
        taken = 0
        for at, source in zip(places, sources, strict=True):
            tokens, grid = self.image_processor.tokens(*images.decode(source).size)
            whole += ids[taken:at]
            found.append(ImageInput(source, images.digest(images.content_of(source)), len(whole), tokens, grid))
            whole += tokens
            taken = at + 1
        return whole + ids[taken:], tuple(found)

    def tools_for(self, columns: dict[str, Any]) -> list[Schema]:
        if None in self.tools:
            return row_tools(columns) or self.tools[None]
        if not isinstance(name := columns.get(ENVIRONMENT_COLUMN), str) or name not in self.tools:
            raise UsageError(f"needs one of {', '.join(map(str, self.tools))} in the column {ENVIRONMENT_COLUMN}.")
        return self.tools[name]

    def render(self, content: Content, columns: dict[str, Any] | None = None, **variables: Any) -> str:
        """The prompt's text, for `encode`. In a chat, the text of a control token is marked so that it stays text.

        `variables` override those in the row's `columns`, which override those of --chat-template-kwargs.
        """
        variables = self.variables_for(content, columns, **variables)
        return content if isinstance(content, str) else self._apply(content, variables)

    def variables_for(self, content: Content, columns: dict[str, Any] | None, **variables: Any) -> dict[str, Any]:
        """Returns the template's variables for a row, with its tools among them."""
        variables = self.variables | row_variables(columns or {}) | variables
        if columns is not None and "tools" not in variables and (tools := self.tools_for(columns)):
            variables["tools"] = tools
        if variables.get("tools") and isinstance(content, str):
            raise UsageError("has tools, but its prompt is plain text. Write the prompt as a list of messages.")
        if variables.get("tools") and not self.shows_tools:
            raise UsageError(f"has tools, but {IGNORES_TOOLS}")
        return variables

    def _apply(self, content: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self.plain:
            texts = (images.with_marks(message["content"], self._placeholder) for message in content)
            return self._with_margins("\n\n".join(texts))
        content, variables = self.prepared(content, variables)
        continues = content[-1]["role"] == "assistant"
        return self.render_prepared(
            content, variables, add_generation_prompt=not continues, continue_final_message=continues
        )

    def prepared(
        self, content: list[dict[str, Any]], variables: dict[str, Any]
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the messages and variables in the form that the template takes, with control tokens marked."""
        if self.needs_parts:
            content = list(map(_with_parts, content))
        if not self.custom and not self.tokenizer.chat_template:
            raise UsageError("is a chat, but the model has no chat template. Give --chat-template a file, or none.")
        if any("tool_calls" in message for message in content) and self.needs_text_arguments:
            content = list(map(_with_text_arguments, content))
        content = self.controls.mark_messages(content)
        if tools := variables.get("tools"):
            tools = list(map(_for_harmony, tools)) if self.is_harmony else tools
            variables = variables | {"tools": mark(tools, self.controls.in_prompt)}
        return content, variables

    def render_prepared(self, content: list[dict[str, Any]], variables: dict[str, Any], **options: bool) -> str:
        """Runs the template on what `prepared` returned. `options` are those of `apply_chat_template`."""
        content = self.dropped.kept(content)
        try:
            text = self.tokenizer.apply_chat_template(
                content, chat_template=self.custom, tokenize=False, **options, **variables
            )
        except Exception as error:  # a template can raise anything
            raise UsageError(f"is refused by the chat template: {first_line(error)}") from None
        return self._with_margins(text)

    @property
    def _placeholder(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(self.image_processor.token) if self.image_processor else ""

    def _with_margins(self, text: str) -> str:
        if not self.image_processor or not (margin := self.image_processor.margin):
            return text
        return any_unmarked([self._placeholder]).sub(lambda found: margin + found[0] + margin, text)

    def encode(self, contents: list[Content], texts: list[str]) -> list[list[int]]:
        """Returns each text's ids. A template writes its own special tokens; plain text gets the tokenizer's, once."""
        bos = self.tokenizer.bos_token
        ids: dict[int, list[int]] = {}
        batches: dict[bool, list[int]] = {}  # by whether the tokenizer adds its special tokens
        for index, (content, text) in enumerate(zip(contents, texts, strict=True)):
            is_chat = not self.plain and not isinstance(content, str)
            if is_chat and has_marks(text):
                ids[index] = encode_marked(self.tokenizer, text)
            else:
                batches.setdefault(not is_chat and not (bos and text.startswith(bos)), []).append(index)
        for special, indices in batches.items():
            encoded = self.tokenizer([texts[index] for index in indices], add_special_tokens=special, verbose=False)
            for index, one in zip(indices, encoded["input_ids"], strict=True):
                ids[index] = self.with_bos(one) if special else one
        return [ids[index] for index in range(len(texts))]
