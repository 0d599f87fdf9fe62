"""A small verifiers task set. One that you install is used in the same way, by its name."""

import itertools
from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["RepeatWordsTaskset"]

WORDS = ("red", "fox", "lamp", "river", "stone", "seven", "apple", "cloud")


class RepeatWordsData(vf.TaskData):
    answer: str


class RepeatWordsTask(vf.Task[RepeatWordsData]):
    @vf.reward
    async def similarity(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()

    @vf.metric
    async def exact(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)


class RepeatWordsTaskset(vf.Taskset[RepeatWordsTask]):
    def load(self) -> list[RepeatWordsTask]:
        texts = (" ".join(words) for words in itertools.permutations(WORDS, 3))
        rows = (RepeatWordsData(prompt=f"Repeat only these words: {text}", answer=text) for text in texts)
        return [RepeatWordsTask(row, self.config.task) for row in rows]
