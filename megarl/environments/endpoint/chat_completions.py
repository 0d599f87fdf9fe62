"""OpenAI's /v1/chat/completions."""

import json
import secrets
import time
from typing import Any

from megarl.environments.endpoint.conversation import read_call
from megarl.environments.endpoint.exchange import NO_GRAMMAR, THINKING_IS_THE_RUNS
from megarl.environments.endpoint.fields import Fields
from megarl.environments.endpoint.openai_exchange import OpenAIExchange, arguments_text, token_logprobs
from megarl.environments.endpoint.records import Completion, Message, Refusal, Schema


class ChatCompletions(OpenAIExchange):
    def read_conversation(self) -> None:
        self.fields.require("messages", list)
        self.conversation.messages += [self._message(message) for message in self.fields.items("messages")]
        self.tools = [self._tool(tool) for tool in self.fields.items("tools")]

    def _message(self, given: Fields) -> Message:
        role = self.conversation.read_role(given, "user", "assistant", "system", "developer", "tool")
        message: Message = {"role": role, "content": self.conversation.read_content(given, "content")}
        for name in ("name", "tool_call_id", "reasoning_content"):
            if (text := given.get(name, str)) is not None:
                message[name] = text
        for call in given.items("tool_calls"):
            call.one_of("type", "function")
            call.accept("index")
            plain = read_call(call.get("id", str, default=""), call.child("function"), "arguments")
            message.setdefault("tool_calls", []).append(plain)
        given.accept("cache_control")
        return message

    def _tool(self, tool: Fields) -> Schema:
        """Returns the tool with its function as it was given, since a template may print all of that."""
        tool.one_of("type", "function", advice="The agent runs its own tools.")
        tool.accept("cache_control")
        function = tool.child("function") if "function" in tool.given else tool
        self.read_tool(function, "parameters")
        function.accept(*function.given)
        return {"type": "function", "function": function.given}

    def read_parameters(self) -> None:
        super().read_parameters()
        fields = self.fields
        self.read_max_tokens("max_tokens")
        self.read_max_tokens("max_completion_tokens")
        self.read_stop("stop")
        self.wants_logprobs = fields.get("logprobs", bool, default=False)
        self.streams_usage = self.stream_options.get("include_usage", bool)
        fields.one_of("n", 1, advice="Send a request for each reply.")
        fields.one_of("modalities", ["text"])
        fields.child("response_format").one_of("type", "text", advice=NO_GRAMMAR)
        fields.warn("thinking", ["reasoning_effort", "verbosity"], THINKING_IS_THE_RUNS)
        fields.accept("store")  # the run keeps what it needs, and nothing can be read back

    def reply(self, completion: Completion) -> dict[str, Any]:
        message = {"role": "assistant", "content": completion.message["content"]}
        if calls := completion.message.get("tool_calls"):
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": arguments_text(call)}} for call in calls
            ]
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": token_logprobs(completion)} if self.wants_logprobs else None,
            "finish_reason": "length" if completion.is_truncated else "tool_calls" if calls else "stop",
        }
        usage = {"prompt_tokens": completion.prompt_tokens, "completion_tokens": completion.completion_tokens}
        return {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def events(self, reply: dict[str, Any]) -> list[str]:
        (choice,) = reply["choices"]
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        head = {name: reply[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        choices = [
            {"index": 0, "delta": {"role": delta.pop("role")}, "finish_reason": None},
            {"index": 0, "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None},
            {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]},
        ]
        chunks = [head | {"choices": [one]} for one in choices]
        if self.streams_usage:
            chunks.append(head | {"choices": [], "usage": reply["usage"]})
        return [f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")]

    def error_event(self, refusal: Refusal) -> str:
        return f"data: {json.dumps(self.error(refusal))}\n\n"
