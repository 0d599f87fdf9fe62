"""The summary of a job that is printed at its start."""

from megarl.families.model_weights import parameter_count
from megarl.planning.estimate import GIB
from megarl.roles import POLICY
from megarl.startup.preparation import Prepared


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _turns(prepared: Prepared) -> str:
    config = prepared.config
    plain = prepared.config.plain()
    if not config.has_episodes:
        return ""
    parts = [f"up to {config.max_turns}" if config.max_turns else "as many as fit"]
    parts += [f"{name} {plain[name]}" for name in ("agent", "environment") if plain[name]]
    if names := {tool["function"]["name"] for tools in prepared.inputs.template.tools.values() for tool in tools}:
        parts.append(f"tools {', '.join(sorted(names))}")
    return "; ".join(parts)


def overview(prepared: Prepared) -> str:
    config = prepared.config
    estimate = prepared.estimate
    grid = prepared.estimate.grid
    policy = estimate.models[POLICY]
    on_gpu = bool(estimate.hardware.gpu_bytes)
    others = [role.name for role in estimate.models if role != POLICY]
    lora = f", {parameter_count(policy, True) / 1e6:,.1f} M trained with LoRA" if policy.lora else ""
    updates = config.updates_per_step
    passes = config.passes_per_step
    rewards = zip(prepared.inputs.rewards, config.reward_weights, strict=True)
    terms = [reward.name if weight == 1 else f"{weight:g} x {reward.name}" for reward, weight in rewards]
    if config.makes_own_prompts:
        terms.append("the agent's own" if config.agent else "the environment's own")
    if config.teacher_role:
        reads = f", which reads the column {config.teacher_prompt_column}" if config.teacher_prompt_column else ""
        terms.append(
            f"{config.teacher_coef:g} x the log-probs of {config.teacher_model or 'the starting model'}{reads}"
        )
    offloads = []
    if config.optimizer_offload == "on":
        offloads.append("optimizer on the host")
    if config.recompute == "on":
        offloads.append(
            f"{config.recompute_layers} layers a stage recomputed" if config.recompute_layers else "recompute"
        )
    if config.weight_offload != "off":
        offloads.append(f"{config.weight_offload} weights offloaded when idle")
    rows = {
        "Model": f"{config.model}, {parameter_count(policy) / 1e6:,.0f} M parameters in {config.dtype}{lora}"
        + (f"; also {', '.join(others)}" if others else ""),
        "Layout": f"{_count(grid.size, 'GPU' if on_gpu else 'CPU rank')} = "
        + f"tensor {grid.tp} x pipeline {grid.pp} x data {grid.dp}"
        + (f" x context {grid.cp}" if grid.cp > 1 else "")
        + (f" (expert {grid.ep})" if grid.ep > 1 else "")
        + f"; {_count(grid.engines, 'vLLM engine')} of {_count(grid.rollout_tp, 'rank')}",
        "Step": f"{_count(config.prompts_per_step, 'prompt')} x {config.samples_per_prompt} = "
        f"{_count(config.samples_per_step, 'sample')} of up to {config.max_new_tokens} tokens, for "
        f"{_count(updates * passes, f'{config.algo} update')} of {config.samples_per_step / updates:g} samples",
        "Turns": _turns(prepared),
        "Reward": " + ".join(terms)
        + "".join(
            f"; {reward.name} sees {reward.input_description}"
            for reward in prepared.inputs.rewards
            if reward.input_description
        ),
        "Run": f"{_count(prepared.length.total_steps, 'step')} over {_count(len(prepared.prompts), 'prompt')}"
        + (f", with {len(prepared.held_out):,} held out" if prepared.held_out else "")
        + (f"; resuming after step {prepared.progress.step}" if prepared.progress.step else ""),
        "Memory": f"about {estimate.peak() / GIB:.1f} GiB a rank, {estimate.kv_bytes / GIB:.3g} GiB of KV cache; "
        + ", ".join([f"{config.micro_batch_tokens:,} tokens a pass", *offloads]),
        "Output": f"{config.out}, with the libraries' messages in logs/",
    }
    return "\n".join(f"{name:7}{text}" for name, text in rows.items() if text)
