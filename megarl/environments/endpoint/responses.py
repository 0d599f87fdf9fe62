"""OpenAI's /v1/responses."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from megarl.environments.endpoint.conversation import Conversation, read_call
from megarl.environments.endpoint.exchange import NO_GRAMMAR, THINKING_IS_THE_RUNS, event
from megarl.environments.endpoint.fields import Fields
from megarl.environments.endpoint.openai_exchange import OpenAIExchange, arguments_text, token_logprobs
from megarl.environments.endpoint.records import Completion, Refusal

_LOGPROBS = "message.output_text.logprobs"
_NOTHING_TO_INCLUDE = "reasoning.encrypted_content"  # thinking is part of the text


class Responses(OpenAIExchange):
    def read_conversation(self) -> None:
        fields = self.fields
        if "previous_response_id" in fields.given:
            self.conversation.extend(self.read_stored(fields, "previous_response_id", Conversation))
        if isinstance(text := fields.get("input", str, list), str):
            self.conversation.messages.append({"role": "user", "content": text})
        else:
            for item in fields.items("input"):
                self._read_item(item)
        self.without_instructions = Conversation()  # they do not pass to a later response
        self.without_instructions.extend(self.conversation)
        self._lead_with(fields.get("instructions", str))
        for tool in fields.items("tools"):
            tool.one_of("type", "function", advice="The agent runs its own tools.")
            self.tools.append(self.read_tool(tool, "parameters"))

    def _read_item(self, item: Fields) -> None:
        conversation = self.conversation
        kind = item.one_of("type", "message", "function_call", "function_call_output", "item_reference")
        item.accept("id", "status")
        if kind == "item_reference":
            self._read_item(Fields(self.read_stored(item, "id", dict)))
        elif kind == "function_call":
            conversation.add_to_reply("", [read_call(item.require("call_id", str), item, "arguments")])
        elif kind == "function_call_output":
            content = conversation.read_content(item, "output")
            result = {"role": "tool", "content": content, "tool_call_id": item.require("call_id", str)}
            conversation.messages.append(result)
        elif (role := conversation.read_role(item, "user", "assistant", "system", "developer")) == "assistant":
            conversation.add_to_reply(conversation.read_content(item, "content"), [])
        else:
            conversation.messages.append({"role": role, "content": conversation.read_content(item, "content")})

    def _lead_with(self, instructions: str | None) -> None:
        """Puts the instructions first, in one system message with any that follow, since templates take only one."""
        messages = self.conversation.messages
        texts = [instructions] if instructions else []
        while messages and messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
            texts.append(messages.pop(0)["content"])
        if texts:
            messages.insert(0, {"role": "system", "content": "\n\n".join(texts)})

    def read_parameters(self) -> None:
        super().read_parameters()
        fields = self.fields
        self.read_max_tokens("max_output_tokens")
        self.stores = fields.get("store", bool, default=True)
        included = fields.get("include", list, default=[])
        if any(name not in (_LOGPROBS, _NOTHING_TO_INCLUDE) for name in included):
            raise fields.error("include", f"may have only {_LOGPROBS} and {_NOTHING_TO_INCLUDE}.")
        self.wants_logprobs = _LOGPROBS in included
        fields.one_of("background", False)
        fields.one_of("truncation", "disabled", advice="Have the agent shorten its own context.")
        text = fields.child("text")
        text.child("format").one_of("type", "text", advice=NO_GRAMMAR)
        fields.warn("thinking", ["reasoning"], THINKING_IS_THE_RUNS)
        text.warn("thinking", ["verbosity"], THINKING_IS_THE_RUNS)

    def reply(self, completion: Completion) -> dict[str, Any]:
        given = self.fields.given
        status = "incomplete" if completion.is_truncated else "completed"
        response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if completion.is_truncated else None,
            "output": [item | {"status": status} for item in _output(completion)],
            **{name: given.get(name) for name in ("instructions", "max_output_tokens", "previous_response_id")},
            "metadata": given.get("metadata", {}),
            "parallel_tool_calls": given.get("parallel_tool_calls", True),
            "tool_choice": given.get("tool_choice", "auto"),
            "tools": given.get("tools", []),
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": completion.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": completion.prompt_tokens + completion.completion_tokens,
            },
        }
        if self.stores:
            message = completion.message
            self.without_instructions.add_to_reply(message["content"], message.get("tool_calls", []))
            self.stored[response["id"]] = self.without_instructions
            self.stored.update({item["id"]: item for item in response["output"]})
        return response

    def events(self, reply: dict[str, Any]) -> list[str]:
        begun: dict[str, Any] = reply | {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        events: list[tuple[str, dict[str, Any]]] = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
        for index, item in enumerate(reply["output"]):
            events += [(kind, data | {"output_index": index}) for kind, data in _item_events(item)]
        events.append((reply["status"], {"response": reply}))
        return [
            event({"type": f"response.{kind}", "sequence_number": number} | data)
            for number, (kind, data) in enumerate(events)
        ]

    def error_event(self, refusal: Refusal) -> str:
        """The fields stand twice: where the API describes them, and where OpenAI's client looks for them."""
        body = self.error(refusal)
        return event(body["error"] | body | {"type": "error", "sequence_number": 0})


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def _output(completion: Completion) -> Iterator[dict[str, Any]]:
    words = completion.message["content"]
    calls = completion.message.get("tool_calls", [])
    if words or not calls:
        part = {"type": "output_text", "text": words, "annotations": [], "logprobs": token_logprobs(completion)}
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": [part]}
    for call in calls:
        function = {"name": call["function"]["name"], "arguments": arguments_text(call)}
        yield {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"]} | function


def _item_events(item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": "", "logprobs": []}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": part["logprobs"]}
        yield "output_text.done", place | {"text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
