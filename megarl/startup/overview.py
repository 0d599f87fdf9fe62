"""The summary of a job that is printed at its start."""

from megarl.config.root_config import Config
from megarl.config.tasks import UNNAMED
from megarl.data.example_display import marked
from megarl.families.model_weights import parameter_count
from megarl.planning.estimate import GIB
from megarl.roles import POLICY
from megarl.startup.preparation import Prepared
from megarl.startup.task_checks import TaskInputs


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _turns(config: Config, inputs: TaskInputs) -> str:
    if not config.has_episodes:
        return ""
    plain = config.plain()
    parts = [f"up to {config.max_turns}" if config.max_turns else "as many as fit"]
    parts += [f"{name} {plain[name]}" for name in ("agent", "agent_command", "environment") if plain[name]]
    if names := {tool["function"]["name"] for tools in inputs.template.tools.values() for tool in tools}:
        parts.append(f"tools {', '.join(sorted(names))}")
    return "; ".join(parts)


def _reward(config: Config, inputs: TaskInputs) -> str:
    rewards = zip(inputs.rewards, config.reward_weights, strict=True)
    terms = [reward.name if weight == 1 else f"{weight:g} x {reward.name}" for reward, weight in rewards]
    if config.makes_own_prompts:
        terms.append(f"the {config.episode_kind}'s own")
    if config.teacher_role:
        reads = f", which reads the column {config.teacher_prompt_column}" if config.teacher_prompt_column else ""
        terms.append(
            f"{config.teacher_coef:g} x the log-probs of {config.teacher_model or 'the starting model'}{reads}"
        )
    inputs_seen = (f"; {one.name} sees {one.input_description}" for one in inputs.rewards if one.input_description)
    return " + ".join(terms) + "".join(inputs_seen)


def _task(prepared: Prepared, name: str) -> str:
    config = prepared.config.by_task[name]
    inputs = prepared.inputs.tasks[name]
    weights = prepared.config.task_weights
    prompts = f", from {_count(len(prepared.train_data[name]), 'row')}" if config.data else ""
    parts = [f"{name}: {weights[name] / sum(weights.values()):.0%} of the prompts{prompts}"]
    parts += [f"up to {config.max_new_tokens} tokens", f"reward {_reward(config, inputs)}"]
    return "; ".join(parts + ([f"turns {_turns(config, inputs)}"] if config.has_episodes else []))


def _rl_rows(prepared: Prepared) -> dict[str, str]:
    config = prepared.config
    updates = config.updates_per_step
    passes = config.passes_per_step
    rows = {
        "Step": f"{_count(config.prompts_per_step, 'prompt')} x {config.samples_per_prompt} = "
        f"{_count(config.samples_per_step, 'sample')} of up to {config.longest_response} tokens, for "
        f"{_count(updates * passes, f'{config.algo} update')} of {config.samples_per_step / updates:g} samples",
    }
    if config.tasks:
        return rows | {"Tasks": f"\n{'':7}".join(_task(prepared, name) for name in config.by_task)}
    inputs = prepared.inputs.tasks[UNNAMED]
    return rows | {"Turns": _turns(config, inputs), "Reward": _reward(config, inputs)}


def _held_out(prepared: Prepared) -> int:
    held_out = prepared.held_out or {}
    return sum(map(len, held_out.values())) if isinstance(held_out, dict) else len(held_out)


def _offline_rows(prepared: Prepared) -> dict[str, str]:
    config = prepared.config
    reference = config.reference_model or "the starting model"
    losses = {
        "sft": "the mean over an update's target tokens",
        "dpo": f"DPO's {config.loss}, with beta {config.beta:g}, against {reference}"
        + (f"; plus {config.sft_coef:g} x the chosen side's supervised loss" if config.sft_coef else ""),
        "rm": "Bradley-Terry"
        + (f"; plus {config.center_coef:g} x the squared sum of a pair's scores" if config.center_coef else ""),
    }
    return {
        "Step": f"one update on {_count(config.batch_size, _unit(prepared))} of up to {config.max_tokens:,} tokens",
        "Loss": losses[config.method],
    }


def _unit(prepared: Prepared) -> str:
    return {"rl": "prompt", "sft": "example"}.get(prepared.config.method, "pair")


def overview(prepared: Prepared) -> str:
    config = prepared.config
    estimate = prepared.estimate
    grid = prepared.estimate.grid
    policy = estimate.models[POLICY]
    on_gpu = bool(estimate.hardware.gpu_bytes)
    others = [] if config.is_offline else [role.name for role in estimate.models if role != POLICY]
    lora = f", {parameter_count(policy, True) / 1e6:,.1f} M trained with LoRA" if policy.lora else ""
    engines = f"; {_count(grid.size // grid.engine_size, 'vLLM engine')} of {_count(grid.engine_size, 'rank')}"
    if grid.rollout_dp > 1:
        engines += f", in {grid.rollout_dp} attention replicas"
    cache = "" if config.is_offline else f", {estimate.kv_bytes / GIB:.3g} GiB of KV cache"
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
        + ("" if config.is_offline else engines)
        + ("; the planner's choice" if config.layout == "auto" else ""),
        **(_offline_rows if config.is_offline else _rl_rows)(prepared),
        "Run": f"{_count(prepared.length.total_steps, 'step')} over {_count(prepared.length.prompts, _unit(prepared))}"
        + (f", with {_held_out(prepared):,} held out" if prepared.held_out else "")
        + (f"; resuming after step {prepared.progress.step}" if prepared.progress.step else ""),
        "Memory": f"about {estimate.peak() / GIB:.1f} GiB a rank{cache}; "
        + ", ".join([f"{config.micro_batch_tokens:,} tokens a pass", *offloads]),
        "Output": f"{config.out}, with the libraries' messages in logs/",
    }
    lines = [f"{name:7}{text}" for name, text in rows.items() if text]
    if config.is_offline:
        lines.append(marked(prepared.train_data[0], prepared.inputs.template.tokenizer))
    return "\n".join(lines)
