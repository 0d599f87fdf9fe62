"""Check a script's rollout requests, and give each the prompt that an episode needs."""

import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import xxhash

from megarl.data.messages import read_messages
from megarl.errors import UsageError
from megarl.rollout.episode_state import EpisodeConfig
from megarl.trajectories import Prompt, RolloutRequest


class CheckedRequests(NamedTuple):
    given: list[RolloutRequest]
    completed: list[RolloutRequest]
    digest: str  # equal on ranks that passed equal requests
    problems: list[str]


def checked_requests(
    requests: Iterable[RolloutRequest], tasks: Mapping[str, EpisodeConfig], vocab: int
) -> CheckedRequests:
    """It returns the first problem and never raises it, so that all ranks can raise together."""
    if not isinstance(requests, Iterable):
        return CheckedRequests([], [], "", [f"it takes a list of RolloutRequest, not a {type(requests).__name__}."])
    given = list(requests)
    completed = []
    digest = xxhash.xxh3_128()
    for number, request in enumerate(given):
        try:
            completed.append(one := _completed(request, tasks, vocab))
        except UsageError as error:
            return CheckedRequests(given, [], "", [f"request {number} {error}"])
        decisive = [one.prompt.ids, one.seed, one.max_new_tokens, one.environment_seed, one.prompt.columns, one.task]
        digest.update(json.dumps(decisive, skipkeys=True, default=lambda value: type(value).__name__).encode())
    return CheckedRequests(given, completed, digest.hexdigest(), [])


def _completed(request: Any, tasks: Mapping[str, EpisodeConfig], vocab: int) -> RolloutRequest:
    if not isinstance(request, RolloutRequest):
        raise UsageError(f"is a {type(request).__name__}. Give a megarl.RolloutRequest(prompt_ids=..., seed=...).")
    if not isinstance(request.task, str) or request.task not in tasks:
        known = f"Give one of {', '.join(tasks)}." if any(tasks) else "The settings list no tasks, so leave it out."
        raise UsageError(f"has the task {request.task!r:.40}. {known}")
    config = tasks[request.task]
    prompt = _prompt(request, config)
    if not prompt.ids or not 0 <= min(prompt.ids) <= max(prompt.ids) < vocab:
        raise UsageError(f"has no tokens, or one outside the vocabulary of {vocab}. Use generator.tokenizer.")
    if len(prompt.ids) > config.max_prompt_tokens:
        raise UsageError(
            f"has {len(prompt.ids)} tokens, above max_prompt_tokens {config.max_prompt_tokens}, for which memory was "
            "planned. Raise that setting."
        )
    limit = _whole_number(request, "max_new_tokens")
    if limit is not None and not 0 < limit <= config.max_new_tokens:
        raise UsageError(f"has max_new_tokens {limit}. Give 1 to {config.max_new_tokens}, or raise that setting.")
    seeds: dict[str, Any] = {name: _whole_number(request, name) for name in ("seed", "environment_seed")}
    return replace(request, data_row=prompt, max_new_tokens=limit, **seeds)


def _prompt(request: RolloutRequest, config: EpisodeConfig) -> Prompt:
    columns = dict(request.columns)
    if (request.prompt_ids is None) == (request.messages is None):
        raise UsageError("needs either prompt_ids or messages. Give one of them.")
    if request.messages is not None:
        template = config.chat_tokenizer.template
        content = template.with_system(read_messages("list of messages", request.messages))
        (ids,) = template.encode([content], [template.render(content, columns)])
        return Prompt(0, ids, content, columns=columns)
    if config.settings.makes_own_prompts:
        raise UsageError("has prompt_ids, but an environment or an agent builds on the prompt's text. Give messages.")
    try:
        return Prompt(0, [operator.index(token) for token in request.prompt_ids], columns=columns)  # type: ignore[union-attr]
    except TypeError:
        raise UsageError(
            "has prompt_ids that are not one flat list of whole numbers. For text, give messages."
        ) from None


def _whole_number(request: RolloutRequest, name: str) -> int | None:
    value = getattr(request, name)
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise UsageError(f"has the {name} {value!r:.40}. Give a whole number.") from None
