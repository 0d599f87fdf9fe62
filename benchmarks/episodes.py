"""Three-turn episodes with a slow tool, for megarl and TRL. The model is wired to call the tool in every turn."""

import asyncio
import json
import random
import sys
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.step import GROUP, MODEL, never_ties

PROMPTS, TURNS, TOKENS = 8, 3, 128
CALL = '<tool_call>\n{"name": "look_up", "arguments": {"key": "a"}}\n</tool_call>'
ROWS = [{"prompt": [{"role": "user", "content": f"Look up item {number}."}]} for number in range(64)]


async def look_up(key: str) -> str:
    """Looks something up.

    Args:
        key: What to look up.
    """
    await asyncio.sleep(random.uniform(0, 2))
    return "Nothing found."


def save_model(folder: Path) -> str:
    """Four layers of SmolLM2-135M's shape that add almost nothing, so that each token decides the next."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text()
    tokenizer.add_tokens([CALL])
    config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=4, tie_word_embeddings=False)
    config.vocab_size, config.initializer_range = len(tokenizer), 0.002
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    embeddings = model.get_input_embeddings().weight.data.normal_()
    for token, following in pairwise(tokenizer.encode(f"\n{CALL}{tokenizer.eos_token}")):
        model.lm_head.weight.data[following] = embeddings[token] / 10
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return str(folder / "model")


def with_megarl(folder: Path, steps: int) -> dict[str, Any]:
    import megarl

    settings = {"model": save_model(folder), "data": ROWS, "out": folder / "run", "reward": never_ties}
    settings |= {"tools": "benchmarks.episodes:look_up", "max_turns": TURNS, "steps": steps}
    settings |= {"prompts_per_step": PROMPTS, "samples_per_prompt": GROUP}
    out = megarl.train(settings | {"max_prompt_tokens": 256, "max_new_tokens": TOKENS})
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    figures = {name: [row[f"time/{name}"] for row in rows] for name in ("step", "rollout")}
    return figures | {"calls": rows[-1]["tools/look_up/calls"]}


def with_trl(folder: Path, steps: int) -> dict[str, Any]:
    import datasets
    import trl

    from benchmarks.step import timed_trl, trl_config

    config = trl_config(folder, steps, PROMPTS, TOKENS, max_tool_calling_iterations=TURNS - 1)
    trainer = trl.GRPOTrainer(save_model(folder), never_ties, config, datasets.Dataset.from_list(ROWS), tools=[look_up])
    figures = timed_trl(trainer)
    logged = [row["tools/call_frequency"] for row in trainer.state.log_history if "tools/call_frequency" in row]
    return figures | {"calls": logged[-1] * PROMPTS * GROUP}


if __name__ == "__main__":
    name, place, steps = sys.argv[1:]
    (Path(place) / "result.json").write_text(json.dumps(globals()[name](Path(place), int(steps))))
