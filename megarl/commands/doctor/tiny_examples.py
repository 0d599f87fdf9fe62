"""The data of the doctor's job, for supervised training, DPO and reward models."""

import random
import string
from typing import Any

ROWS = 12  # more than two steps take on a few ranks, so that DPO's resumed start has reference log-probs to compute


def rows(method: str, images: list[str]) -> list[dict[str, Any]]:
    """Returns conversations or pairs of mixed lengths, with one or two exchanges. Half have one of the images."""
    rng = random.Random(0)

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": "".join(rng.choices(string.ascii_letters, k=rng.randint(3, 24)))}

    found = []
    for number in range(ROWS):
        prompt = [message(role) for role in ("user", "assistant") * (number % 3 == 0) + ("user",)]
        row: dict[str, Any] = {}
        if images and number % 2:
            prompt[0]["content"] = f"<image>{prompt[0]['content']}"
            row["images"] = [rng.choice(images)]
        if method == "sft":
            row["messages"] = [*prompt, message("assistant")]
        else:
            row |= {"prompt": prompt, "chosen": [message("assistant")], "rejected": [message("assistant")]}
        if method == "rm":
            row["margin"] = number % 3 / 2
        found.append(row)
    return found
