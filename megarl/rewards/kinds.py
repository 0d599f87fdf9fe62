"""From a --reward value to something that scores. These run inside worker processes."""

import json
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from megarl.errors import UsageError
from megarl.rewards.builtin import BUILT_IN
from megarl.rewards.functions import Function, as_score, as_scores
from megarl.rewards.items import Context, Description, Item, Score

SERVER_ATTEMPTS = 3
MAX_REPLY_BYTES = 1 << 28


@dataclass(frozen=True)
class Spec:
    target: str | Callable[..., Any]
    form: str = "auto"
    timeout: float = 60.0
    label: int = -1


class Reward(Protocol):
    description: Description

    def score(self, items: list[Item], context: Context) -> list[Score]: ...


def load(spec: Spec) -> Reward:
    target = spec.target
    if isinstance(target, str):
        if target in BUILT_IN:
            return BuiltIn(target)
        if target.startswith(("http://", "https://")):
            return Server(target, spec.timeout)
        if target.startswith("model:"):
            return Classifier(target.removeprefix("model:"), spec.label)
    return Function(target, spec.form)


class BuiltIn:
    def __init__(self, name: str) -> None:
        self.function, self.description = BUILT_IN[name], Description(name, needs_answer=name == "math")
        if name == "math":
            import math_verify  # noqa: F401 (slow, so not under the first sample's deadline)

    def score(self, items: list[Item], context: Context) -> list[Score]:
        return [Score(self.function(item, context)) for item in items]


class Server:
    """OpenRLHF's protocol."""

    description = Description("server", batched=True)

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url, timeout

    def score(self, items: list[Item], context: Context) -> list[Score]:
        body = {
            "query": [item.raw_prompt + item.raw_response for item in items],
            "prompts": [item.raw_prompt for item in items],
            "labels": [item.answer for item in items],
        }
        request = urllib.request.Request(
            self.url, json.dumps(body, default=str).encode(), {"Content-Type": "application/json"}
        )
        attempt = 1
        while True:
            try:
                with urllib.request.urlopen(request, timeout=3 * self.timeout) as reply:
                    rewards = json.loads(reply.read(MAX_REPLY_BYTES))["rewards"]
                return as_scores(rewards if isinstance(rewards, list) else [rewards], len(items))
            except OSError:
                if attempt == SERVER_ATTEMPTS:
                    raise
                time.sleep(min(attempt, self.timeout / 4))
                attempt += 1


class Classifier:
    """A reward model of a family that Megatron does not run here. It goes through Transformers, on the CPU."""

    description = Description("model")

    def __init__(self, folder: str, label: int) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        torch.set_grad_enabled(False)
        self.tokenizer, self.label = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), label
        self.model, found = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        if found["missing_keys"]:
            raise UsageError(
                f"The reward model in {folder} lacks {sorted(found['missing_keys'])[0]}: it has no trained score head."
            )

    def score(self, items: list[Item], context: Context) -> list[Score]:
        import torch

        inputs = (torch.tensor([classifier_ids(self.tokenizer, self.model.config, item)]) for item in items)
        return [as_score(self.model(input_ids=ids).logits[0, self.label]) for ids in inputs]


def classifier_ids(tokenizer: Any, config: Any, item: Item) -> list[int]:
    """With a template, the whole chat, cut from the left. Without one, the response, cut from the right."""
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 20))
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": item.prompt}] if isinstance(item.prompt, str) else item.prompt
        text = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": item.response}], tokenize=False)
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][-limit:]
    return tokenizer(item.text, truncation=True, max_length=limit)["input_ids"] or [tokenizer.eos_token_id or 0]
