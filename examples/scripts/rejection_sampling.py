"""Fine-tune on the right answers among the model's own. It takes the same arguments as grpo.py, and resumes."""

import json
import random
import re
import sys
from functools import partial
from pathlib import Path

import yaml

import megarl


def is_right(text, answer):
    return re.findall(r"-?\d+", text)[-1:] == [str(answer)]


def main(recipe, out, is_right=is_right):
    rows = [json.loads(line) for line in Path(recipe["data"]).read_text().splitlines()]
    size, state = recipe["samples_per_prompt"], Path(out, "state")
    with megarl.setup(recipe | {"out": out}) as (trainer, generator):
        for step in range(trainer.load_state(state) if megarl.once(state.exists) else 0, recipe["steps"]):
            generator.update_weights(trainer)
            batch = random.Random(step).sample(rows, recipe["prompts_per_step"]) * size
            chats = [[{"role": "user", "content": row["question"]}] for row in batch]
            requests = [
                megarl.RolloutRequest(messages=chat, seed=step * len(chats) + n) for n, chat in enumerate(chats)
            ]
            pairs = zip(generator.generate(requests), batch, strict=True)
            kept = [trajectory.sequences[0] for trajectory, row in pairs if is_right(trajectory.text, row["answer"])]
            weight = 1 / max(1, sum(sum(sequence.loss_mask) for sequence in kept))
            data = [sequence.to_datum(weight=weight) for sequence in kept]
            trainer.forward_backward(data, lambda logprobs, inputs: -inputs["weight"] * logprobs)
            trainer.optim_step(recipe["lr"])
            trainer.save_state(state)
            megarl.once(partial(print, f"step {step + 1}  kept {len(kept)} of {len(batch)}"))
        trainer.export(f"{out}/hf")


if __name__ == "__main__":
    main(yaml.safe_load(Path(sys.argv[1]).read_text()), sys.argv[2])
