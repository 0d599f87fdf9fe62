"""The training methods: which settings each takes, and where its defaults and their help differ."""

from typing import Any, Literal, get_args

from megarl.config.algorithm import AlgorithmSettings
from megarl.config.episodes import EpisodeSettings
from megarl.config.fields import Section, setting
from megarl.config.offline import OfflineSettings
from megarl.config.rewards import RewardSettings
from megarl.config.rollout import RolloutSettings
from megarl.config.tasks import TaskSettings

Method = Literal["rl", "sft", "dpo", "rm"]
METHODS: tuple[Method, ...] = get_args(Method)
COMMAND_OF = {"rl": "train", "sft": "sft", "dpo": "dpo", "rm": "rm"}

_RL_SECTIONS = (RolloutSettings, EpisodeSettings, RewardSettings, AlgorithmSettings, TaskSettings)
_ONLY_RL = (
    *(name for section in _RL_SECTIONS for name in section.model_fields if name != "seed"),
    *("critic_model", "critic_lr", "teacher_model", "teacher_prompt_column", "rollout_tp"),
    *("max_prompt_tokens", "overlong_prompts", "kv_cache_gib", "engine_sequences", "bucket_mib"),
    *("max_teacher_prompt_tokens", "rollout_dp"),
    *("eval_samples", "save_rollouts"),
)
_TAKEN_BY: dict[str, tuple[Method, ...]] = {
    **dict.fromkeys(_ONLY_RL, ("rl",)),
    **dict.fromkeys(OfflineSettings.model_fields, ("sft", "dpo", "rm")),
    **dict.fromkeys(("beta", "sft_coef"), ("dpo",)),
    **dict.fromkeys(("loss", "reference_model"), ("rl", "dpo")),
    "center_coef": ("rm",),
    "answer_column": ("rl", "sft"),
    "lora_export": ("rl", "sft", "dpo"),  # a reward model is always written whole, so that --reward model: reads it
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "rl": {},
    "sft": {"lr": 1e-5},
    "dpo": {"lr": 1e-6, "loss": "sigmoid"},
    "rm": {"lr": 1e-5},
}
_OFFLINE_HELP = {
    "model": "What training starts from: a hub id, a Hugging Face folder, a checkpoint or a finished run. Required.",
    "eval_data": "Held-out rows, in the same forms.",
    "data_weights": "One share of the examples for each --data. Default: every row once in each epoch.",
    "seed": "Decides the data's order and new weights.",
    "loss": "The loss on a pair: sigmoid, ipo or sigmoid_norm.",
    "reference_model": "The model that DPO measures against. Default: --model.",
    "prompt_column": "The column of prompts or conversations, if it has none of the usual names.",
    "answer_column": "The column of completions, if it has none of the usual names.",
    "weight_offload": "Has no effect here, since the only model is never idle.",
}


class MethodSettings(Section):
    """Method"""

    method: Method = setting("rl", "What to train. megarl sft, dpo and rm each set it.", resume="fixed")

    @property
    def is_offline(self) -> bool:
        """Whether it trains on a fixed data set, with no generation."""
        return self.method != "rl"

    @property
    def trains_pairs(self) -> bool:
        return self.method in ("dpo", "rm")


def methods_taking(name: str) -> tuple[Method, ...]:
    return _TAKEN_BY.get(name, METHODS)


def own_help(method: str, name: str) -> str | None:
    """Returns a setting's help for this method, if that is not the setting's own."""
    return None if method == "rl" else _OFFLINE_HELP.get(name)
