"""Anthropic's /v1/messages."""

import json
import secrets
from itertools import groupby
from typing import Any, NamedTuple

from megarl.environments.endpoint.conversation import Conversation, joined, read_call
from megarl.environments.endpoint.exchange import NO_GRAMMAR, THINKING_IS_THE_RUNS, Exchange, event
from megarl.environments.endpoint.fields import Fields
from megarl.environments.endpoint.records import Completion, Refusal, Schema, ToolChoice

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Thread(NamedTuple):
    """What a later request continues without repeating it, as those of the client's tool runner do."""

    conversation: Conversation
    tools: list[Schema]


class AnthropicMessages(Exchange):
    def read_conversation(self) -> None:
        fields = self.fields
        if (thread := fields.child("thread")).one_of("type", "create", "continue") == "continue":
            if "system" in fields.given or "tools" in fields.given:
                raise fields.error("thread", "keeps the system and tools that it was created with. Leave them out.")
            earlier: _Thread = self.read_stored(thread, "previous_message_id", _Thread)
            self.conversation.extend(earlier.conversation)
            self.tools += earlier.tools
        if system := self.conversation.read_content(fields, "system"):
            self.conversation.messages.append({"role": "system", "content": system})
        fields.require("messages", list)
        for message in fields.items("messages"):
            self._read_message(message)
        for tool in fields.items("tools"):
            tool.one_of("type", "custom", advice="The agent describes and runs its own tools.")
            tool.accept("cache_control")
            self.tools.append(self.read_tool(tool, "input_schema"))

    def _read_message(self, message: Fields) -> None:
        role = self.conversation.read_role(message, "user", "assistant", "system")
        if isinstance(content := message.require("content", str, list), str) or not content:
            return self._add(role, content or "")
        tool_block = "tool_use" if role == "assistant" else "tool_result"
        for is_tools, blocks in groupby(message.items("content"), lambda block: block.given.get("type") == tool_block):
            if is_tools:
                for block in blocks:
                    self._read_tool_block(role, block)
            else:
                self._add(role, joined([self.conversation.read_part(block) for block in blocks]))
        return None

    def _add(self, role: str, content: Any) -> None:
        if role == "assistant":
            self.conversation.add_to_reply(content, [])
        else:
            self.conversation.messages.append({"role": role, "content": content})

    def _read_tool_block(self, role: str, block: Fields) -> None:
        block.accept("type", "cache_control")
        if role == "assistant":
            self.conversation.add_to_reply("", [read_call(block.require("id", str), block, "input")])
        else:
            content = self.conversation.read_content(block, "content")
            result = {"role": "tool", "content": content, "tool_call_id": block.require("tool_use_id", str)}
            self.conversation.messages.append(result)

    def read_parameters(self) -> None:
        fields = self.fields
        self.read_max_tokens("max_tokens")
        self.read_stop("stop_sequences")
        choice = fields.child("tool_choice")
        mode = choice.one_of("type", "auto", "none", "any", "tool")
        self.tool_choice = ToolChoice(
            allowed=mode != "none",
            required=mode in ("any", "tool"),
            name=choice.require("name", str) if mode == "tool" else "",
            parallel=not choice.get("disable_parallel_tool_use", bool) and mode != "tool",
        )
        output = fields.child("output_config")
        output.one_of("format", None, advice=NO_GRAMMAR)
        fields.warn("thinking", ["thinking"], THINKING_IS_THE_RUNS)
        output.warn("thinking", ["effort"], THINKING_IS_THE_RUNS)
        for edit in fields.child("context_management").items("edits"):
            edit.accept("type")
            if edit.get("keep", str, dict) != "all":
                raise fields.error("context_management", "may only keep all. Have the agent shorten its own context.")
        fields.accept("cache_control")

    def reply(self, completion: Completion) -> dict[str, Any]:
        words = completion.message["content"]
        calls = completion.message.get("tool_calls", [])
        content = [{"type": "text", "text": words}] if words or not calls else []
        for call in calls:
            function = call["function"]
            content.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        reason = "tool_use" if calls else "stop_sequence" if completion.stop_text else "end_turn"
        message_id = f"msg_{secrets.token_hex(12)}"
        if "thread" in self.fields.given:
            self.conversation.add_to_reply(words, calls)
            self.stored[message_id] = _Thread(self.conversation, self.tools)
        return {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": "max_tokens" if completion.is_truncated else reason,
            "stop_sequence": None if calls else completion.stop_text,
            "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": completion.completion_tokens},
        }

    def events(self, reply: dict[str, Any]) -> list[str]:
        ending = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        begun: dict[str, Any] = (
            reply | dict.fromkeys(ending) | {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
        )
        events: list[dict[str, Any]] = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(reply["content"]):
            if block["type"] == "text":
                empty = block | {"text": ""}
                delta = {"type": "text_delta", "text": block["text"]}
            else:
                empty = block | {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"], ensure_ascii=False)}
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": ending, "usage": reply["usage"]})
        events.append({"type": "message_stop"})
        return [event(data) for data in events]

    @staticmethod
    def error(refusal: Refusal) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.text}}

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal))
