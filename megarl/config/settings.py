"""Every training setting. A field here is a flag, a recipe key, its help and its line in the docs."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, le=10**9)]
Whole = Annotated[int, Field(ge=0, le=10**9)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Switch = Literal["auto", "on", "off"]


def setting[T](default: T, text: str) -> T:
    return Field(default, description=text)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelSettings(Section):
    """Models"""

    model: str = setting("", "The policy: a hub id, a Hugging Face folder or a Megatron checkpoint. Required.")
    critic_model: str = setting("", "What the critic starts from: a language or reward model. Default: --model.")
    dtype: Literal["auto", "bfloat16", "float32"] = setting("auto", "auto is bfloat16 on a GPU, float32 otherwise.")
    lora_rank: Whole = setting(0, "Train LoRA adapters of this rank and freeze the rest. 0 trains every weight.")
    lora_alpha: Amount = setting(0.0, "Adapters are scaled by alpha / rank. Default: twice the rank.")
    lora_targets: list[str] = setting([], "Projections to adapt, such as q_proj v_proj. Default: all that can be.")
    lora_export: Literal["merged", "adapter"] = setting(
        "merged", "A LoRA run always writes adapter/ for PEFT; merged also writes the whole model to hf/."
    )
    moe_balance_coef: Amount = setting(0.0, "Weight of the experts' load-balancing loss.")


class LayoutSettings(Section):
    """Layout"""

    tp: Count = setting(1, "Tensor parallel size. Above 1, sequence parallelism is on too.")
    pp: Count = setting(1, "Pipeline stages. The ranks left after --tp x --pp are data parallel.")
    ep: Count = setting(1, "Expert parallel size, for MoE models. It divides the data parallel size.")
    rollout_tp: Whole = setting(0, "Ranks in each vLLM engine. Default: --tp.")
    virtual_stages: Count = setting(1, "Model chunks on each stage. Above 1, the interleaved schedule runs.")
    stage_layers: list[Count] = setting([], "Layers in each chunk, in model order. Default: as even as can be.")


class DataSettings(Section):
    """Data"""

    data: list[str] = setting([], "JSONL, JSON, Parquet or CSV files, data set folders, or hub ids. Required.")
    eval_data: list[str] = setting([], "Held-out prompts, in the same forms.")
    data_split: str = setting("train", "The split to read when --data is a folder or a hub id.")
    eval_split: str = setting("test", "The split to read when --eval-data is a folder or a hub id.")
    prompt_column: str = setting("", "Default: the first of prompt, messages, question, problem, input.")
    answer_column: str = setting(
        "", "Default: the first of reward_model.ground_truth, answer, solution, label, ground_truth."
    )
    system_prompt: str = setting("", "Text, or a file holding it, for chats that have no system message.")
    chat_template: str = setting("auto", "auto for the model's own, none for plain text, or a Jinja file.")
    chat_template_kwargs: dict[str, Any] = setting({}, "Template variables, such as '{\"enable_thinking\": false}'.")
    max_prompt_tokens: Count = setting(1024, "The longest prompt, measured after the template.")
    overlong_prompts: Literal["drop", "truncate", "refuse"] = setting(
        "drop", "What to do with longer prompts. truncate keeps their end."
    )
    shuffle: bool = setting(True, "Go through the data in a new seeded order in each epoch.")


class RolloutSettings(Section):
    """Rollouts"""

    prompts_per_step: Count = setting(64, "Prompts in a step, counted over the whole job.")
    samples_per_prompt: Count = setting(8, "Responses to each prompt. 1 by default with a critic.")
    max_new_tokens: Count = setting(1024, "The longest response.")
    temperature: Positive = setting(1.0, "Used for sampling and for every log-prob in the loss.")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = setting(0, "Decides data order, samples and new weights.")
    sampling_options: dict[str, Any] = setting({}, "Further vLLM SamplingParams, such as '{\"top_p\": 0.95}'.")
    engine_options: dict[str, Any] = setting({}, "Further vLLM EngineArgs, such as '{\"max_num_seqs\": 128}'.")


class RewardSettings(Section):
    """Rewards"""

    reward: list[str | Callable[..., Any]] = setting(
        [],
        "One or more of: math, format, countdown, length, file.py:name, package.module:name, "
        "model:ID_OR_FOLDER, or a server's URL. Required.",
    )
    reward_weights: list[float] = setting([], "One weight for each reward. Default: 1 each.")
    reward_form: list[Literal["auto", "trl", "verl", "swift"]] = setting(
        [], "How to call each reward function; one value serves for all. Default: told from its parameter names."
    )
    reward_text: Literal["response", "full"] = setting("response", "full puts the prompt before the response.")
    reward_special_tokens: bool = setting(False, "Keep special tokens in the text that reward functions see.")
    reward_label: str = setting("", "The label whose logit is a reward model's score. Default: the last.")
    reward_timeout: Positive = setting(60.0, "Seconds allowed for one sample; a batched call gets ten times this.")
    reward_workers: Count = setting(2, "Processes for each engine that run per-sample rewards.")
    max_reward_failures: Share = setting(0.5, "Stop when a reward fails on more than this share of three steps.")


class AlgorithmSettings(Section):
    """Algorithm"""

    algo: Literal["grpo", "ppo", "dapo", "dr_grpo", "gspo", "rloo", "reinforce_pp", "cispo"] = setting(
        "grpo", "A preset for the choices below. The defaults shown are grpo's."
    )
    advantage: Literal["group_norm", "group_mean", "leave_one_out", "batch_norm", "gae"] = setting(
        "group_norm", "How rewards become advantages. gae trains a critic."
    )
    ratio: Literal["token", "sequence"] = setting("token", "The importance ratio: each token's, or their mean's.")
    clipping: Literal["objective", "weight"] = setting("objective", "Clip as PPO does, or the weight as CISPO does.")
    aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "constant"] = setting(
        "token_mean", "How token losses become an update's loss."
    )
    clip_low: Amount = setting(0.2, "The ratio is clipped below 1 minus this.")
    clip_high: Amount = setting(0.2, "The ratio is clipped above 1 plus this.")
    kl_coef: Amount = setting(0.0, "Weight of the KL term against the starting model. 0 loads no reference.")
    kl_in: Literal["loss", "reward"] = setting("loss", "Where the KL term goes.")
    kl_target: Amount = setting(0.0, "Adapt --kl-coef towards this KL for each response, in nats. 0 keeps it fixed.")
    kl_horizon: Count = setting(10000, "Samples over which the adaptive coefficient moves by about a fifth.")
    entropy_coef: Amount = setting(0.0, "Weight of the entropy bonus.")
    tis_cap: Amount = setting(0.0, "Weigh tokens by trainer / engine probability, at most this. 0 is off.")
    gamma: Share = setting(1.0, "Discount for each token, for gae and batch_norm.")
    gae_lambda: Share = setting(0.95, "GAE's lambda.")
    value_clip: Amount = setting(0.2, "How far a value may move from its rollout value in the loss. 0 is off.")
    critic_warmup: Whole = setting(0, "Steps at the start in which only the critic learns.")
    updates_per_step: Count = setting(1, "Disjoint mini-batches cut from a step's samples; one update each.")
    passes_per_step: Count = setting(1, "How often those mini-batches are gone through.")
    resample_rounds: Whole = setting(0, "Dynamic sampling: extra rounds that replace groups with equal rewards.")
    overlong_share: Share = setting(0.0, "The last share of --max-new-tokens over which a penalty grows from 0.")
    overlong_penalty: Amount = setting(1.0, "That penalty at full length.")
    max_logprob_gap: Amount = setting(0.1, "Stop when trainer and engine differ by this on average. 0 or off: never.")


class OptimizerSettings(Section):
    """Optimizer"""

    lr: Amount = setting(1e-6, "AdamW's learning rate. Betas are 0.9 and 0.999, epsilon 1e-8.")
    critic_lr: Amount = setting(1e-5, "The critic's learning rate.")
    weight_decay: Amount = setting(0.0, "Decoupled weight decay, on matrices and not on norms or biases.")
    grad_clip: Amount = setting(1.0, "The largest gradient norm. 0 is off.")
    lr_schedule: Literal["constant", "linear", "cosine"] = setting("constant", "The rate's course after warm-up.")
    warmup_steps: Whole = setting(0, "Steps over which the rate rises linearly.")
    min_lr_share: Share = setting(0.0, "Where linear and cosine end, as a share of the rate.")


class MemorySettings(Section):
    """Memory and speed"""

    micro_batch_tokens: Whole = setting(0, "Tokens packed into one pass. Never changes the result. Default: planned.")
    recompute: Switch = setting("auto", "Recompute activations in backward instead of keeping them.")
    optimizer_offload: Switch = setting("auto", "Keep master weights and moments in host memory, and step there.")
    weight_offload: Literal["auto", "off", "frozen", "all"] = setting(
        "auto", "Which models wait in host memory between their turns: none, reference and reward models, or all."
    )
    kv_cache_gib: Amount = setting(0.0, "The engine's KV cache on each device. Default: what the plan leaves free.")
    bucket_mib: Positive = setting(64.0, "The most that a rank sends or receives at once in a weight sync.")
    memory_check: bool = setting(True, "Refuse a job that is not expected to fit.")


class RunSettings(Section):
    """The run"""

    out: str = setting("", "The run folder. The same command on the same folder resumes. Required.")
    steps: Whole = setting(0, "The run's length in steps. Default: --epochs decides.")
    epochs: Amount = setting(0.0, "The run's length in passes over the data. Default: 1, unless --steps is given.")
    save_every: Whole = setting(50, "Steps between checkpoints. One is always saved at the end.")
    keep_checkpoints: Whole = setting(2, "How many to keep. 0 keeps all.")
    accept_changes: bool = setting(False, "Resume even though the data or a setting that shapes the run has changed.")
    eval_every: Whole = setting(0, "Steps between evaluations. There is always one at the start and at the end.")
    eval_samples: Count = setting(1, "Responses to each held-out prompt. 1 is greedy; more are sampled, for pass@k.")
    pass_reward: float = setting(1.0, "The reward at which a held-out response counts as a pass.")
    save_rollouts: bool = setting(False, "Write every sample to rollouts/.")
    tensorboard: bool = setting(False, "Also log to tensorboard/ in the run folder.")
    wandb_project: str = setting("", "Also log to this Weights & Biases project.")
    timeout_minutes: Count = setting(30, "How long a rank waits for the others.")
    save_timeout_minutes: Count = setting(120, "The same, while downloading, loading, saving and exporting.")
    deadline: Amount = setting(0.0, "Save and stop before this Unix time. Default: the end of the Slurm allocation.")


SECTIONS = (
    ModelSettings,
    LayoutSettings,
    DataSettings,
    RolloutSettings,
    RewardSettings,
    AlgorithmSettings,
    OptimizerSettings,
    MemorySettings,
    RunSettings,
)


class Config(
    RunSettings,
    MemorySettings,
    OptimizerSettings,
    AlgorithmSettings,
    RewardSettings,
    RolloutSettings,
    DataSettings,
    LayoutSettings,
    ModelSettings,
):
    """All sections under flat names. A part of the trainer asks for the one section that it needs."""

    @property
    def max_tokens(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    def replace(self, **changes: Any) -> "Config":
        return self.model_copy(update=changes)

    def plain(self) -> dict[str, Any]:
        """The settings as YAML and JSON can hold them. A reward callable is recorded by its name."""
        values = {name: getattr(self, name) for name in type(self).model_fields}
        values["reward"] = [spec if isinstance(spec, str) else callable_name(spec) for spec in self.reward]
        return values


def callable_name(function: Any) -> str:
    named = function if hasattr(function, "__name__") else getattr(function, "func", type(function))
    return f"{named.__module__}:{named.__name__}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
