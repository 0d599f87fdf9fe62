"""Run the user's agent. Each of its requests continues an open sequence, or begins a new one."""

from dataclasses import dataclass
from typing import Any

from megarl import console
from megarl.data.messages import Message
from megarl.environments.endpoint.records import ChatRequest, Completion, Refusal
from megarl.environments.process_messages import EpisodeResult, MethodCall
from megarl.errors import UsageError
from megarl.rollout.episode_state import PIECE_CHARACTERS, Episode, EpisodeSteps, SequenceBuilder, answer
from megarl.trajectories import FinishReason
from megarl.workers.worker import CallError, TimedOut

# Past its limits an agent gets empty replies, so that it can end in its own way and give a reward. Then it gets errors.
MAX_EMPTY_REPLIES = 100
MAX_REFUSALS = 20  # in a row
_RESERVED = {"self", "content", "columns", "last", "following"}  # the parameters that a template's variables go beside


@dataclass
class _OpenSequence:
    sequence: SequenceBuilder
    request: ChatRequest  # the sequence's last, with the reply among its messages

    def is_continued_by(self, request: ChatRequest) -> bool:
        mine = self.request.messages
        new = request.messages[len(self.request.messages) :]
        if not new or any(message["role"] == "assistant" for message in new):
            return False
        same_setting = (request.tools, request.variables) == (self.request.tools, self.request.variables)
        return same_setting and all(_gist(a) == _gist(b) for a, b in zip(mine, request.messages, strict=False))


def _gist(message: Message) -> tuple[Any, ...]:
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]


def follow_agent(episode: Episode) -> EpisodeSteps[None]:
    process = episode.process()
    session = _Session(episode)
    try:
        yield from answer(process.send(process.reset_call))
        received = yield from answer(process.send(MethodCall("run_agent")))
        while not isinstance(received, EpisodeResult):
            reply = received if isinstance(received, Refusal) else (yield from session.complete(received))
            session.note(reply)
            received = yield from answer(process.send(reply, renews_timeout=not isinstance(reply, Refusal)))
        episode.add_reward(received.reward)
        episode.info.update(received.info)
    except CallError as error:
        cause = f"{error} (see --tool-timeout)" if isinstance(error, TimedOut) else str(error)
        if session.requests_past_the_end:
            episode.cut_off = f"it gave no reward after --max-new-tokens or --max-turns ran out: {cause}"
        elif session.refusals and session.refusal not in cause:
            episode.fail(f"{cause}\nIts last request was refused: {session.refusal}")
        else:
            episode.fail(cause)
    if not episode.sequences and session.refusals:
        episode.fail(f"all of its requests were refused. The last: {session.refusal}")
    elif not episode.sequences:
        episode.fail("the agent asked the model nothing. Have it use the base_url that it is given")
    process.end()


class _Session:
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.chat_tokenizer = episode.config.chat_tokenizer
        self.open: list[_OpenSequence] = []
        self.requests_past_the_end = 0
        self.calls = 0
        self.refusals = 0  # consecutive ones
        self.refusal = ""  # the last

    def note(self, reply: Completion | Refusal) -> None:
        """Logs a refusal. Raises `CallError` for an agent that keeps asking in vain."""
        if not isinstance(reply, Refusal):
            self.refusals = 0
            return
        if reply.text != self.refusal:
            line = f"Episode {self.episode.request.key.name}: a request was refused with {reply.status}: {reply.text}"
            print(console.printable(console.censored(line)), flush=True)
        self.refusals += 1
        self.refusal = reply.text
        if self.refusals >= MAX_REFUSALS:
            raise CallError(f"{self.refusals} of its requests in a row were refused. The last: {reply.text}")

    def complete(self, request: ChatRequest) -> EpisodeSteps[Completion | Refusal]:
        episode = self.episode
        try:
            current = None if self.requests_past_the_end or episode.is_out_of_turns else self._place(request)
        except UsageError as error:
            return Refusal(f"The conversation {error}")
        if current is None:
            self.requests_past_the_end += 1
            if self.requests_past_the_end > MAX_EMPTY_REPLIES:
                return Refusal("The episode has used up --max-new-tokens or --max-turns.")
            return Completion({"role": "assistant", "content": ""}, "length")
        before = current.sequence.ids
        turn = yield from episode.sample_turn(current.sequence, request.max_tokens, tuple(request.stop))
        reply = self._reply(before, request)
        episode.add_messages(current.sequence, [reply])
        current.request = request._replace(messages=[*request.messages, reply])
        reason = (
            "tool_calls"
            if "tool_calls" in reply and turn.finish_reason is FinishReason.STOPPED
            else turn.finish_reason.value
        )
        return Completion(reply, reason, len(before), len(turn.tokens))

    def _place(self, request: ChatRequest) -> _OpenSequence | None:
        """Returns the sequence that is ready for the model's turn, or None if there is no room for one."""
        episode = self.episode
        chat_tokenizer = self.chat_tokenizer
        columns = self.episode.request.prompt.columns
        variables = request.variables | {"tools": request.tools or None}
        if reserved := sorted(_RESERVED & variables.keys()):
            raise UsageError(f"sets {reserved[0]} in its chat_template_kwargs. Give that variable another name.")
        if request.tools:
            _ = chat_tokenizer.call_format  # its refusal comes before any token is sampled
        if continued := [one for one in self.open if one.is_continued_by(request)]:
            current = max(reversed(continued), key=lambda one: len(one.request.messages))
            new = request.messages[len(current.request.messages) :]
            ids = episode.between(current.sequence, new, variables)
            return current if ids is not None and episode.add_observation(current.sequence, ids, new) else None
        if self._is_far_too_long(request, variables):
            if not self.open:
                raise CallError(f"its prompt is far above --max-prompt-tokens {episode.config.max_prompt_tokens}")
            episode.finish_reason = FinishReason.TRUNCATED
            return None
        marked = [m if m["role"] == "assistant" else chat_tokenizer.as_text(m) for m in request.messages]
        ids = chat_tokenizer.prompt(marked, columns, **variables)
        if self.open and episode.room(len(ids)) < 1:
            episode.finish_reason = FinishReason.TRUNCATED
            return None
        if self.open:  # rewards see the messages since the model's last reply
            replies = [at for at, message in enumerate(request.messages) if message["role"] in ("assistant", "system")]
            episode.messages += request.messages[max(replies, default=-1) + 1 :]
        self.open.append(_OpenSequence(episode.begin_sequence(episode.with_prompt(ids, request.messages)), request))
        return self.open[-1]

    def _is_far_too_long(self, request: ChatRequest, variables: dict[str, Any]) -> bool:
        """Returns whether the request is far over the token limits, without tokenizing all of it.

        For megabytes, that would hold up every episode of the engine.
        """
        config = self.episode.config
        limit = config.max_prompt_tokens + config.max_new_tokens
        if request.size <= PIECE_CHARACTERS:
            return False
        if len(request.messages) > limit:
            return True
        text = self.chat_tokenizer.template.render(request.messages, self.episode.request.prompt.columns, **variables)
        return config.is_far_over(text, limit)

    def _reply(self, before: list[int], request: ChatRequest) -> Message:
        text = self.episode.reply()
        for stop in request.stop:  # as OpenAI does; the sequence keeps every token
            text = text.partition(stop)[0]
        words, calls = self.chat_tokenizer.read(before, text, request.tools)
        reply: Message = {"role": "assistant", "content": words}
        for call in calls:
            self.episode.count_call(call.name, request.tools, failed=bool(call.problem))
        if calls and not any(call.problem for call in calls):
            reply["tool_calls"] = [call.plain(number) for number, call in enumerate(calls, self.calls)]
            self.calls += len(calls)
        return reply
