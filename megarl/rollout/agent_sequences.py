"""Place an agent's request: it continues an open sequence, or begins a new one."""

from dataclasses import dataclass, replace
from typing import Any

from megarl.data.messages import Message
from megarl.environments.endpoint.records import ChatRequest
from megarl.errors import UsageError
from megarl.rollout.episode_state import PIECE_CHARACTERS, Episode, SequenceBuilder
from megarl.workers.worker import CallError

_RESERVED = {"self", "content", "columns", "last", "following"}  # the parameters that a template's variables go beside


@dataclass
class OpenSequence:
    sequence: SequenceBuilder
    request: ChatRequest  # the sequence's last
    gists: list[tuple[Any, ...]]  # of that request's messages, and of the reply
    ran_out: bool = False  # whether the last request that would have continued it found no room

    def add_reply(self, request: ChatRequest, reply: Message) -> None:
        self.request = request
        self.gists = _gists([*request.messages, reply])
        self.ran_out = False

    def is_repeated_by(self, gists: list[tuple[Any, ...]], request: ChatRequest) -> bool:
        """Whether a request begins with all of this sequence's conversation."""
        images = self.request.images
        return gists[: len(self.gists)] == self.gists and request.images[: len(images)] == images

    def has_setting_of(self, request: ChatRequest) -> bool:
        return (request.tools, request.variables) == (self.request.tools, self.request.variables)


def _gists(messages: list[Message]) -> list[tuple[Any, ...]]:
    """Returns what a client keeps of each message. A reply that the agent began and the model ended counts as one."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] == "assistant" and "tool_calls" not in merged[-1]:
            message = message | {"content": f"{merged.pop()['content']}{message['content']}"}
        merged.append(message)
    return [
        (one["role"], str(one["content"]).strip(), [call["function"] for call in one.get("tool_calls", ())])
        for one in merged
    ]


def _with_tool_names(new: list[Message], request: ChatRequest) -> list[Message]:
    """Gives each result the name of its tool, which some templates write. Clients send only the call's id."""
    calls = [call for message in request.messages for call in message.get("tool_calls", ())]
    if not calls:
        return new
    names = {call["id"]: call["function"]["name"] for call in calls}
    latest = calls[-1]["function"]["name"]
    return [{"name": names.get(m.get("tool_call_id"), latest)} | m if m["role"] == "tool" else m for m in new]


def template_variables(request: ChatRequest) -> dict[str, Any]:
    if reserved := sorted(_RESERVED & request.variables.keys()):
        raise UsageError(f"sets {reserved[0]} in its chat_template_kwargs. Give that variable another name.")
    return request.variables | {"tools": request.tools or None}


class AgentSequences:
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.chat_tokenizer = episode.config.chat_tokenizer
        self.open: list[OpenSequence] = []

    def place(self, request: ChatRequest, forced: int) -> OpenSequence | None:
        """Returns the sequence that is ready for so many forced tokens and the model's turn, or None without room.

        Raises `UsageError`, with nothing changed, for a conversation that cannot be shown to the model.
        """
        if request.images and not self.chat_tokenizer.template.image_processor:
            raise UsageError("has an image, and the model cannot be shown any.")
        replies = [at for at, message in enumerate(request.messages) if message["role"] == "assistant"]
        new = request.messages[max(replies, default=-1) + 1 :]
        gists = _gists(request.messages)
        repeated = [one for one in reversed(self.open) if one.is_repeated_by(gists, request)]
        for one in repeated:
            if new and len(one.gists) + len(new) == len(gists) and one.has_setting_of(request):
                one.ran_out = not self._continue(one, request, new, forced)
                return None if one.ran_out else one
        if any(one.ran_out for one in repeated):  # only a shorter conversation gets a new budget
            return None
        return self._begin(request, new, forced)

    def _continue(self, current: OpenSequence, request: ChatRequest, new: list[Message], forced: int) -> bool:
        sequence = current.sequence
        if (ids := self.episode.between(sequence, _with_tool_names(new, request), template_variables(request))) is None:
            return False
        ids, images = self.chat_tokenizer.template.with_images(ids, request.images[len(current.request.images) :])
        if len(ids) + forced >= self.episode.room(sequence):
            return False
        return self.episode.add_observation(sequence, ids, new, images)

    def _begin(self, request: ChatRequest, new: list[Message], forced: int) -> OpenSequence | None:
        episode = self.episode
        chat_tokenizer = self.chat_tokenizer
        row = episode.request.prompt
        if self._is_far_too_long(request):
            if not self.open:
                raise CallError(f"its prompt is far above --max-prompt-tokens {episode.config.max_prompt_tokens}")
            return None
        marked = [m if m["role"] == "assistant" else chat_tokenizer.as_text(m) for m in request.messages]
        ids = chat_tokenizer.prompt(marked, row.columns, **template_variables(request))
        ids, images = chat_tokenizer.template.with_images(ids, request.images)
        prompt = replace(row, ids=ids, content=request.messages, images=images)
        if self.open:
            if episode.room(SequenceBuilder(prompt, ids)) <= forced:
                return None
            # Rewards see the messages since the model's last reply.
            systems = [at for at, message in enumerate(new) if message["role"] == "system"]
            episode.messages += new[max(systems, default=-1) + 1 :]
        elif forced >= episode.room(SequenceBuilder(row, [])):
            raise CallError(f"its tool_choice forces {forced} tokens, which leaves none of --max-new-tokens to sample")
        self.open.append(OpenSequence(episode.begin_sequence(prompt), request, []))
        return self.open[-1]

    def _is_far_too_long(self, request: ChatRequest) -> bool:
        """Returns whether the request is far over the token limits, without tokenizing all of it.

        For megabytes, that would hold up every episode of the engine.
        """
        config = self.episode.config
        limit = config.max_prompt_tokens + config.max_new_tokens
        if request.size <= PIECE_CHARACTERS:
            return False
        if len(request.messages) > limit:
            return True
        columns = self.episode.request.prompt.columns
        text = self.chat_tokenizer.template.render(request.messages, columns, **template_variables(request))
        return config.is_far_over(text, limit)
