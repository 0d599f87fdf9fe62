"""The multi-turn loop: generate a reply, add its tool calls' results or the environment's answer, and repeat."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from megarl.data.chat_template import Content
from megarl.data.messages import Message
from megarl.environments.process_messages import EpisodeResult, MethodCall, Observation, ObservedMessage, ResetResult
from megarl.environments.process_pool import EnvironmentProcess
from megarl.errors import UsageError
from megarl.families.tool_call_parsers import Call
from megarl.rollout.episode_state import Episode, EpisodeSteps, SequenceBuilder, answer
from megarl.rollout.observed_images import without_refused_images
from megarl.trajectories import FinishReason, Prompt
from megarl.workers.worker import CallError


def respond(episode: Episode) -> EpisodeSteps[None]:
    """Generates a single reply, which is the whole of an episode without tools or an environment."""
    yield from episode.sample_turn(episode.begin_sequence(episode.request.prompt))


def converse(episode: Episode) -> EpisodeSteps[None]:
    process = episode.process()
    has_environment = bool(episode.config.settings.environment)
    try:
        opening: ResetResult = (
            (yield from answer(process.send(process.reset_call))) if has_environment else ResetResult("", False)
        )
        sequence = _first_sequence(episode, opening)
        while (observed := (yield from _take_turn(episode, sequence, process, opening.has_step))) is not None:
            following = [message.header | {"content": _content(message)} for message in observed]
            if (ids := episode.between(sequence, following, {})) is None:
                break
            sources = [content for message in observed for _, content in message.images]
            ids, images = episode.config.chat_tokenizer.template.with_images(ids, sources)
            if not episode.add_observation(sequence, ids, following, images):
                break
        if opening.has_step and not episode.has_stepped:  # the sum over no steps, since having none would be no reward
            episode.add_reward(0.0)
        if has_environment:
            order = MethodCall("finish", (episode.config.copies_environments,))
            ending: EpisodeResult = yield from answer(process.send(order))
            episode.add_reward(ending.reward)
            episode.info.update(ending.info)
            episode.environment = ending.environment
    except CallError as error:
        episode.fail(str(error))
    except UsageError as error:
        episode.fail(f"its conversation {error}")
    if has_environment:
        yield process.close()
    process.end()


def _content(seen: ObservedMessage | ResetResult) -> str | list[dict[str, Any]]:
    if not seen.images:
        return seen.text
    parts: list[dict[str, Any]] = []
    for start, stop in pairwise([0, *(at for at, _ in seen.images), None]):
        parts += [{"type": "text", "text": seen.text[start:stop]}, {"type": "image"}]
    return [part for part in parts[:-1] if part.get("text") != ""]


def _first_sequence(episode: Episode, opening: ResetResult) -> SequenceBuilder:
    prompt = episode.request.prompt
    teacher = prompt.teacher and _with_opening(episode, prompt.teacher, opening)
    return episode.begin_sequence(replace(_with_opening(episode, prompt, opening), teacher=teacher))


def _with_opening(episode: Episode, prompt: Prompt, opening: ResetResult) -> Prompt:
    """Returns the row's prompt, or the teacher's, with what `reset` adds to it."""
    chat_tokenizer = episode.config.chat_tokenizer
    messages = [message.header | {"content": _content(message)} for message in opening.messages]
    added: Any = messages or _content(opening)
    if added:
        if episode.config.is_far_over(str(added), limit := episode.config.max_prompt_tokens):
            raise CallError(f"its prompt is far above --max-prompt-tokens {limit}")
        row_prompt = episode.request.prompt.content
        system = chat_tokenizer.template.system
        extend = partial(_with_messages, row_prompt=row_prompt, default_system=system) if messages else _extended
        ids = chat_tokenizer.prompt(extend(prompt.content, added, chat_tokenizer.as_text), prompt.columns)
        shown = [*opening.images, *(image for message in opening.messages for image in message.images)]
        sources = [*(image.source for image in prompt.images), *(content for _, content in shown)]
        ids, images = chat_tokenizer.template.with_images(ids, sources)
        prompt = replace(prompt, ids=ids, content=extend(prompt.content, added, copy), images=images)
    return prompt


def _with_messages(
    content: Content, added: list[Message], mark: Callable[[Any], Any], row_prompt: Content, default_system: str
) -> Content:
    """Returns a prompt followed by the messages from `reset`, less any that repeat the data row's prompt.

    `mark` is applied to the messages. A system message among them goes first: after the prompt's own, or in place
    of --system-prompt.
    """
    system, asked = _split_prompt(content)
    row_system, row_asked = _split_prompt(row_prompt)
    new_system, new = _split_system(added)
    if new[: len(row_asked)] == row_asked:
        new = new[len(row_asked) :]
    if new_system and new_system not in (system, row_system):
        if system and system[0]["content"] not in ("", default_system):
            system = _extended(_extended(system, "\n\n", mark), new_system[0]["content"], mark)
        else:
            system = mark(new_system)
    return [*system, *asked, *mark(new)]


def _split_prompt(content: Content) -> tuple[list[Message], list[Message]]:
    """Returns a prompt's system message, if any, and its others, without an empty one of the user's."""
    system, asked = _split_system([{"role": "user", "content": content}] if isinstance(content, str) else content)
    return system, [message for message in asked if message["role"] != "user" or message["content"]]


def _split_system(chat: list[Message]) -> tuple[list[Message], list[Message]]:
    count = int(chat[0]["role"] == "system")
    return chat[:count], chat[count:]


def _extended(content: Any, added: Any, mark: Callable[[Any], Any]) -> Any:
    """Returns the prompt, with more content in its last message."""
    added = mark(added)
    if isinstance(content, str) and isinstance(added, str):
        return content + added
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    both = [messages[-1]["content"], added]
    if not all(isinstance(one, str) for one in both):
        both = [[{"type": "text", "text": one}] * bool(one) if isinstance(one, str) else one for one in both]
    return [*messages[:-1], messages[-1] | {"content": both[0] + both[1]}]


def _take_turn(
    episode: Episode, sequence: SequenceBuilder, process: EnvironmentProcess, has_step: bool
) -> EpisodeSteps[list[ObservedMessage] | None]:
    """Returns what the model reads next, or None at the end."""
    chat_tokenizer = episode.config.chat_tokenizer
    before = sequence.ids
    tools = chat_tokenizer.template.tools_for(sequence.prompt.columns)
    turn = yield from episode.sample_turn(sequence)
    text, reply, calls = chat_tokenizer.reply(before, episode.last_turn_ids, episode.reply(), tools)
    first = sum(message["role"] == "tool" for message in sequence.messages)
    if calls and not any(call.problem for call in calls):
        reply["tool_calls"] = [call.plain(number) for number, call in enumerate(calls, first)]
    episode.add_messages(sequence, [reply])
    is_last = turn.finish_reason is FinishReason.TRUNCATED or episode.is_out_of_turns
    if calls and not is_last:
        results = []
        for number, call in enumerate(calls, first):
            result = yield from _run(episode, process, call, tools)
            name = call.name or "tool"
            call_id = call.plain(number)["id"]
            header = {"role": "tool", "name": name, "tool_call_id": call_id}
            results.append(ObservedMessage(header, result.text, result.images))
        return results
    for call in calls:  # they are not run, since nobody would read the results
        if call.problem:
            episode.count_call("", tools, failed=True)
    if has_step:
        step: Observation = yield from answer(process.send(MethodCall("step", (text,))))
        episode.has_stepped = True
        episode.add_reward(step.reward)
        episode.info.update(step.info)
        sequence.reward_last_token(step.reward or 0.0)
        if not step.done and not is_last:
            messages = step.messages or [ObservedMessage({"role": "user"}, step.text, step.images)]
            return [without_refused_images(message, chat_tokenizer.template.image_processor) for message in messages]
    return None


def _run(episode: Episode, process: EnvironmentProcess, call: Call, tools: list[Any]) -> EpisodeSteps[Observation]:
    result = Observation(str({"error": call.problem}), failed=True)
    try:
        if call.problem:
            return result
        if episode.config.settings.environment:
            result = yield from answer(process.send(MethodCall("call", (call.name, call.arguments))))
        else:
            result = yield from answer(process.call_stateless_tool(call.name, call.arguments))
        shown = without_refused_images(result, episode.config.chat_tokenizer.template.image_processor)
        result = shown._replace(failed=result.failed or len(shown.images) < len(result.images))
    except CallError as error:
        raise CallError(f"the tool {call.name[:80]} ended its episode: {error}") from None
    finally:
        episode.count_call("" if call.problem else call.name, tools, result.failed)
    if result.reward is not None:
        episode.tool_rewards.append(result.reward)
    return result
