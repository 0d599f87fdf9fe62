"""Each algorithm is a few choices over GRPO's defaults. docs/algorithms.md gives the formulas."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": "gae", "kl_in": "reward"},
    "dapo": {"clip_high": 0.28, "resample_rounds": 4, "overlong_share": 0.2},
    "dr_grpo": {"advantage": "group_mean", "aggregation": "constant"},
    "gspo": {"ratio": "sequence", "aggregation": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "rloo": {"advantage": "leave_one_out", "aggregation": "sequence_sum", "kl_in": "reward"},
    "reinforce_pp": {"advantage": "batch_norm", "kl_in": "reward"},
    "cispo": {"clipping": "weight", "clip_low": 1.0, "clip_high": 4.0},
}
