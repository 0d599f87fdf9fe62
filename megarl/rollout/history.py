"""What has been drawn for an episode, turn by turn. It is all that a checkpoint needs of one that is under way.

A restored episode is played again from its start, with these turns in place of the engine's for as long as their
prompts come out the same.
"""

from array import array
from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megarl.checkpoint.checksums import checksum
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.rollout.engine import Reply
from megarl.rollout.episode import Turn
from megarl.samples import Status, Tokens


@dataclass
class PastTurn:
    prompt: str  # a checksum
    tokens: Tokens
    status: Status = Status.RUNNING
    routes: torch.Tensor | None = None  # from the position that its turn asked for

    def routes_from(self, turn: Turn) -> int | None:
        if turn.routes_from is None or self.routes is None:
            return turn.routes_from
        return turn.routes_from + len(self.routes)

    def extend(self, reply: Reply, version: int, turn: Turn, dialogue: MultiTurnTokenizer) -> None:
        stop = turn.stop
        if turn.routes_from is not None and reply.routes is not None:
            self.routes = reply.routes if self.routes is None else torch.cat([self.routes, reply.routes])
        begun, more = len(self.tokens), Tokens.drawn(reply.ids, reply.logprobs, version)
        self.tokens, self.status = Tokens.joined([self.tokens, more]) if begun else more, reply.status
        if not begun or not stop:
            return
        # The engine looks for a stop text only in what it drew this time, and one may have begun before.
        reach = max(len(text.encode()) for text in stop)
        ids = self.tokens.ids[max(0, begun - reach) : begun].tolist()
        for count, token in enumerate(reply.ids[:reach], begun + 1):
            ids.append(token)
            if any(text in dialogue.decode(ids) for text in stop):
                self.tokens, self.status = self.tokens.first(count), Status.STOPPED
                return

    def plain(self) -> dict[str, Any]:
        columns = {name: getattr(self.tokens, name).tolist() for name in ("ids", "logprobs", "versions")}
        if self.routes is not None:
            packed = b64encode(self.routes.contiguous().numpy().tobytes()).decode()
            columns["routes"] = {"shape": list(self.routes.shape), "int16": packed}
        return {"prompt": self.prompt, "status": self.status.value} | columns

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "PastTurn":
        tokens = Tokens.drawn(plain["ids"], plain["logprobs"])
        tokens.versions.copy_(torch.tensor(plain["versions"]))
        routes = None
        if stored := plain.get("routes"):
            routes = torch.tensor(np.frombuffer(b64decode(stored["int16"]), np.int16)).view(stored["shape"])
        return cls(plain["prompt"], tokens, Status(plain["status"]), routes)


History = list[PastTurn]


def recall(history: History, number: int, turn: Turn) -> PastTurn:
    """The turn of that number as far as it was drawn, which is mostly not at all."""
    prompt = checksum(array("i", turn.prompt_ids).tobytes() + "".join(p.key for p in turn.images).encode())
    known = history[number] if number < len(history) else None
    # One that no longer fits was drawn under other limits.
    if not known or known.prompt != prompt or len(known.tokens) + (known.status is Status.RUNNING) > turn.max_tokens:
        history[number:] = [PastTurn(prompt, Tokens.given([]))]
    return history[number]
