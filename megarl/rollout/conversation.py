"""An episode that the trainer leads: a reply, then the results of its calls or the environment's answer, and again."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from megarl.data.messages import Message
from megarl.data.template import Content
from megarl.environments.exchange import Ending, Observation, Opening, Order
from megarl.environments.host import Process
from megarl.errors import UsageError
from megarl.families.call_formats import Call
from megarl.rollout.episode import Episode, Play, Row, answer
from megarl.samples import Status
from megarl.workers.worker import CallError


def respond(episode: Episode) -> Play[None]:
    """The simplest episode."""
    yield from episode.draw(episode.begin_row(episode.sample.prompt))


def converse(episode: Episode) -> Play[None]:
    process, has_environment = episode.process(), bool(episode.rules.settings.environment)
    try:
        opening: Opening = (yield from answer(process.send(process.opening))) if has_environment else Opening("", False)
        row = _first_row(episode, opening)
        while (observed := (yield from _take_turn(episode, row, process, opening.has_step))) is not None:
            following, dialogue = (
                [header | {"content": _content(seen)} for header, seen in observed],
                episode.rules.dialogue,
            )
            sources = [content for _, seen in observed for _, content in seen.pictures]
            ids, pictures = dialogue.template.with_pictures(
                dialogue.between(row.ids[-1], following, row.prompt.columns), sources
            )
            if not episode.show(row, ids, following, pictures):
                break
        if has_environment:
            order = Order("finish", (episode.rules.copies_environments,))
            ending: Ending = yield from answer(process.send(order))
            episode.earn(ending.reward)
            episode.transcript.environment = ending.environment
    except CallError as error:
        episode.fail(str(error))
    except UsageError as error:
        episode.fail(f"its conversation {error}")
    if has_environment and process.fork:
        with suppress(CallError):  # the episode is whole, and its process is killed in any case
            yield process.send(Order("close"))
    process.end()


def _content(seen: Observation | Opening) -> str | list[dict[str, Any]]:
    if not seen.pictures:
        return seen.text
    parts: list[dict[str, Any]] = []
    for start, stop in pairwise([0, *(at for at, _ in seen.pictures), None]):
        parts += [{"type": "text", "text": seen.text[start:stop]}, {"type": "image"}]
    return [part for part in parts[:-1] if part.get("text") != ""]


def _first_row(episode: Episode, opening: Opening) -> Row:
    prompt, dialogue = episode.sample.prompt, episode.rules.dialogue
    if added := _content(opening):
        ids = dialogue.prompt(_extended(prompt.content, dialogue.as_text(added)), prompt.columns)
        sources = [*(picture.source for picture in prompt.pictures), *(content for _, content in opening.pictures)]
        ids, pictures = dialogue.template.with_pictures(ids, sources)
        prompt = replace(episode.with_prompt(ids, _extended(prompt.content, added)), pictures=pictures)
    return episode.begin_row(prompt)


def _extended(content: Content, added: Any) -> Content:
    if isinstance(content, str) and isinstance(added, str):
        return content + added
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    both = [messages[-1]["content"], added]
    if not all(isinstance(one, str) for one in both):
        both = [[{"type": "text", "text": one}] * bool(one) if isinstance(one, str) else one for one in both]
    return [*messages[:-1], messages[-1] | {"content": both[0] + both[1]}]


def _take_turn(
    episode: Episode, row: Row, process: Process, has_step: bool
) -> Play[list[tuple[Message, Observation]] | None]:
    """Returns what the model reads next, each with the rest of its message, or None at the end."""
    dialogue, before = episode.rules.dialogue, row.ids
    tools = dialogue.template.tools_for(row.prompt.columns)
    drawn = yield from episode.draw(row)
    text = dialogue.text_of(episode.transcript.last_turn)
    words, calls = dialogue.read(before, text, tools)
    reply: Message = {"role": "assistant", "content": words}
    first = sum(message["role"] == "tool" for message in row.messages)
    if calls and not any(call.problem for call in calls):
        reply["tool_calls"] = [call.plain(number) for number, call in enumerate(calls, first)]
    episode.note(row, [reply])
    is_last = drawn.status is Status.TRUNCATED or episode.is_out_of_turns
    if calls and is_last:  # nobody would read the results
        for call in calls:
            if call.problem:
                episode.count("", tools, failed=True)
    elif calls:
        results = []
        for number, call in enumerate(calls, first):
            result = yield from _run(episode, process, call, tools)
            name, call_id = call.name or "tool", call.plain(number)["id"]
            results.append(({"role": "tool", "name": name, "tool_call_id": call_id}, result))
        return results
    elif has_step:
        step: Observation = yield from answer(process.send(Order("step", (text,))))
        episode.earn(step.reward)
        drawn.tokens.rewards[-1] = step.reward or 0.0
        if not step.done and not is_last:
            return [({"role": "user"}, step)]
    return None


def _run(episode: Episode, process: Process, call: Call, tools: list[Any]) -> Play[Observation]:
    result = Observation(str({"error": call.problem}), failed=True)
    try:
        if call.problem:
            return result
        if episode.rules.settings.environment:
            result = yield from answer(process.send(Order("call", (call.name, call.arguments))))
        else:
            result = yield from answer(process.call_alone(call.name, call.arguments))
    except CallError as error:
        raise CallError(f"the tool {call.name[:80]} ended its episode: {error}") from None
    finally:
        episode.count(call.name, tools, result.failed)
    if result.reward is not None:
        episode.transcript.tool_rewards.append(result.reward)
    return result
