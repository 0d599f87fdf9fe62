"""Any of reasoning-gym's data sets, as an environment of one turn. It makes a new problem for each group."""

import reasoning_gym
from reasoning_gym.utils import extract_answer


class Problem:
    def reset(self, dataset: str, seed: int, options: dict | None = None) -> str:
        self.name = dataset
        self.dataset = reasoning_gym.create_dataset(dataset, size=1, seed=int(seed), **options or {})
        self.entry = self.dataset[0]
        return self.entry["question"]

    def step(self, reply: str) -> tuple[str, float, bool, dict]:
        last_word = reply.rstrip(". \n").rpartition(" ")[2]  # for a model that leaves out the answer tags
        score = self.dataset.score_answer(extract_answer(reply) or last_word, self.entry)
        return "", score, True, {"solved": {self.name: score == 1}}
