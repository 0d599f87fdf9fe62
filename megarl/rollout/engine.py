"""This rank's shard of a vLLM engine. Ids go in; ids and log-probs come out."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from megarl.config.rollout import RolloutSettings
from megarl.config.settings import Config
from megarl.console import progress
from megarl.errors import RunError, first_line, suggest
from megarl.planning.estimate import engine_limits
from megarl.runtime import cpu, device, world
from megarl.samples import Response
from megarl.weights.model_files import ModelFiles

_OWN_SAMPLING = {
    **dict.fromkeys(("logprobs", "prompt_logprobs", "flat_logprobs", "detokenize", "output_kind"), "megarl sets it"),
    "n": "use --samples-per-prompt",
    "temperature": "use --temperature",
    "seed": "use --seed",
    "max_tokens": "use --max-new-tokens",
    **dict.fromkeys(("stop", "bad_words", "structured_outputs"), "the engine never sees text; use stop_token_ids"),
}
_OWN_ENGINE = {
    **dict.fromkeys(("model", "tokenizer", "dtype", "seed", "load_format", "hf_overrides"), "megarl sets it"),
    **dict.fromkeys(("distributed_executor_backend", "enable_sleep_mode", "logprobs_mode"), "megarl sets it"),
    **dict.fromkeys(("skip_tokenizer_init", "generation_config", "override_generation_config"), "megarl sets it"),
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), "use --rollout-tp"),
    **dict.fromkeys(
        ("gpu_memory_utilization", "kv_cache_memory_bytes"), "it is planned; to override, use --kv-cache-gib"
    ),
    **dict.fromkeys(
        (
            "quantization",
            "enable_lora",
            "enable_expert_parallel",
            "moe_backend",
            "speculative_config",
            "cpu_offload_gb",
        ),
        "the weight bridge needs vLLM's plain parameters",
    ),
    "max_model_len": "use --max-prompt-tokens and --max-new-tokens",
    "scheduling_policy": "priorities depend on each rank's clock, and an engine's ranks must agree",
}


class Request(NamedTuple):
    prompt_ids: list[int]
    seed: int


def option_problems(settings: RolloutSettings, on_gpu: bool = False) -> list[str]:
    if not settings.engine_options and not settings.sampling_options:
        return []
    from vllm import EngineArgs, SamplingParams

    problems = []
    engine_names = [field.name for field in dataclasses.fields(EngineArgs)]
    for flag, options, own, known in (
        ("--engine-options", settings.engine_options, _OWN_ENGINE, engine_names),
        ("--sampling-options", settings.sampling_options, _OWN_SAMPLING, SamplingParams.__struct_fields__),
    ):
        for name in options:
            if name in own:
                problems.append(f"{flag} cannot set {name}: {own[name]}.")
            elif name not in known:
                problems.append(f"{flag}: vLLM has no option {name}.{suggest(name, known)}")
            elif own is _OWN_SAMPLING and not on_gpu and name not in cpu.SAMPLING_OPTIONS:
                problems.append(f"{flag}: {name} needs a GPU. Without one there are {', '.join(cpu.SAMPLING_OPTIONS)}.")
    if not problems:
        try:
            SamplingParams(max_tokens=settings.max_new_tokens, **settings.sampling_options)
        except Exception as error:
            problems.append(f"--sampling-options: {first_line(error)}")
    return problems


def _response(output: Any) -> Response:
    if output.finish_reason not in ("stop", "length"):
        raise RunError(f"vLLM ended a response with the reason {output.finish_reason}.")
    logprobs = torch.tensor([output.logprobs.logprobs[start] for start in output.logprobs.start_indices])
    return Response(torch.tensor(list(output.token_ids)), logprobs, torch.ones_like(logprobs))


class Engine:
    """Every rank of an engine must make the same calls in the same order. It starts asleep, with no weights."""

    def __init__(self, config: Config, files: ModelFiles, engines: int) -> None:
        from vllm import EngineArgs, LLMEngine

        sequences, batched_tokens = engine_limits(config, engines)
        timeout = int(world.timeout().total_seconds())
        options: dict[str, Any] = {
            "tensor_parallel_size": config.rollout_tp,
            "distributed_executor_backend": "external_launcher",
            "distributed_timeout_seconds": timeout,
            "cpu_distributed_timeout_seconds": timeout,
            "dtype": config.dtype,
            "seed": 0,
            "disable_log_stats": True,
            "load_format": "dummy",  # the weights come over the bridge
            "hf_overrides": {"architectures": [f"{files.architecture.family.name}ForCausalLM"]},
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # the model's own must not change the sampling
            "logprobs_mode": "raw_logprobs",
            "max_model_len": config.max_tokens,
            "max_num_seqs": sequences,
            "max_num_batched_tokens": batched_tokens,
            "enable_prefix_caching": True,  # a group's prompt is prefilled once
            "enable_sleep_mode": True,
            "kv_cache_memory_bytes": int(config.kv_cache_gib * 2**30),
            "gpu_memory_utilization": 0.05,  # only checked against free memory, once the bytes are given
            "enforce_eager": not device.is_gpu(),
        }
        if files.architecture.experts and device.is_gpu():
            options["moe_backend"] = "triton"  # the default kernels rearrange expert weights
        self.llm = LLMEngine.from_engine_args(EngineArgs(model=str(files.folder), **options | config.engine_options))
        self.model = self.llm.apply_model(lambda model: model)[0]
        self.model.logits_processor.register_forward_hook(self._apply_temperature)
        self.temperature, self.max_new_tokens, self.drawn = 1.0, config.max_new_tokens, 0
        self.sampling = dict(config.sampling_options)
        ends = [] if self.sampling.get("ignore_eos") else files.end_tokens
        self.sampling["stop_token_ids"] = sorted({*ends, *self.sampling.get("stop_token_ids", ())})
        self.sleep()

    def _apply_temperature(self, _: Any, __: Any, logits: torch.Tensor | None) -> torch.Tensor | None:
        """vLLM's raw log-probs leave out temperature, and its processed ones are renormalised after top-p and top-k.
        With the temperature applied here, the raw ones describe the same distribution as the trainer's."""
        self.drawn = 0 if logits is None else len(logits)
        return logits if logits is None or self.temperature in (0, 1) else logits.float() / self.temperature

    def generate(self, requests: list[Request], temperature: float) -> Iterator[tuple[int, Response, bool]]:
        """Yields (request number, response, whether an end token stopped it) as each finishes. 0 is greedy."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, self.temperature = self.llm, temperature
        for number, request in enumerate(requests):
            sampling = SamplingParams(
                temperature=1.0 if temperature else 0.0,
                max_tokens=self.max_new_tokens,
                seed=request.seed,
                logprobs=0,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
                **self.sampling,
            )
            engine.add_request(str(number), {"prompt_token_ids": request.prompt_ids}, sampling)
        # Progress is in tokens, since no sample finishes for a long while. One that ends early counts in full.
        with progress("generating tokens", len(requests) * self.max_new_tokens) as advance:
            while engine.has_unfinished_requests():
                self.drawn = 0
                for result in engine.step():
                    (output,) = result.outputs
                    advance(self.max_new_tokens - len(output.token_ids))
                    yield int(result.request_id), _response(output), output.finish_reason == "stop"
                advance(self.drawn)

    def close(self) -> None:
        """The job's last act, since vLLM destroys every process group, the world's included."""
        if self.llm.is_sleeping():  # shutting down would unmap the sleeping memory a second time
            with suppress(RuntimeError):  # after an out-of-memory error, which is the one to show
                self.llm.wake_up()
        self.llm.engine_core.shutdown()

    def sleep(self) -> None:
        self.llm.sleep(level=2)  # discards weights and cache, and keeps buffers such as rope tables

    def wake_weights(self) -> dict[str, torch.Tensor]:
        self.llm.wake_up(["weights"])
        return dict(self.model.named_parameters())

    def wake_cache(self) -> None:
        self.llm.wake_up(["kv_cache"])
        if self.llm.is_sleeping() or not self.llm.reset_prefix_cache():  # a wrong tag would only warn
            raise RunError("vLLM did not wake with an empty prefix cache, so it could reuse older weights' results.")
