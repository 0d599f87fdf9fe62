"""ms-swift's conventions: reward classes, their `args`, and the registry of a plugin file."""

from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from megarl.compat.trl_rewards_and_tools import batch_arguments, batch_info
from megarl.reward_types import RewardCall, RewardContext, RewardInput
from megarl.signatures import Parameters

_SETTINGS = {  # ms-swift's name, and megarl's
    "model": "model",
    "output_dir": "out",
    "seed": "seed",
    "temperature": "temperature",
    "num_generations": "samples_per_prompt",
    "max_length": "max_prompt_tokens",
    "max_completion_length": "max_new_tokens",
    "cosine_max_len": "max_new_tokens",
    "soft_max_length": "max_new_tokens",
}
_DEFAULTS = {  # of ms-swift's own rewards
    "cosine_min_len_value_wrong": -0.5,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_correct": 0.5,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1.0,
}


class SwiftForm:
    """Calls a reward once a step, with the texts by position, whatever its first parameter is called."""

    def __init__(self, name: str, parameters: Parameters, required: list[str]) -> None:
        self.parameters = parameters
        self.info = batch_info(name, parameters, [one for one in required if one not in parameters.names[:1]])

    def build_call(self, items: list[RewardInput], context: RewardContext) -> RewardCall:
        arguments = batch_arguments(self.parameters, items, context)
        arguments["messages"] = [item.chat + item.replies for item in items]
        arguments["response_token_ids"] = [item.ids for item in items]
        arguments["finish_reason"] = [item.finish_reason for item in items]
        texts = [item.response if item.messages else item.text for item in items]
        return RewardCall(arguments, positional=(texts,))


class Args(SimpleNamespace):
    """The `args` that a reward class is built with."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args has no {name}. Give it in --reward-kwargs, under this reward's name.")


def run_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of `args`: those of megarl's settings that ms-swift has too, and its rewards' defaults."""
    return {theirs: settings[ours] for theirs, ours in _SETTINGS.items() if ours in settings} | _DEFAULTS


def is_reward_class(kind: type) -> bool:
    """Return whether the class derives from an ORM. The name decides, since plugins also copy that base class."""
    return any(base.__name__.endswith("ORM") for base in kind.__mro__)


def registered_rewards(module: ModuleType) -> dict[str, Any]:
    """Return the classes that a plugin file has registered, by name."""
    return vars(module).get("orms", {})
