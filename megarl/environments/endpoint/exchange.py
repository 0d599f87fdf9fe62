"""What the three APIs have in common: the parameters that all share, and the steps from a request to its reply."""

import json
from abc import ABC, abstractmethod
from typing import Any

from megarl.environments.endpoint.conversation import Conversation
from megarl.environments.endpoint.fields import Fields, RequestError
from megarl.environments.endpoint.records import ChatRequest, Completion, Refusal, Schema, ToolChoice

MODEL = "policy"
MAX_TEXT_BYTES = 1 << 24
MAX_IMAGES = 256
MAX_STOP_TEXTS = 256  # the engine searches for each after every token
MAX_STOP_CHARACTERS = 1000

NO_GRAMMAR = (
    "Sampling under a grammar would not be the policy's own. Ask for JSON in the prompt, or name a tool in tool_choice."
)
THINKING_IS_THE_RUNS = "How long the model thinks and writes is up to the run: see --chat-template-kwargs."
_SAMPLING_IS_THE_RUNS = "Sampling settings stay the run's: see --temperature, --sampling-options and --seed."
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)


class Exchange(ABC):
    """One request and its reply, in one API's form. Raises `RequestError` for a request that cannot be served."""

    def __init__(self, fields: Fields, stored: dict[str, Any]) -> None:
        self.fields = fields
        self.stored = stored  # what later requests of the episode may refer to, by id
        self.model = fields.get("model", str, default=MODEL)
        self.streams = fields.get("stream", bool, default=False)
        self.conversation = Conversation()
        self.tools: list[Schema] = []
        self.tool_choice = ToolChoice()
        self.max_tokens: int | None = None
        self.stop: list[str] = []
        self.wants_logprobs = False
        fields.warn("sampling", _SAMPLING, _SAMPLING_IS_THE_RUNS)
        fields.accept("metadata", "service_tier")
        variables = fields.get("chat_template_kwargs", dict, default={})
        self.read_conversation()
        for message_or_tool in fields.children:
            message_or_tool.warn_of_unread()
        self.read_parameters()
        fields.refuse_unread()
        self.request = self._request(variables)

    @abstractmethod
    def read_conversation(self) -> None:
        """Fills `conversation` and `tools`."""

    @abstractmethod
    def read_parameters(self) -> None:
        """Reads all else that the API supports. What is left is refused."""

    @abstractmethod
    def reply(self, completion: Completion) -> dict[str, Any]:
        """Returns the body of the reply."""

    @abstractmethod
    def events(self, reply: dict[str, Any]) -> list[str]:
        """Returns the same reply as a stream's events. A text comes in one piece."""

    @staticmethod
    @abstractmethod
    def error(refusal: Refusal) -> dict[str, Any]:
        """Returns the body of an error."""

    @abstractmethod
    def error_event(self, refusal: Refusal) -> str:
        """Returns the error for a stream that has begun."""

    def read_stored(self, fields: Fields, name: str, kind: type) -> Any:
        """Returns what an earlier reply stored under the id in this field."""
        if not isinstance(found := self.stored.get(fields.require(name, str)), kind):
            raise fields.error(name, "names nothing that this episode has stored.", 404)
        return found

    def read_tool(self, tool: Fields, schema_name: str) -> Schema:
        """Returns a function's description, as chat completions write it."""
        if tool.get("strict", bool):
            tool.warn("strict", ["strict"], "Arguments are sampled with no grammar, so they may break their schema.")
        function = {
            "name": tool.require("name", str),
            "description": tool.get("description", str, default=""),
            "parameters": tool.get(schema_name, dict, default={"type": "object", "properties": {}}),
        }
        properties = function["parameters"].get("properties") or {}
        if not isinstance(properties, dict) or not all(map(_has_listed_unions, properties.values())):
            raise tool.error(schema_name, "is no JSON schema: properties must be an object, and anyOf or oneOf a list.")
        return {"type": "function", "function": function}

    def read_max_tokens(self, name: str) -> None:
        self.max_tokens = self.fields.get(name, int, default=self.max_tokens)
        if self.max_tokens is not None and self.max_tokens < 1:
            raise self.fields.error(name, "must be at least 1.")

    def read_stop(self, name: str) -> None:
        given = self.fields.get(name, str, list, default=[])
        texts = [given] if isinstance(given, str) else given
        are_short = all(isinstance(text, str) and len(text) <= MAX_STOP_CHARACTERS for text in texts)
        if len(texts) > MAX_STOP_TEXTS or not are_short:
            limits = f"{MAX_STOP_TEXTS} texts of at most {MAX_STOP_CHARACTERS:,} characters"
            raise self.fields.error(name, f"must have at most {limits}.")
        self.stop = [text for text in texts if text]

    def _request(self, variables: dict[str, Any]) -> ChatRequest:
        messages = self.conversation.messages
        if not messages:
            raise RequestError("The conversation", "has no messages.")
        self._check_tool_choice()
        try:
            size = len(json.dumps([messages, self.tools, variables, self.stop], ensure_ascii=False).encode())
        except UnicodeEncodeError:
            raise RequestError("The request", "has half of a surrogate pair, which is no text.") from None
        if size > MAX_TEXT_BYTES or len(self.conversation.images) > MAX_IMAGES:
            raise RequestError("The request", f"has over {MAX_TEXT_BYTES:,} bytes of text or {MAX_IMAGES} images.", 413)
        return ChatRequest(
            list(messages),
            self.conversation.images,
            self.tools,
            self.tool_choice,
            self.max_tokens,
            self.stop,
            variables,
            self.wants_logprobs,
            self.fields.warnings,
            size,
        )

    def _check_tool_choice(self) -> None:
        choice = self.tool_choice
        names = [tool["function"]["name"] for tool in self.tools]
        if choice.required and not names:
            raise RequestError("tool_choice", "asks for a call, and the request has no tools.")
        if choice.name and choice.name not in names:
            raise RequestError("tool_choice", f"names {choice.name!r:.80}, which is none of the request's tools.")
        if choice.required and self.conversation.messages[-1]["role"] == "assistant":
            raise RequestError("tool_choice", "cannot force a call in a reply that the last message has begun.")


def _has_listed_unions(schema: Any) -> bool:
    """Whether the trainer can read an argument's types from its schema."""
    unions = [schema.get(name) or [] for name in ("anyOf", "oneOf")] if isinstance(schema, dict) else []
    return all(isinstance(union, list) and all(map(_has_listed_unions, union)) for union in unions)


def event(data: dict[str, Any]) -> str:
    """Returns a server-sent event that is named by its type."""
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
