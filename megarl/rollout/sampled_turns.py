"""What has been sampled for an episode, turn by turn. It is all that a checkpoint needs of one that is under way.

A restored episode is run again from its start, with these turns in place of the engine's for as long as their
prompts come out the same.
"""

from array import array
from base64 import b64decode, b64encode
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megarl.checkpoint.checksums import checksum
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.rollout.engine import EngineOutput
from megarl.rollout.episode_state import TurnRequest
from megarl.trajectories import FinishReason, Tokens


@dataclass(frozen=True, eq=False)
class TurnRecord:
    prompt_checksum: str
    tokens: Tokens
    finish_reason: FinishReason = FinishReason.RUNNING
    routes: np.ndarray | None = None  # from the position that its turn asked for

    def routes_from(self, turn: TurnRequest) -> int | None:
        if turn.routes_from is None or self.routes is None:
            return turn.routes_from
        return turn.routes_from + len(self.routes)

    def extended(
        self, output: EngineOutput, version: int, turn: TurnRequest, chat_tokenizer: MultiTurnTokenizer
    ) -> "TurnRecord":
        """Returns the turn with the engine's new tokens."""
        routes = self.routes
        if turn.routes_from is not None and output.routes is not None:
            routes = output.routes if routes is None else np.concatenate([routes, output.routes])
        begun = len(self.tokens)
        more = Tokens.sampled(output.ids, output.logprobs, version)
        tokens = Tokens.concatenate([self.tokens, more]) if begun else more
        if begun and turn.stop:
            # The engine looks for a stop text only in what it sampled this time, and one may have begun before.
            reach = max(len(text.encode()) for text in turn.stop)
            ids = tokens.ids[max(0, begun - reach) : begun].tolist()
            for count, token in enumerate(output.ids[:reach], begun + 1):
                ids.append(token)
                if any(text in chat_tokenizer.decode(ids) for text in turn.stop):
                    return TurnRecord(self.prompt_checksum, tokens.first(count), FinishReason.STOPPED, routes)
        return TurnRecord(self.prompt_checksum, tokens, output.finish_reason, routes)

    def to_json(self) -> dict[str, Any]:
        columns = {name: getattr(self.tokens, name).tolist() for name in ("ids", "logprobs", "versions")}
        if self.routes is not None:
            columns["routes"] = {"shape": list(self.routes.shape), "int16": b64encode(self.routes.tobytes()).decode()}
        return {"prompt": self.prompt_checksum, "status": self.finish_reason.value} | columns

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TurnRecord":
        tokens = replace(
            Tokens.sampled(stored["ids"], stored["logprobs"]), versions=np.array(stored["versions"], np.int32)
        )
        routes = None
        if packed := stored.get("routes"):
            routes = np.frombuffer(b64decode(packed["int16"]), np.int16).reshape(packed["shape"])
        return cls(stored["prompt"], tokens, FinishReason(stored["status"]), routes)


History = list[TurnRecord]


def recorded_turn(history: History, number: int, turn: TurnRequest) -> TurnRecord:
    """Returns the turn of that number as far as it was sampled. One that no longer suits is begun anew."""
    prompt = checksum(array("i", turn.prompt_ids).tobytes() + "".join(image.key for image in turn.images).encode())
    known = history[number] if number < len(history) else None
    # One that no longer fits was sampled under other limits.
    if (
        not known
        or known.prompt_checksum != prompt
        or len(known.tokens) + (known.finish_reason is FinishReason.RUNNING) > turn.max_tokens
    ):
        history[number:] = [TurnRecord(prompt, Tokens.observed([]))]
    return history[number]
