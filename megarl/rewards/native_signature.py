"""megarl's own reward signature: a function of one sample, which gets the arguments that its parameters name."""

from collections.abc import Callable
from typing import Any

from megarl import images
from megarl.errors import UsageError, suggest
from megarl.reward_types import RewardCall, RewardContext, RewardInfo, RewardInput
from megarl.rewards.answer_extraction import opens_thinking
from megarl.signatures import Parameters


def _response(item: RewardInput) -> str:
    """Return the model's last turn, after the thinking tag that the template may have opened for it."""
    return opens_thinking(item.raw_prompt) + item.response_with_tags


def _messages(item: RewardInput) -> list[dict[str, Any]]:
    return item.chat + (item.messages or [{"role": "assistant", "content": _response(item)}])


ARGUMENTS: dict[str, Callable[[RewardInput, RewardContext], Any]] = {
    "prompt": lambda item, _: item.prompt,
    "response": lambda item, _: _response(item),
    "answer": lambda item, _: item.answer,
    "row": lambda item, _: item.columns,
    "messages": lambda item, _: _messages(item),
    "images": lambda item, _: [images.decode(source) for source in item.images],
    "response_ids": lambda item, _: item.ids,
    "num_sampled_tokens": lambda item, _: item.num_sampled_tokens or len(item.ids),
    "max_new_tokens": lambda _, context: context.max_new_tokens,
    "finish_reason": lambda item, _: item.finish_reason,
    "step": lambda _, context: context.step,
}


class MegarlForm:
    """Calls a reward function for each sample, by keyword."""

    def __init__(self, name: str, parameters: Parameters, required: list[str]) -> None:
        if unknown := [one for one in required if one not in ARGUMENTS]:
            raise UsageError(
                f"--reward {name} requires {unknown[0]}, but a reward's parameters are {', '.join(ARGUMENTS)}."
                f"{suggest(unknown[0], ARGUMENTS)} Read a column as row[{unknown[0]!r}], or give a constant with "
                "--reward-kwargs. For a function from TRL, verl or ms-swift, give --reward-form."
            )
        if parameters.positional_only:
            raise UsageError(f"--reward {name} gets its arguments by keyword. Remove the / from its parameters.")
        # Decoding is slow, so **kwargs alone gets no images.
        self.names = [one for one in ARGUMENTS if one in parameters.names or (parameters.takes_any and one != "images")]
        self.info = RewardInfo(name, needs_answer="answer" in required, concurrent=parameters.is_async)

    def build_call(self, items: list[RewardInput], context: RewardContext) -> RewardCall:
        (item,) = items
        return RewardCall({name: ARGUMENTS[name](item, context) for name in self.names})
