"""Fine-tune on the right answers among the model's own. It is run as grpo.py is, and more steps carry on."""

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
    size = recipe["samples_per_prompt"]
    with megarl.setup(recipe | {"out": out}) as (trainer, generator):
        done = megarl.once(lambda: max((int(path.name) for path in Path(out).glob("state/[0-9]*")), default=0))
        if done:
            trainer.load_state(f"{out}/state/{done}")
        for step in range(done, recipe["steps"]):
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
            megarl.once(partial(print, f"step {step + 1}  kept {len(kept)} of {len(batch)}"))
        trainer.save_state(f"{out}/state/{max(done, recipe['steps'])}")
        trainer.export(f"{out}/hf")


if __name__ == "__main__":
    main(yaml.safe_load(Path(sys.argv[1]).read_text()), sys.argv[2])
