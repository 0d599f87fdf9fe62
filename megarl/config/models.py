"""Settings of the models, and of how they are spread over the ranks."""

from typing import Any, Literal

from megarl.config.fields import Amount, Count, Section, Whole, setting


class ModelSettings(Section):
    """Models"""

    # A resume compares the models by their content, so their paths may change.
    model: str = setting(
        "", "The policy: a hub id, a Hugging Face folder or a Megatron checkpoint. Required.", resume="free"
    )
    critic_model: str = setting(
        "", "What the critic starts from: a language or reward model. Default: --model.", resume="free"
    )
    reference_model: str = setting("", "The model that --kl-coef measures against. Default: --model.", resume="free")
    teacher_model: str = setting("", "A model to distil from, with the same tokenizer.", resume="free")
    dtype: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", "auto is bfloat16 on a GPU, float32 otherwise.", resume="fixed"
    )
    lora_rank: Whole = setting(
        0, "Train LoRA adapters of this rank and freeze the rest. 0 trains every weight.", resume="fixed"
    )
    lora_alpha: Amount = setting(0.0, "Adapters are scaled by alpha / rank. Default: twice the rank.", resume="fixed")
    lora_targets: list[str] = setting(
        [], "Projections to adapt, such as q_proj v_proj. Default: all that can be.", resume="fixed"
    )
    lora_export: Literal["merged", "adapter"] = setting(
        "merged",
        "A LoRA run always writes adapter/ for PEFT; merged also writes the whole model to hf/.",
        resume="free",
    )
    train_vision: bool = setting(False, "Train the vision tower too, all of it even with LoRA.", resume="fixed")
    moe_balance_coef: Amount = setting(0.0, "Weight of the experts' load-balancing loss.")


class LayoutSettings(Section):
    """Layout"""

    layout: Literal["given", "auto"] = setting(
        "given",
        "auto: the planner's fastest, with the flags below that are given staying fixed. given: those flags; with "
        "none of them, plain data parallelism where that fits, and otherwise auto.",
        resume="free",
    )
    tp: Count = setting(1, "Tensor parallel size. Above 1, sequence parallelism is on too.", resume="free")
    pp: Count = setting(1, "Pipeline stages. The ranks left after --tp x --cp x --pp are data parallel.", resume="free")
    cp: Count = setting(
        1, "Context parallel size: ranks that share each sequence. --tp x --cp divides the heads.", resume="free"
    )
    ep: Count = setting(
        1, "Expert parallel size, for MoE models. It divides --cp x the data parallel size.", resume="free"
    )
    rollout_tp: Whole = setting(0, "Ranks in each vLLM engine. Default: --tp.", resume="free")
    rollout_dp: Count = setting(
        1,
        "Attention replicas inside one engine, whose experts are spread over all --rollout-tp x this many ranks.",
        resume="free",
    )
    virtual_stages: Count = setting(
        1, "Model chunks on each stage. Above 1, the interleaved schedule runs.", resume="free"
    )
    stage_layers: list[Count] = setting(
        [], "Layers in each chunk, in model order. Default: as even as can be.", resume="free"
    )
    mean_prompt_tokens: Amount = setting(
        0.0,
        "The expected length of a prompt, for predicting time and choosing a layout. "
        "Default: half of its limit, or a quarter of --max-tokens.",
        resume="free",
    )
    mean_new_tokens: Amount = setting(0.0, "The same for a response. Default: likewise.", resume="free")
    planned: dict[str, Any] = setting(
        {},
        "Written by a run: its hardware, and what the planner chose there. A recipe's setting that has the value "
        "recorded here counts as not given.",
        resume="free",
    )
