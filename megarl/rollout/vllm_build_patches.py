"""What must be in place while vLLM builds a model, since it compiles the model at once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import torch

from megarl.families.architecture import Architecture
from megarl.families.model_weights import engine_float32_names


def language_config(arch: Architecture, config: Any) -> Any:
    """vLLM's `hf_overrides`: the language model alone, with its weights as the bridge writes them."""
    from transformers import CONFIG_MAPPING

    text = _plain(arch, config).get_text_config()
    text.update({"architectures": [f"{arch.class_prefix}ForCausalLM"], "tie_word_embeddings": arch.tied})
    for name in ("mrope_section", "mrope_interleaved"):  # text has the same position on every axis
        (getattr(text, "rope_parameters", None) or {}).pop(name, None)
    if getattr(text, "use_bidirectional_attention", None):  # for images. It would limit vLLM's choice of kernels
        text.use_bidirectional_attention = None
    if text is not config and arch.text_type:  # vLLM picks some of its code by the config's class
        text = CONFIG_MAPPING[arch.text_type].from_dict(text.to_dict() | {"model_type": arch.text_type})
    return _with_rounding(arch, text)


def whole_config(arch: Architecture, config: Any) -> Any:
    """The same, for a job with images."""
    assert arch.vision
    config.update({"architectures": [type(arch.vision.config).__name__.replace("Config", "ForConditionalGeneration")]})
    config.get_text_config().update({"tie_word_embeddings": arch.tied})
    getattr(config.get_text_config(), "rope_parameters", {}).update(arch.vision.rope_fields)  # first comes a blank one
    return _with_rounding(arch, _plain(arch, config))


def _plain(arch: Architecture, config: Any) -> Any:
    # vLLM takes the length to include YaRN's factor, and some model cards leave it without.
    config.get_text_config().update({"max_position_embeddings": arch.context} | dict(arch.engine_config))
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _with_rounding(arch: Architecture, config: Any) -> Any:
    if arch.engine_fp8:
        from megarl.rollout.vllm_fp8 import quantization_config  # it imports vLLM's layers

        config.quantization_config = quantization_config(arch)
    return config


def _extend_yarn_table(module: Any, context: int) -> None:
    """vLLM's table ends at YaRN's original length times its factor. A config may allow more, and would read past it."""
    is_yarn = hasattr(module, "beta_fast") and not hasattr(module, "mrope_section")  # with images it has room to spare
    if is_yarn and hasattr(module, "cos_sin_cache") and len(module.cos_sin_cache) < context:
        frequencies = module._compute_inv_freq(module.scaling_factor)
        angles = torch.outer(torch.arange(context).to(frequencies), frequencies)
        module.cos_sin_cache = (torch.cat([angles.cos(), angles.sin()], 1) * module.mscale).to(module.cos_sin_cache)


@contextmanager
def _float32_routers() -> Iterator[None]:
    """Makes vLLM build its routers in float32. On a GPU each chooses its kernels by the type that it is built with."""
    from vllm.model_executor.layers.fused_moe import GateLinear

    real = GateLinear.__init__
    GateLinear.__init__ = partialmethod(real, params_dtype=torch.float32)
    try:
        yield
    finally:
        GateLinear.__init__ = real


@contextmanager
def constructing(arch: Architecture) -> Iterator[None]:
    from vllm.distributed import parallel_state
    from vllm.distributed.aux_output_connector import worker

    attributes = {name: values for block in arch.blocks for name, values in block.engine_attributes.items()}
    in_float32 = {name.split(".", 3)[3] for name in engine_float32_names(arch)}  # by their names within a layer

    def adjust(_: Any, name: str, module: Any) -> None:
        if module is not None:
            vars(module).update(attributes.get(name, {}))
            _extend_yarn_table(module, arch.context)
            for path, parameter in module.named_parameters(name) if in_float32 else ():
                if path in in_float32:
                    parameter.data = parameter.data.float()

    def new_group(*args: Any, **options: Any) -> Any:
        """Unless the experts are spread over replicas, their own group would open NCCL and never use it."""
        is_used = options["group_name"] != "ep" or options["use_all2all"]
        return make_group(*args, **options | {"use_device_communicator": is_used})

    make_group = parallel_state.init_model_parallel_group
    parallel_state.init_model_parallel_group = new_group
    # vLLM keeps the experts' record on an engine's first rank. Here every rank has a scheduler, which asks for it.
    real = worker.get_tp_group
    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)
    try:
        with (
            torch.nn.modules.module.register_module_module_registration_hook(adjust),
            _float32_routers() if any(block.router_keeps_float32 for block in arch.expert_blocks) else nullcontext(),
            arch.building_engine(),
            arch.vision.building_engine() if arch.vision else nullcontext(),
        ):
            yield
    finally:
        worker.get_tp_group = real
        parallel_state.init_model_parallel_group = make_group
