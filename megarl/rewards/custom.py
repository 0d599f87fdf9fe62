"""Load the user's own reward function, find out which form it has, and call it in that form."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from megarl.compat import swift_rewards
from megarl.compat.trl_rewards_and_tools import TrlForm
from megarl.compat.verl_rewards_and_tools import VerlForm
from megarl.errors import UsageError, suggest
from megarl.reward_types import RewardCall, RewardContext, RewardForm, RewardInput, RewardSpec, Score
from megarl.rewards.native_signature import ARGUMENTS, MegarlForm
from megarl.rewards.return_values import as_score, as_scores, finite_numbers
from megarl.signatures import Parameters
from megarl.workers import user_code

FORMS: dict[str, Callable[[str, Parameters, list[str]], RewardForm]] = {
    "megarl": MegarlForm,
    "trl": TrlForm,
    "verl": VerlForm,
    "swift": swift_rewards.SwiftForm,
}


class CustomReward:
    """A function, a class or a callable object from --reward."""

    def __init__(self, spec: RewardSpec) -> None:
        found = spec.target
        if isinstance(found, str):
            found = user_code.load_object(found, "--reward", "compute_score")
        self.name = spec.name
        self.kwargs = dict(spec.kwargs)
        self.function: Any = self._instantiate(found, spec) if inspect.isclass(found) else found
        if not callable(self.function):
            raise UsageError(f"--reward {spec.target} is not a function, a class or a callable object.")
        self.parameters = Parameters(self.function)
        if unknown := sorted(self.kwargs.keys() - self.parameters.accepted(self.kwargs)):
            near = suggest(unknown[0], self.parameters.names) or " Remove it."
            raise UsageError(f"--reward-kwargs gives {self.name} the argument {unknown[0]}, which it lacks.{near}")
        form = self._detect_form(found) if spec.form == "auto" else spec.form
        required = [name for name in self.parameters.required if name not in self.kwargs]
        self.form = FORMS[form](self.name, self.parameters, required)
        self.info = self.form.info

    def _instantiate(self, kind: type, spec: RewardSpec) -> Any:
        """Build the class. Its constructor gets the --reward-kwargs that it names, and `args` those that none names."""
        constructor = Parameters(kind)
        call = Parameters(kind.__call__)
        given = {name: self.kwargs.pop(name) for name in constructor.names if name in self.kwargs}
        if "args" in constructor.names or constructor.takes_any:
            rest = {name: self.kwargs.pop(name) for name in list(self.kwargs) if name not in call.names}
            if "args" in constructor.names or swift_rewards.is_reward_class(kind):
                given.setdefault("args", swift_rewards.Args(**spec.swift_args | rest))
            else:
                given |= rest
        if missing := [name for name in constructor.required if name not in given]:
            example = f'{{"{self.name}": {{"{missing[0]}": ...}}}}'
            raise UsageError(f"--reward {self.name} needs {missing[0]} to be built. Give --reward-kwargs '{example}'.")
        return kind(**given)

    def _detect_form(self, found: Any) -> str:
        """Return the form that the parameter names show.

        megarl's own is tried last, since the other trainers' functions may name a column `answer` or `response`.
        """
        names = self.parameters.names
        if {"solution_str", "solution_strs"} & set(names):
            return "verl"
        if {"prompts", "completion_ids", "environments"} & set(names):
            return "trl"
        if "completions" in names or (self.parameters.takes_any and not names):
            return "swift" if inspect.isclass(found) or swift_rewards.is_reward_class(type(found)) else "trl"
        if names[1:2] == ["ground_truth"]:
            return "verl"
        if ARGUMENTS.keys() & names:
            return "megarl"
        raise UsageError(
            f"--reward {self.name}({', '.join(names)}) has no parameter that megarl knows. Write it as "
            f"{self.name}(response, answer), with any of {', '.join(ARGUMENTS)}. For a function from TRL, verl or "
            "ms-swift, give --reward-form."
        )

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score] | Awaitable[list[Score]]:
        """Call the function once. Unless it is batched, `items` holds one sample."""
        call = self.form.build_call(items, context)
        keywords = self.parameters.accepted(call.keywords | self.kwargs)
        for name in self.parameters.names[: len(call.positional)]:
            keywords.pop(name, None)
        result = self.function(*call.positional, **keywords)

        async def when_done() -> list[Score]:
            return self._read(await result, call, len(items))

        return when_done() if inspect.isawaitable(result) else self._read(result, call, len(items))

    def _read(self, result: Any, call: RewardCall, count: int) -> list[Score]:
        scores = as_scores(result, count) if self.info.batched else [as_score(result)]
        for score, extras in zip(scores, call.logged, strict=False):
            score.extras |= finite_numbers(extras)
        return scores
