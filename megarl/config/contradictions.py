"""Settings that are each valid, and do not go together."""

from megarl.config.fields import flag
from megarl.config.root_config import Config
from megarl.config.tasks import NOT_INHERITED, in_task

MAX_SAMPLES_PER_STEP = 1 << 22


def contradictions(config: Config) -> list[str]:
    in_tasks = [problem for name, task in config.by_task.items() for problem in in_task(name, _within_a_task(task))]
    return in_tasks + _within_the_job(config)


def _within_a_task(config: Config) -> list[str]:
    rewards = len(config.reward)
    rules = [
        (
            rewards and len(config.reward_weights) != rewards,
            f"--reward-weights has {len(config.reward_weights)} values for {rewards} rewards. Give one for each.",
        ),
        (
            config.data and config.data_weights and len(config.data_weights) != len(config.data),
            f"--data-weights has {len(config.data_weights)} values for {len(config.data)} of --data. "
            "Give one for each. A pattern in quotes counts as one.",
        ),
        (config.data_weights and not any(config.data_weights), "--data-weights are all 0. Make one larger."),
        (
            len(config.reward_form) not in (0, 1, rewards),
            f"--reward-form has {len(config.reward_form)} values for {rewards} rewards. Give one, or one for each.",
        ),
        (
            config.has_agent and (config.tools or config.environment),
            "An --agent runs its own tools and environment. Give it alone, or leave it out.",
        ),
        (config.agent and config.agent_command, "Give --agent or --agent-command, not both."),
        (config.max_turns > 1 and not config.has_episodes, "--max-turns needs --tools, --environment or --agent."),
        (
            config.chat_template == "none" and (config.tools or config.has_agent),
            "--tools and --agent need a chat template. Leave out --chat-template none, or use an --environment.",
        ),
        (
            config.teacher_prompt_column and config.has_agent,
            "--teacher-prompt-column stands in for a row's prompt, and an --agent writes its own prompts. "
            "Use --tools or an --environment, or a --teacher-model that reads the agent's prompts.",
        ),
        (
            config.only_distils and (config.has_critic or config.resample_rounds),
            f"--algo {config.algo} needs a --reward for its critic or its dynamic sampling. Give one, or use grpo.",
        ),
    ]
    return [message for broken, message in rules if broken]


def _within_the_job(config: Config) -> list[str]:
    grouped = config.advantage in ("group_norm", "group_mean", "leave_one_out")
    retiring = [task for task in config.by_task.values() if task.retire_above is not None]
    rules = [
        (config.steps and config.epochs, "Give --steps or --epochs, not both. 0 unsets one that a recipe gives."),
        (
            config.samples_per_prompt == 1 and (grouped or config.resample_rounds) and not config.only_distils,
            f"--algo {config.algo} compares responses to one prompt, so --samples-per-prompt must be at least 2. "
            "ppo and reinforce_pp can learn from 1.",
        ),
        (
            config.updates_per_step > config.samples_per_step,
            f"--updates-per-step {config.updates_per_step} exceeds a step's {config.samples_per_step} samples. "
            "Lower it, or use --passes-per-step to go over them again.",
        ),
        (
            config.samples_per_step > MAX_SAMPLES_PER_STEP,
            f"A step may have up to {MAX_SAMPLES_PER_STEP:,} samples. Lower --prompts-per-step.",
        ),
        (config.kl_target and not config.kl_coef, "--kl-target adapts --kl-coef, so give that a starting value."),
        (
            config.reference_model and not config.kl_coef and not config.is_offline,
            "--reference-model needs --kl-coef, which is 0.",
        ),
        (
            config.batch_size > MAX_SAMPLES_PER_STEP,
            f"A step may have up to {MAX_SAMPLES_PER_STEP:,} examples. Lower --batch-size.",
        ),
        (
            config.teacher_coef != 1 and not config.teacher_role,
            "--teacher-coef needs --teacher-model or --teacher-prompt-column.",
        ),
        (
            config.max_teacher_prompt_tokens and not config.teacher_prompt_column,
            "--max-teacher-prompt-tokens needs --teacher-prompt-column.",
        ),
        (
            "eval/" in config.keep_best and not config.has_eval_data,
            f"--keep-best {config.keep_best} needs --eval-data.",
        ),
        (config.eval_every and not config.has_eval_data, "--eval-every needs --eval-data."),
        (config.lora_targets and not config.lora_rank, "--lora-targets needs --lora-rank."),
        (config.virtual_stages > 1 and config.pp == 1, "--virtual-stages needs --pp of 2 or more."),
        (config.critic_warmup and not config.has_critic, "--critic-warmup needs a critic: use --algo ppo."),
        (config.critic_model and not config.has_critic, "--critic-model needs a critic: use --algo ppo."),
        (not any(config.task_weights.values()), "Every task has the weight 0. Make one larger."),
        (
            retiring and config.samples_per_prompt == 1,
            "--retire-above judges a prompt by a group, so --samples-per-prompt must be at least 2.",
        ),
        (
            retiring and all(task.makes_own_prompts and not task.data for task in retiring),
            "--retire-above needs --data: without rows, every episode has a new prompt. Give some, or leave it out.",
        ),
    ]
    for name in NOT_INHERITED if config.tasks else ():
        rules.append((getattr(config, name), f"With tasks, each has its own {name}. Move {flag(name)} into a task."))
    for name in ("max_num_seqs", "max_num_batched_tokens"):  # the memory plan reads these
        limit = config.engine_options.get(name, 1)
        rules.append((type(limit) is not int or limit < 1, f"--engine-options: {name} must be a whole number above 0."))
    return [message for broken, message in rules if broken]
