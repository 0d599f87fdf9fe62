"""A job's models, by role: finding each, and checking that they suit the layout and each other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarl import console
from megarl.config.fields import flag
from megarl.config.root_config import Config
from megarl.config.tasks import in_task, naming_task
from megarl.data.row_checks import DatasetStats
from megarl.errors import UsageError, collecting
from megarl.families.architecture import Architecture
from megarl.families.parallelism_checks import layout_problems
from megarl.families.registry import FAMILIES
from megarl.images import MARK
from megarl.rewards import validation as reward_validation
from megarl.rewards.loading import is_model
from megarl.rewards.model_images import may_read_images
from megarl.rewards.models import RewardModel
from megarl.roles import CRITIC, POLICY, REFERENCE, TEACHER, Role, reward_role
from megarl.startup.stored_run_migration import migrate_lora_targets
from megarl.weights.image_encoding import ImageProcessor
from megarl.weights.model_files import ModelFiles

_VISION_MODELS = ", ".join(name for name, family in FAMILIES.items() if family.vision and not name.endswith("_text"))


@dataclass
class Models:
    """A job's models. Those with a role run on Megatron."""

    files: dict[Role, ModelFiles] = field(default_factory=dict)
    architectures: dict[Role, Architecture] = field(default_factory=dict)
    rewards: dict[str, dict[int, RewardModel]] = field(default_factory=dict)  # by task and place in its --reward
    reward_roles: dict[tuple[str, int], Role] = field(default_factory=dict)  # likewise, of the sharded ones

    @property
    def reward_models(self) -> list[RewardModel]:
        return [model for own in self.rewards.values() for model in own.values()]

    def reward_label(self, role: Role) -> int:
        """Returns the row of a classifier's head that is this role's score, or -1 for the last."""
        return next((self.rewards[task][at].label for (task, at), its in self.reward_roles.items() if its == role), -1)


def find_models(config: Config, with_images: bool = True) -> Models:
    """Finds the job's models, reading only their configs. Unless it is `with_images`, no model has a tower."""
    models = Models()
    problems = []

    def add(role: Role, files: ModelFiles) -> None:
        arch = files.architecture.with_value_head() if role.gives_values else files.architecture
        if config.method == "rm":
            arch = arch.with_score_head()
        is_blind = role.reward_index is not None and not may_read_images(files)
        if not with_images or is_blind or not models.architectures.get(POLICY, arch).vision:
            arch = arch.text_only()
        elif config.train_vision and role.trains:
            arch = arch.with_trained_tower()
        problems.extend(layout_problems(arch, config, files.name, role == POLICY, not config.is_offline))
        if config.is_offline and within_context(config, [arch]).max_tokens > arch.context:
            problems.append(
                f"--max-tokens {config.max_tokens} is more than {files.name}'s context of {arch.context}. Lower it."
            )
        elif not config.is_offline and role.reward_index is None:
            for name, task in config.by_task.items():
                problems.extend(in_task(name, _context_problems(task, role, files.name, arch.context)))
        if (
            config.method == "rm"
            and files.is_classifier
            and not files.is_openrlhf_reward
            and files.config.num_labels > 1
        ):
            problems.append(
                f"--model {files.name} has {files.config.num_labels} labels, and a reward model has one. "
                "Give a language model, or a classifier with one label."
            )
        if files.is_classifier and not arch.value_head and (role == POLICY or files is not models.files[POLICY]):
            setting = "--model" if role == POLICY else f"--{role}-model"
            problems.append(f"{setting} {files.name} is a classifier. The {role} must be a language model.")
        if role == POLICY:
            arch = arch.with_rollout_dtype(config.rollout_dtype)
        models.files[role] = files
        models.architectures[role] = arch.with_lora(migrate_lora_targets(config, arch, role)) if role.trains else arch

    with collecting(problems):
        policy = ModelFiles.find(config.model)
        add(POLICY, policy)
        for name in ("moe_balance_coef", "routing_replay"):
            if getattr(config, name) and not policy.architecture.experts:
                problems.append(f"{flag(name)} needs an MoE model, and {config.model} has no experts.")
        for name in ("enable_prefix_caching", "enable_return_routed_experts"):
            if config.routing_replay and config.engine_options.get(name) is False:
                problems.append(f"--routing-replay needs {name}, which --engine-options turns off.")
        if config.has_critic:
            add(CRITIC, ModelFiles.find(config.critic_model, "--critic-model", CRITIC))
            if models.architectures[CRITIC].vocab < policy.architecture.vocab and not problems:
                problems.append("--critic-model has a smaller vocabulary than --model, whose tokens it must read.")
        if config.has_own_reference:
            add(
                REFERENCE,
                ModelFiles.find(config.reference_model, "--reference-model") if config.reference_model else policy,
            )
        if config.teacher_role == TEACHER:
            add(TEACHER, ModelFiles.find(config.teacher_model, "--teacher-model") if config.teacher_model else policy)
        if config.train_vision and not policy.architecture.vision:
            problems.append(f"--train-vision needs a model that reads images: {_VISION_MODELS}.")
    roles: dict[tuple[str, int], Role] = {}  # by model and label, so that tasks share one that they both name
    first_place = 0
    for name, task in config.by_task.items():
        with collecting(problems), naming_task(name):
            specs = enumerate(reward_validation.reward_specs(task))
            models.rewards[name] = {index: RewardModel.find(spec) for index, spec in specs if is_model(spec)}
            for index, model in models.rewards[name].items():
                # Transformers cannot load OpenRLHF's head, so such a model is sharded or refused.
                model.sharded = model.files.is_openrlhf_reward or not _sharding_problems(model.files, config)
                if model.sharded:
                    role = roles.setdefault((str(task.reward[index]), model.label), reward_role(first_place + index))
                    models.reward_roles[name, index] = role
                    add(role, model.files)
        first_place += len(task.reward)
    if problems:
        raise UsageError(*dict.fromkeys(problems))
    return models


def _context_problems(config: Config, role: Role, name: str, context: int) -> list[str]:
    """Returns what is wrong with one task's lengths, for a model with this context."""
    lengths = {"--max-prompt-tokens": config.max_prompt_tokens}
    if role == config.teacher_role and config.max_teacher_prompt_tokens:
        lengths["--max-teacher-prompt-tokens"] = config.max_teacher_prompt_tokens
    return [
        f"{setting} {tokens} and --max-new-tokens {config.max_new_tokens} add up to more than {name}'s context of "
        f"{context}. Lower them."
        for setting, tokens in lengths.items()
        if tokens + config.max_new_tokens > context
    ]


def within_context(config: Config, architectures: Iterable[Architecture]) -> Config:
    """Returns the config with the default of --max-tokens lowered to the models' context, if that is shorter."""
    if not config.is_offline or config.max_tokens != Config.model_fields["max_tokens"].default:
        return config
    return config.replace(max_tokens=min([config.max_tokens, *(arch.context for arch in architectures)]))


def warn_of_unsharded_rewards(config: Config, models: Models) -> None:
    """Warns of each reward model that is of a supported family and still runs on the CPU."""
    for model in models.reward_models:
        if not model.sharded and model.files.config.model_type in FAMILIES:
            reasons = " ".join(_sharding_problems(model.files, config))
            console.warn(f"The reward model runs through Transformers on the CPU, which is slow. {reasons}")


def _sharding_problems(files: ModelFiles, config: Config) -> Sequence[str]:
    """Returns why a reward model cannot run on Megatron. With any reason, it runs through Transformers."""
    try:
        return layout_problems(files.architecture.text_only(), config, files.name, policy=False)
    except UsageError as error:
        return error.problems


def open_image_processor(config: Config, models: Models, all_stats: list[DatasetStats]) -> ImageProcessor | None:
    """Gives the models their towers, if the data has images or if tools could bring some."""
    policy = models.files[POLICY]
    place = next(filter(None, (stats.first_with_images for stats in all_stats)), "")
    if place and not policy.architecture.vision:
        raise UsageError(
            f"{place} has an image, and {policy.name} cannot be shown any. Use one of {_VISION_MODELS}, "
            "or rename the column if only a reward needs it."
        )
    for stats in all_stats if policy.architecture.vision else ():
        if not stats.missing_images:
            continue
        found = (
            f"{stats.first_missing_image} marks an image with {MARK} and has none ({stats.missing_images:,} such rows)."
        )
        if stats.unread_image_column:
            raise UsageError(f"{found} If its images are in {stats.unread_image_column}, name that as --image-column.")
        if place or stats.missing_images == stats.rows:
            raise UsageError(f"{found} Give it one, name the images' --image-column, or remove the mark.")
        console.warn(f"{found} No row has an image, so the mark is text. If some have, name their --image-column.")
    has_episodes = any(task.has_episodes for task in config.by_task.values())
    may_get_some = has_episodes and policy.architecture.vision and policy.has_processor
    if not place and not may_get_some:
        if config.train_vision:
            raise UsageError("--train-vision needs images, and the data has none. Name their --image-column.")
        return None
    models.architectures = find_models(config).architectures
    vision = models.architectures[POLICY].vision
    assert vision
    for role, arch in models.architectures.items():
        if role.reward_index is None and (not arch.vision or arch.vision.tokenization != vision.tokenization):
            raise UsageError(
                f"The {role}, {models.files[role].name}, must read images as --model does. Use a model of its family."
            )
    return ImageProcessor(vision, policy.processor, config.max_pixels)


def check_tokenizers(config: Config, models: Models) -> None:
    for model in models.reward_models:
        _ = model.files.tokenizer
    if config.has_critic and config.critic_model != config.model:
        policy, critic = (models.files[role].tokenizer for role in (POLICY, CRITIC))
        known = critic.get_vocab()
        special = policy.get_added_vocab()
        if any(known.get(token) != number for token, number in policy.get_vocab().items() if token not in special):
            raise UsageError("--critic-model has another tokenizer than --model, whose token ids it must read.")
    for role in (REFERENCE, TEACHER):
        if (files := models.files.get(role)) and files is not models.files[POLICY]:
            _check_same_tokens(f"--{role}-model {files.name}", files.tokenizer, models.files[POLICY].tokenizer)


def _check_same_tokens(name: str, theirs: Any, ours: Any) -> None:
    """Raises unless the tokenizers agree. Either may have added tokens with ids that the other leaves unused."""
    known = {number: token for token, number in theirs.get_vocab().items()}
    added = ours.get_added_vocab()
    for token, number in sorted(ours.get_vocab().items(), key=lambda item: item[1]):
        if known.get(number, token if token in added else None) != token:
            raise UsageError(
                f"{name} has another tokenizer than --model, whose token ids it must read: id {number} is "
                f"{known.get(number)!r} there, and {token!r} here. Use a model with the same tokenizer."
            )
