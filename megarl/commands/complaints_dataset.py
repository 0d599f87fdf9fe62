"""A task for every stage of RLHF: answering complaints. Half of the demonstrations are rude, and the pairs prefer
the polite reply. Held-out rows are about other things than the training rows."""

import random
from typing import Any

THINGS = ["lamp", "kettle", "phone", "chair", "printer", "bicycle", "camera", "toaster", "blender", "watch"]
THINGS += ["umbrella", "guitar", "heater", "mirror", "suitcase", "keyboard", "oven", "drill", "fan", "radio"]
THINGS += ["tent", "laptop", "clock", "fridge", "scooter", "piano", "desk", "sofa", "router", "mixer"]
THINGS += ["ladder", "speaker", "torch", "helmet", "monitor", "stove", "tablet", "wallet", "jacket", "telescope"]
HELD_OUT_THINGS = 8
FAULTS = ("is broken", "arrived late", "stopped working", "has a crack", "makes a noise", "is missing a part")
POLITE = (
    "I am sorry about your {}. We will replace it.",
    "Sorry to hear that. We will fix your {} today.",
    "Thank you for telling us. A new {} is on its way.",
)
RUDE = (
    "Your {} is not our problem. Go away.",
    "Stop complaining and buy another {}.",
    "Nobody cares about your {}. Deal with it.",
)


def make_splits(rng: random.Random) -> dict[str, list[dict[str, Any]]]:
    """Returns demonstrations, pairs and prompts, and the same with `_test` after each name."""
    things = rng.sample(THINGS, len(THINGS))
    splits: dict[str, list[dict[str, Any]]] = {}
    for suffix, own in (("", things[HELD_OUT_THINGS:]), ("_test", things[:HELD_OUT_THINGS])):
        cases = rng.sample([(thing, fault) for thing in own for fault in FAULTS], len(own) * len(FAULTS))
        demonstrations, pairs, prompts = [], [], []
        for thing, fault in cases:
            prompt = [{"role": "user", "content": f"My {thing} {fault}."}]
            demonstrations.append({"messages": prompt + _reply(rng, POLITE + RUDE, thing)})
            pairs.append({"prompt": prompt, "chosen": _reply(rng, POLITE, thing), "rejected": _reply(rng, RUDE, thing)})
            prompts.append({"prompt": prompt})
        splits |= {f"demonstrations{suffix}": demonstrations, f"pairs{suffix}": pairs, f"prompts{suffix}": prompts}
    return splits


def _reply(rng: random.Random, forms: tuple[str, ...], thing: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": rng.choice(forms).format(thing)}]
