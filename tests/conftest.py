from functools import cache

import pytest
import torch
import transformers
from hypothesis import settings

from tests.support import tiny
from tests.support.runs import REWARDS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(family, ...) is a folder, built once. Tests must not change it."""

    @cache
    def folder(family="llama", head="CausalLM", **changes):
        return tiny.save(tmp_path_factory.mktemp(family), family, head, **changes)

    return folder


@pytest.fixture
def job(model, tmp_path):
    """job(...) is the settings of a small whole run."""
    rows = [{"question": f"{n} + {n * 7 % 10}?" + "!" * n, "answer": n + n * 7 % 10} for n in range(10)]
    data = tiny.write_rows(tmp_path / "train.jsonl", rows)

    def settings(out="run", **changes):
        base = {"model": str(model()), "data": str(data), "reward": [f"{REWARDS}:varies"], "out": str(tmp_path / out)}
        base |= {
            "steps": 2,
            "prompts_per_step": 3,
            "samples_per_prompt": 4,
            "max_prompt_tokens": 40,
            "dtype": "float32",
        }
        return base | {"max_new_tokens": 12, "lr": 1e-3, "save_rollouts": True} | changes

    return settings
