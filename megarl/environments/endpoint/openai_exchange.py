"""What OpenAI's two APIs have in common."""

import json
from typing import Any

from megarl.environments.endpoint.exchange import Exchange
from megarl.environments.endpoint.records import Completion, Refusal, ToolChoice

_LABELS_AND_CACHE_HINTS = (
    *("user", "safety_identifier", "client_metadata"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


class OpenAIExchange(Exchange):
    def read_parameters(self) -> None:
        fields = self.fields
        fields.accept(*_LABELS_AND_CACHE_HINTS)
        fields.one_of("top_logprobs", 0, advice="Only the sampled tokens' log-probs are kept.")
        self.stream_options = fields.child("stream_options")
        self.stream_options.accept("include_obfuscation")
        parallel = fields.get("parallel_tool_calls", bool, default=True)
        if isinstance(fields.get("tool_choice", str, dict), dict):
            choice = fields.child("tool_choice")
            choice.one_of("type", "function")
            name = (choice.child("function") if "function" in choice.given else choice).require("name", str)
            self.tool_choice = ToolChoice(required=True, name=name, parallel=False)
        else:
            mode = fields.one_of("tool_choice", "auto", "none", "required")
            self.tool_choice = ToolChoice(allowed=mode != "none", required=mode == "required", parallel=parallel)

    @staticmethod
    def error(refusal: Refusal) -> dict[str, Any]:
        code = "invalid_api_key" if refusal.status == 401 else None
        details = {"message": refusal.text, "type": "invalid_request_error", "param": refusal.parameter, "code": code}
        return {"error": details}


def arguments_text(call: dict[str, Any]) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def token_logprobs(completion: Completion) -> list[dict[str, Any]]:
    """Returns the sampled tokens with their log-probs. One that is only a part of a character has no bytes."""
    return [
        {"token": text, "logprob": logprob, "bytes": list(text.replace("\ufffd", "").encode()), "top_logprobs": []}
        for text, logprob in completion.logprobs
    ]
