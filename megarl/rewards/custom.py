"""The user's own reward code, called as TRL, verl or ms-swift would call it."""

import inspect
import pickle
from collections.abc import Awaitable, Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from megarl import images
from megarl.errors import UsageError, suggest
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.return_values import as_score, as_scores, finite_numbers
from megarl.workers import peers, user_code

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH_ARGUMENTS = tuple(f"{name}s" for name in _VERL_ARGUMENTS)
_BATCH_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    *("messages", "response_token_ids", "finish_reason", "environments", "images", "image"),
)
_ANSWER_NAMES = ("answer", "solution", "ground_truth")

Scores = list[Score] | Awaitable[list[Score]]


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if self.takes_any or name in self.names}


class RunArguments(SimpleNamespace):
    """The `args` of an ms-swift class."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args has no {name}. Give it in --reward-kwargs, under this reward's name.")


class CustomReward:
    def __init__(self, spec: RewardSpec) -> None:
        found = (
            user_code.load_object(spec.target, "--reward", "compute_score")
            if isinstance(spec.target, str)
            else spec.target
        )
        self.name, self.kwargs = spec.name, dict(spec.kwargs)
        self.function: Any = self._instance(found, spec) if inspect.isclass(found) else found
        if not callable(self.function):
            raise UsageError(f"--reward {spec.target} is not a function, a class or a callable object.")
        self.parameters = Parameters(self.function)
        if unknown := sorted(self.kwargs.keys() - self.parameters.accepted(self.kwargs)):
            near = suggest(unknown[0], self.parameters.names) or " Remove it."
            raise UsageError(f"--reward-kwargs gives {self.name} the argument {unknown[0]}, which it lacks.{near}")
        self.form = self._guess(found) if spec.form == "auto" else spec.form
        names = self.parameters.names
        self.is_verl_batch = self.form == "verl" and "solution_strs" in names
        # ms-swift passes the texts by position, and so do verl's own scorers, whatever the parameter is called.
        self.text_comes_first = self.form == "swift" or (
            self.form == "verl" and bool(names) and names[0] not in (*_VERL_ARGUMENTS, *_VERL_BATCH_ARGUMENTS)
        )
        self.description = self._describe()

    def _instance(self, kind: type, spec: RewardSpec) -> Any:
        """Of --reward-kwargs, the constructor gets what it names, and `args` what the call does not name."""
        constructor, call = Parameters(kind), Parameters(kind.__call__)
        given = {name: self.kwargs.pop(name) for name in constructor.names if name in self.kwargs}
        if "args" in constructor.names or constructor.takes_any:
            rest = {name: self.kwargs.pop(name) for name in list(self.kwargs) if name not in call.names}
            if "args" in constructor.names or _is_swifts(kind):
                given.setdefault("args", RunArguments(**spec.run_arguments | rest))
            else:
                given |= rest
        if missing := [name for name in constructor.required if name not in given]:
            example = f'{{"{self.name}": {{"{missing[0]}": ...}}}}'
            raise UsageError(f"--reward {self.name} needs {missing[0]} to be built. Give --reward-kwargs '{example}'.")
        return kind(**given)

    def _guess(self, found: Any) -> str:
        names = self.parameters.names
        if {"solution_str", "solution_strs"} & set(names):
            return "verl"
        if {"prompts", "completion_ids", "environments"} & set(names):
            return "trl"
        if "completions" in names or (self.parameters.takes_any and not names):
            return "swift" if inspect.isclass(found) or _is_swifts(type(found)) else "trl"
        if names[1:2] == ["ground_truth"]:
            return "verl"
        raise UsageError(
            f"--reward {self.name}({', '.join(names)}) takes neither completions, as in TRL and ms-swift, nor "
            "solution_str, as in verl. Rename its parameters, or give --reward-form."
        )

    def _describe(self) -> RewardInfo:
        parameters = self.parameters
        by_position = parameters.names[:1] if self.text_comes_first else []
        required = [name for name in parameters.required if name not in self.kwargs and name not in by_position]
        if self.form == "verl":
            offered = (*(_VERL_BATCH_ARGUMENTS if self.is_verl_batch else _VERL_ARGUMENTS), "images")
            if unknown := [name for name in required if name not in offered]:
                raise UsageError(
                    f"--reward {self.name} requires {unknown[0]}, but gets only {', '.join(offered)}. "
                    "Give the others with --reward-kwargs."
                )
            waits = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
            needs_answer = bool({"ground_truth", "ground_truths"} & set(required))
            return RewardInfo(self.name, self.is_verl_batch, needs_answer, concurrent=waits, is_custom=True)
        columns = tuple(name for name in required if name not in _BATCH_ARGUMENTS + _ANSWER_NAMES)
        needs_ids = parameters.takes_any or bool({"completion_ids", "response_token_ids"} & set(parameters.names))
        needs_environments = self.form == "trl" and (parameters.takes_any or "environments" in parameters.names)
        needs_answer = bool(set(required) & set(_ANSWER_NAMES))
        return RewardInfo(self.name, True, needs_answer, columns, needs_ids, needs_environments, is_custom=True)

    def score(self, items: list[RewardInput], context: RewardContext) -> Scores:
        """A reward that is not batched is given one item at a time."""
        if self.form != "verl":
            return self._score_as_trl_or_swift(items, context)
        rows = [(item.source, item.text, item.answer, _extra_info(item)) for item in items]
        if self.is_verl_batch:
            columns = dict(zip(_VERL_BATCH_ARGUMENTS, map(list, zip(*rows, strict=True)), strict=True))
            columns |= self._images(items)
            return self._call(columns, columns["solution_strs"], lambda values: as_scores(values, len(items)))
        arguments = dict(zip(_VERL_ARGUMENTS, *rows, strict=True))
        arguments |= {name: values[0] for name, values in self._images(items).items()}
        return self._call(arguments, items[0].text, lambda one: [as_score(one)])

    def _images(self, items: list[RewardInput]) -> dict[str, list[Any]]:
        """Decoded only for a function that names them: `images` is a list for each sample, and `image` its first."""
        names = {"images", "image"} & set(self.parameters.names)
        if not any(item.images for item in items):  # such a column may then be a prompt or an answer
            names -= {name for item in items for name in names if item.columns.get(name)}
        if not names:
            return {}
        decode = cache(images.decode)
        decoded = [[decode(source) for source in item.images] for item in items]
        return {name: decoded if name == "images" else [next(iter(own), None) for own in decoded] for name in names}

    def _score_as_trl_or_swift(self, items: list[RewardInput], context: RewardContext) -> Scores:
        logged: list[dict[str, Any]] = [{} for _ in items]

        def log_extra(name: str, values: Any) -> None:
            for extras, value in zip(logged, values, strict=False):
                extras[name] = value

        def with_logged(values: Any) -> list[Score]:
            scores = as_scores(values, len(items))
            for score, extras in zip(scores, logged, strict=True):
                score.extras |= finite_numbers(extras)
            return scores

        arguments: dict[str, Any] = {
            name: [item.answer for item in items] for name in _ANSWER_NAMES if name in self.parameters.names
        }
        arguments |= {name: [item.columns.get(name) for item in items] for name in context.columns if name != "prompt"}
        arguments |= self._images(items)
        arguments["trainer_state"] = SimpleNamespace(
            global_step=context.step, max_steps=context.total_steps, epoch=context.epoch
        )
        if self.form == "swift":
            arguments["messages"] = [item.chat + item.replies for item in items]
            arguments["response_token_ids"] = [item.ids for item in items]
            arguments["finish_reason"] = ["stop" if item.stopped else "length" for item in items]
        else:
            arguments["prompts"] = [item.prompt for item in items]
            arguments["completions"] = [item.text if isinstance(item.prompt, str) else item.replies for item in items]
            arguments["completion_ids"] = [item.ids for item in items]
            arguments["log_metric"] = lambda name, value: log_extra(name, [value] * len(items))
            arguments["log_extra"] = log_extra
            if self.description.needs_environments and any(item.environment for item in items):
                peers.offer_names()
                arguments["environments"] = [pickle.loads(item.environment) for item in items]
        texts = [item.response if item.messages else item.text for item in items]
        return self._call(arguments, texts, with_logged)

    def _call(self, arguments: dict[str, Any], text: Any, read: Callable[[Any], list[Score]]) -> Scores:
        arguments = self.parameters.accepted(arguments | self.kwargs)
        if self.text_comes_first:
            for name in self.parameters.names[:1]:
                arguments.pop(name, None)
            result = self.function(text, **arguments)
        else:
            result = self.function(**arguments)

        async def later() -> list[Score]:
            return read(await result)

        return later() if inspect.isawaitable(result) else read(result)


def _is_swifts(kind: type) -> bool:
    return any(base.__name__.endswith("ORM") for base in kind.__mro__)


def _extra_info(item: RewardInput) -> dict[str, Any]:
    given = item.columns.get("extra_info") or {}
    if not item.messages or not isinstance(given, dict):
        return given
    # verl counts the prompt, each reply and each round of observations.
    turns = 2 * sum(message["role"] == "assistant" for message in item.messages)
    return given | {"num_turns": turns, "tool_rewards": item.tool_rewards}
