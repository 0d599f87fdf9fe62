"""GRPO as a script: torchrun --nproc-per-node 2 examples/scripts/grpo.py examples/recipes/demo.yaml runs/grpo"""

import json
import random
import re
import statistics
import sys
from functools import partial
from pathlib import Path

import yaml

import megarl


def reward(text, answer):
    return float(re.findall(r"-?\d+", text)[-1:] == [str(answer)])


def loss(logprobs, inputs):
    """With one update a step the ratio is 1, so nothing is clipped."""
    return -inputs["weight"] * logprobs


def update(trainer, groups, lr):
    """Each group is a list of (sequence, reward)."""
    tokens = sum(sum(sequence.loss_mask) for group in groups for sequence, _ in group)
    data = []
    for group in groups:
        rewards = [reward for _, reward in group]
        for sequence, own in group:
            advantage = (own - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            data.append(megarl.Datum(sequence.ids, sequence.loss_mask, {"weight": advantage / tokens}))
    trainer.forward_backward(data, loss)
    return trainer.optim_step(lr)


def main(recipe, out):
    rows = [json.loads(line) for line in Path(recipe["data"]).read_text().splitlines()]
    size = recipe["samples_per_prompt"]
    with megarl.setup(recipe | {"out": out}) as (trainer, generator):
        for step in range(recipe["steps"]):
            batch = [row for row in random.Random(step).sample(rows, recipe["prompts_per_step"]) for _ in range(size)]
            chats = [[{"role": "user", "content": row["question"]}] for row in batch]
            trajectories = generator.generate([megarl.RolloutRequest(messages=chat) for chat in chats])
            scored = [
                (t.sequences[0], reward(t.text, row["answer"])) for t, row in zip(trajectories, batch, strict=True)
            ]
            metrics = update(trainer, [scored[at : at + size] for at in range(0, len(scored), size)], recipe["lr"])
            generator.update_weights(trainer)
            mean = statistics.mean(own for _, own in scored)
            megarl.once(partial(print, f"step {step + 1}  reward {mean:.3f}  grad {metrics['grad_norm']:.2f}"))
        trainer.export(f"{out}/hf")


if __name__ == "__main__":
    main(yaml.safe_load(Path(sys.argv[1]).read_text()), sys.argv[2])
