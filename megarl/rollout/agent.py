"""Run the user's agent, and answer each of its requests with a turn of the model."""

from megarl import console
from megarl.data.messages import Message
from megarl.environments.endpoint.records import ChatRequest, Completion, Refusal
from megarl.environments.process_messages import EpisodeResult, MethodCall
from megarl.errors import UsageError
from megarl.families.tool_call_parsers import Call
from megarl.rollout.agent_row import image_columns
from megarl.rollout.agent_sequences import AgentSequences, template_variables
from megarl.rollout.episode_state import MALFORMED, Episode, EpisodeSteps, answer
from megarl.rollout.forced_calls import call_opening
from megarl.trajectories import FinishReason
from megarl.workers.worker import CallError, TimedOut

# Past its limits an agent gets empty replies, so that it can end in its own way and give a reward. Then it gets errors.
MAX_EMPTY_REPLIES = 100
MAX_REFUSALS = 20  # in a row
MAX_WARNINGS = 20
LIMITS = "--max-new-tokens, --max-episode-tokens or --max-turns"
UNREADABLE = "INVALID_JSON"  # the one argument of a forced call that cannot be read; it holds the call's text


def follow_agent(episode: Episode) -> EpisodeSteps[None]:
    try:
        process = episode.process(**image_columns(episode.request.prompt))
    except UsageError as error:
        return episode.fail(f"its row {error}")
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
        if session.ran_out:
            episode.cut_off = f"it gave no reward after {LIMITS} ran out: {cause}"
        elif session.refusal and session.refusal not in cause:
            episode.fail(f"{cause}\nIts last request was refused: {session.refusal}")
        else:
            episode.fail(cause)
    if not episode.sequences and session.refusal:
        episode.fail(f"all of its requests were refused. The last: {session.refusal}")
    elif not episode.sequences:
        episode.fail("the agent asked the model nothing. Have it use the base_url that it is given")
    return process.end()


class _Session:
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.chat_tokenizer = episode.config.chat_tokenizer
        self.sequences = AgentSequences(episode)
        self.ran_out = False  # whether one of the run's limits cut the last reply short, or left it empty
        self.empty_replies = 0  # consecutive ones
        self.calls = 0
        self.refusals = 0  # consecutive ones
        self.refusal = ""  # the last, if no reply has followed it
        self.logged = ""

    def note(self, reply: Completion | Refusal) -> None:
        """Logs a refusal. Raises `CallError` for an agent that keeps asking in vain."""
        if not isinstance(reply, Refusal):
            self.refusals = 0
            self.refusal = ""
            return
        if reply.text != self.logged:
            line = f"Episode {self.episode.request.key.name}: a request was refused with {reply.status}: {reply.text}"
            print(console.printable(console.censored(line)), flush=True)
        self.refusal = reply.text
        self.logged = reply.text
        if reply.status != 401:  # one without the key may come from anyone, who must not be able to end the episode
            self.refusals += 1
        if self.refusals >= MAX_REFUSALS:
            raise CallError(f"{self.refusals} of its requests in a row were refused. The last: {reply.text}")

    def complete(self, request: ChatRequest) -> EpisodeSteps[Completion | Refusal]:
        episode = self.episode
        self._warn_once(request.warnings)
        if episode.is_out_of_turns:
            return self._empty_reply()
        try:
            forced = self._forced(request)
            current = self.sequences.place(request, len(forced))
        except UsageError as error:
            return Refusal(f"The conversation {error}")
        if current is None:
            episode.finish_reason = FinishReason.TRUNCATED
            return self._empty_reply()
        before = current.sequence.ids
        turn = yield from episode.sample_turn(current.sequence, request.max_tokens, tuple(request.stop), forced)
        is_truncated = turn.finish_reason is FinishReason.TRUNCATED
        self.ran_out = is_truncated and not episode.room(current.sequence)
        self.empty_replies = 0
        text, stop_text = _until_stop(episode.reply(), request.stop, len(self.chat_tokenizer.decode(forced)))
        reply = self._reply(before, text, request)
        episode.add_messages(current.sequence, [reply])
        current.add_reply(request, reply)
        pairs = zip(turn.tokens.ids.tolist(), turn.tokens.logprobs.tolist(), strict=True)
        logprobs = [(self.chat_tokenizer.decode([token]), value) for token, value in pairs if request.wants_logprobs]
        return Completion(reply, is_truncated, len(before) + len(forced), len(turn.tokens), stop_text, tuple(logprobs))

    def _warn_once(self, warnings: dict[str, str]) -> None:
        said = self.episode.config.warned_of
        for subject, text in warnings.items():
            if subject not in said and len(said) < MAX_WARNINGS:
                said.add(subject)
                console.warn(text)

    def _empty_reply(self) -> Completion | Refusal:
        self.ran_out = True
        self.empty_replies += 1
        if self.empty_replies > MAX_EMPTY_REPLIES:
            return Refusal(f"The episode has used up {LIMITS}.")
        return Completion({"role": "assistant", "content": ""}, is_truncated=True)

    def _forced(self, request: ChatRequest) -> list[int]:
        """Returns the ids with which the reply must begin."""
        if request.tools:
            _ = self.chat_tokenizer.call_format  # its refusal comes before any token is sampled
        if not request.tool_choice.required:
            return []
        columns = self.episode.request.prompt.columns
        after_result = request.messages[-1]["role"] == "tool"
        return call_opening(
            self.chat_tokenizer, _callable_names(request), columns, template_variables(request), after_result
        )

    def _reply(self, before: list[int], text: str, request: ChatRequest) -> Message:
        choice = request.tool_choice
        tools = request.tools if choice.allowed else []
        text, reply, calls = self.chat_tokenizer.reply(before, self.episode.last_turn_ids, text, tools)
        calls = calls if choice.parallel else calls[:1]
        if choice.required and (not calls or choice.name not in ("", calls[0].name)):
            calls = [Call("", {}, "The reply is not the call that was forced.")]
        for call in calls:
            self.episode.count_call("" if call.problem else call.name, request.tools, failed=bool(call.problem))
        if any(call.problem for call in calls):
            if not choice.required:
                return reply | {"content": text}
            names = _callable_names(request)
            calls = [Call(names[0] if len(names) == 1 else MALFORMED, {UNREADABLE: text})]
            reply["content"] = ""
        if calls:
            reply["tool_calls"] = [call.plain(number) for number, call in enumerate(calls, self.calls)]
            self.calls += len(calls)
        return reply


def _callable_names(request: ChatRequest) -> list[str]:
    if request.tool_choice.name:
        return [request.tool_choice.name]
    return [tool["function"]["name"] for tool in request.tools]


def _until_stop(text: str, stops: list[str], start: int) -> tuple[str, str | None]:
    """Returns the text before the first stop text from `start` on, and that. The sequence keeps every token."""
    found = [(at, stop) for stop in stops if (at := text.find(stop, start)) >= 0]
    at, stop = min(found) if found else (len(text), None)
    return text[:at], stop
