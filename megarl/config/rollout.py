"""Settings of generation."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from megarl.config.fields import Count, Positive, Section, setting

FP8_SETTINGS = ("rollout_dtype", "kv_cache_dtype")


@dataclass(frozen=True)
class EngineLimits:
    sequences: int  # in one engine step
    batched_tokens: int  # likewise
    context: int  # of one sequence, prompt included


class RolloutSettings(Section):
    """Rollouts"""

    prompts_per_step: Count = setting(64, "Prompts in a step, counted over the whole job.")
    samples_per_prompt: Count = setting(8, "Responses to each prompt. 1 by default with a critic.")
    max_new_tokens: Count = setting(1024, "The longest response, with all of its turns and observations.")
    max_staleness: Annotated[int, Field(ge=0, le=1000)] = setting(
        0, "Carry unfinished episodes on, and train a token up to so many steps after it was sampled. 0 waits for all."
    )
    temperature: Positive = setting(1.0, "Used for sampling and for every log-prob in the loss.")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = setting(0, "Decides data order, samples and new weights.")
    rollout_dtype: Literal["auto", "fp8"] = setting(
        "auto", "The engine's projections and experts: auto is --dtype. Training is the same with either."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting(
        "auto", "The engine's KV cache: auto is --dtype, and fp8 holds twice bfloat16's tokens."
    )
    sampling_options: dict[str, Any] = setting({}, "Further vLLM SamplingParams, such as '{\"top_p\": 0.95}'.")
    engine_options: dict[str, Any] = setting(
        {}, "Further vLLM EngineArgs, such as '{\"max_num_seqs\": 128}'.", resume="free"
    )

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def uses_fp8(self) -> bool:
        return any(getattr(self, name) == "fp8" for name in FP8_SETTINGS)


def with_cache_option_as_setting(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with vLLM's `kv_cache_dtype` moved out of `engine_options`, so that the plan counts it.

    A type that the setting lacks, or that contradicts it, stays there and is refused later.
    """
    options = dict(values.get("engine_options", {}))
    dtype = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}.get(str(options.pop("kv_cache_dtype", "")))
    if dtype is None or values.get("kv_cache_dtype", dtype) != dtype:
        return values
    return values | {"engine_options": options, "kv_cache_dtype": dtype}
