"""Kernel launches and host waits in a micro-batch of the 72B recipe, counted on fake tensors."""

import json
import sys
from pathlib import Path

from megarl.config.loading import load_config
from megarl.planning.auto_settings import choose
from megarl.planning.estimate import GIB, Hardware
from megarl.planning.kernel_launches import count
from megarl.startup.model_specs import find_models

JOB = {"config": "examples/recipes/qwen2.5-72b-grpo.yaml", "model": "tests/fixtures/shapes/Qwen2.5-72B"}

if __name__ == "__main__":
    place, changes = sys.argv[1:]
    config = load_config(JOB | json.loads(changes))[0]
    plan = choose(config, find_models(config).architectures, Hardware(2, 8, 79.2 * GIB, 931 * GIB))
    (Path(place) / "result.json").write_text(json.dumps(count(plan.config, plan.grid, plan.models, stage=1)))
