"""PEFT as the oracle of LoRA. Nothing here imports megarl."""

import peft
import torch

# The linear layers of a decoder layer that only score or gate, or that lead into and out of latent experts.
NOT_ADAPTED = ("shared_expert_gate", "router.proj", "_latent_proj", "per_layer_input_gate", "per_layer_projection")
NOT_ADAPTED += ("mixer.out_proj",)  # PEFT refuses Mamba2's


def adapted(model, rank, alpha, targets=()):
    """Returns PEFT's model with random adapters on every projection of the layers, or on those with these names."""

    def is_wanted(name):
        return "layers." in name and name.endswith(tuple(targets) or "") and not name.endswith(NOT_ADAPTED)

    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    stacks = [name for name, parameter in model.named_parameters() if ".experts." in name and parameter.dim() == 3]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=list(filter(is_wanted, linears)),
        target_parameters=list(filter(is_wanted, stacks)) or None,
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


def by_expert(model, name, value):
    """Cuts one of PEFT's stacked A or B, or its gradient, into each expert's, by the names that checkpoints use."""
    path, half = name.split(".lora_")
    wrapper = model.get_submodule(path)
    module = path.removeprefix("base_model.model.").replace(".base_layer", "")
    parameter, count = wrapper.parameter_name, wrapper.num_experts
    names = {"gate_up_proj": ["gate_proj", "up_proj"]}
    if model.config.model_type in ("mixtral", "minimax_m2"):
        module = module.replace(".mlp.", ".block_sparse_moe.")
        names = {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}
    parts = names.get(parameter, [parameter]) if wrapper.get_base_layer().is_concatenated else [parameter]
    if half.startswith("A"):
        own = parameter if parts[1:] else parts[0]
        return {f"{module}.{e}.{own}.lora_A.weight": rows.clone() for e, rows in enumerate(value.chunk(count))}
    return {
        f"{module}.{expert}.{part}.lora_B.weight": rows.clone()
        for expert in range(count)
        for part, rows in zip(parts, value[:, expert::count].chunk(len(parts)), strict=True)
    }
