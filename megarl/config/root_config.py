"""The whole config. Only the layers from planning/ up see it; those below ask for the sections that they need."""

from typing import Any, Literal, Self

from pydantic import field_serializer

from megarl.config import credentials
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.data import DataSettings
from megarl.config.episodes import EpisodeSettings
from megarl.config.memory import MemorySettings, ResolvedMemorySettings
from megarl.config.methods import MethodSettings, methods_taking
from megarl.config.models import LayoutSettings, ModelSettings
from megarl.config.offline import OfflineSettings
from megarl.config.optimizer import OptimizerSettings
from megarl.config.rewards import RewardSettings
from megarl.config.rollout import EngineLimits, RolloutSettings
from megarl.config.run import RunSettings
from megarl.config.tasks import UNNAMED, Task, TaskSettings
from megarl.config.user_code import CodeSettings
from megarl.roles import POLICY, REFERENCE, TEACHER, Role

DEFAULT_TIS_CAP = 2.0
SECTIONS = (
    MethodSettings,
    ModelSettings,
    LayoutSettings,
    DataSettings,
    TaskSettings,
    RolloutSettings,
    EpisodeSettings,
    RewardSettings,
    CodeSettings,
    AlgorithmSettings,
    OfflineSettings,
    OptimizerSettings,
    MemorySettings,
    RunSettings,
)


class Config(
    RunSettings,
    MemorySettings,
    OptimizerSettings,
    OfflineSettings,
    AlgorithmSettings,
    RewardSettings,
    EpisodeSettings,
    RolloutSettings,
    TaskSettings,
    DataSettings,
    LayoutSettings,
    ModelSettings,
    MethodSettings,
):
    """All sections under flat names, as the user gave them. Some may still be `auto`."""

    @property
    def by_task(self) -> dict[str, Self]:
        """Each task's config, by its name: the job's, under the task's own settings. Plain flags are one task."""
        return {task.name: self._under(task.settings) for task in self.tasks} or {UNNAMED: self}

    def _under(self, own: dict[str, Any]) -> Self:
        """Returns a task's config. It does not inherit what it could not use, or what describes other rewards."""
        config = self.replace(tasks=[], **own)
        implied: dict[str, Any] = {}
        if "reward" in own:
            implied["reward_weights"] = [1.0] * len(config.reward)
            implied["reward_form"] = self.reward_form if len(self.reward_form) == 1 else []
        if config.has_agent:
            implied["tools"] = []
        if not config.has_episodes:
            implied["max_turns"] = 0
        config = config.replace(**implied | own)
        return config.replace(reward_weights=config.reward_weights or [1.0] * len(config.reward))

    @property
    def episode_kind(self) -> str:
        """The name under which the agent's, the environment's or the tools' own reward and failures are reported."""
        kinds = {"agent": self.has_agent, "environment": self.environment, "tools": self.tools}
        return next((name for name, is_given in kinds.items() if is_given), "")

    def of_tasks(self, *names: str) -> list[list[Any]]:
        """Returns each task's values of these settings, without building its config. The planner asks very often."""
        own = [task.settings for task in self.tasks] or [{}]
        return [[settings.get(name, getattr(self, name)) for name in names] for settings in own]

    @property
    def longest_prompt(self) -> int:
        return max(tokens for (tokens,) in self.of_tasks("max_prompt_tokens"))

    @property
    def longest_response(self) -> int:
        return max(tokens for (tokens,) in self.of_tasks("max_new_tokens"))

    @property
    def sequence_tokens(self) -> int:
        """The longest sequence, with its prompt."""
        if self.is_offline:
            return self.max_tokens
        return max(map(sum, self.of_tasks("max_prompt_tokens", "max_new_tokens")))

    @property
    def has_eval_data(self) -> bool:
        return any(data for (data,) in self.of_tasks("eval_data"))

    @property
    def only_distils(self) -> bool:
        return bool(self.teacher_role) and not any(t.reward or t.makes_own_prompts for t in self.by_task.values())

    @property
    def teacher_role(self) -> Role | None:
        """The role whose model gives the teacher's log-probs, if there is a teacher.

        The starting model is not loaded again where the reference is that model, or the policy with its adapters off.
        """
        if self.teacher_model:
            return TEACHER
        if not self.teacher_prompt_column:
            return None
        if self.lora_rank and not self.train_vision:
            return POLICY
        return REFERENCE if self.has_own_reference and self.reference_model in ("", self.model) else TEACHER

    def for_teacher_prompts(self) -> Self:
        """Returns the config with the sizes of the teacher's one pass over its own prompts.

        Its micro-batches grow with its prompts, so that as many responses can share one as in the policy's.
        """
        extra = max(0, *(task.teacher_prompt_limit - task.max_prompt_tokens for task in self.by_task.values()))
        own_limit = self.max_teacher_prompt_tokens
        return self.replace(
            max_prompt_tokens=self.teacher_prompt_limit,
            tasks=[task.without(["max_prompt_tokens"]) for task in self.tasks] if own_limit else self.tasks,
            micro_batch_tokens=self.micro_batch_tokens + extra,
            updates_per_step=1,
        )

    @property
    def has_own_reference(self) -> bool:
        """Whether a separate reference is loaded. With LoRA it is by default the policy with its adapters off."""
        needs_one = self.kl_coef or self.method == "dpo"
        return bool(needs_one and (self.reference_model or self.train_vision or not self.lora_rank))

    @property
    def default_tis_cap(self) -> float:
        """The cap's default: on wherever engine and trainer differ. It is final once `dtype` is resolved."""
        return DEFAULT_TIS_CAP if self.max_staleness or self.dtype == "bfloat16" or self.uses_fp8 else 0.0

    @property
    def prompts_are_optional(self) -> bool:
        return self.makes_own_prompts

    @property
    def rows_need_tests(self) -> bool:
        return "code" in self.reward

    @property
    def text_is_chat(self) -> bool:
        return super().text_is_chat or (self.has_episodes and self.chat_template != "none")

    def engine_limits(self, engines: int) -> EngineLimits:
        samples = max(-(-self.samples_per_step // engines), 64 if self.has_eval_data else 1)
        sequences = self.engine_options.get("max_num_seqs", min(self.engine_sequences or 256, samples))
        # The experts see the tokens of all attention replicas.
        tokens = max(sequences, min(8192 // self.rollout_dp, sequences * self.sequence_tokens))
        return EngineLimits(sequences, self.engine_options.get("max_num_batched_tokens", tokens), self.sequence_tokens)

    @field_serializer("tasks")
    def _tasks_as_written(self, tasks: list[Task]) -> list[dict[str, Any]]:
        return [
            {"name": task.name, "weight": task.weight}
            | self.replace(**task.settings).model_dump(include=set(task.settings), warnings=False)
            for task in tasks
        ]

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def plain(self) -> dict[str, Any]:
        """The method's settings as they are stored and shown, in YAML's and JSON's types, with no credentials."""
        own = {name for name in Config.model_fields if self.method in methods_taking(name)}
        return credentials.stored(self.model_dump(include=own, warnings=False))

    def resolved(self, **choices: Any) -> "ResolvedConfig":
        return ResolvedConfig(**dict(self) | choices)


class ResolvedConfig(ResolvedMemorySettings, Config):
    """The config that a job runs with: the planner has replaced every `auto`."""

    dtype: Literal["bfloat16", "float32"]
