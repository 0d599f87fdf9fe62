"""This rank's shard of a vLLM engine. Ids go in; ids and log-probs come out."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch

from megarl.config.memory import ResolvedMemorySettings
from megarl.config.rollout import EngineLimits, RolloutSettings
from megarl.errors import RunError
from megarl.families.model_weights import constants
from megarl.families.weight_spec import HEAD
from megarl.images import ImageInput
from megarl.rollout.attention_replicas import engine_config, without_sequence_parallel_experts
from megarl.rollout.vision_tower import EngineImage, Tower, engine_input
from megarl.rollout.vllm_build_patches import constructing
from megarl.rollout.vllm_options import engine_options, overridden
from megarl.runtime import device
from megarl.trajectories import FinishReason
from megarl.weights.image_encoding import ImageProcessor
from megarl.weights.model_files import ModelFiles
from megarl.weights.unwritten import check_written, mark_unwritten


class EngineRequest(NamedTuple):
    number: int  # not shared with another unfinished request
    prompt_ids: list[int]
    seed: int
    max_tokens: int
    stop: Sequence[str] = ()  # needs an engine that reads text
    begun: int = 0  # tokens at the prompt's end that were sampled for this same turn, by earlier weights
    routes_from: int | None = None  # the first position whose experts are wanted
    images: tuple[EngineImage, ...] = ()


class EngineOutput(NamedTuple):
    number: int
    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    cached: int = 0  # tokens of the prompt that were found in the prefix cache
    routes: np.ndarray | None = None  # [positions, layers with experts, experts a token], up to the last token fed


class Engine:
    """One rank of a vLLM engine.

    Every rank of an engine must make the same calls in the same order. Its `dp` attention replicas may each submit and
    abort their own requests, and step together. It starts asleep, with no weights.
    """

    def __init__(
        self,
        files: ModelFiles,
        settings: RolloutSettings,
        memory: ResolvedMemorySettings,
        limits: EngineLimits,
        tp: int,
        end_tokens: list[int],
        timeout: timedelta = timedelta(minutes=30),
        reads_text: bool = False,
        image_processor: ImageProcessor | None = None,
        dp: int = 1,
    ) -> None:
        from vllm import EngineArgs, LLMEngine
        from vllm.distributed import get_tp_group

        options = overridden(
            engine_options(files, settings, memory, limits, tp, timeout, reads_text, bool(image_processor), dp),
            settings.engine_options,
        )
        arguments = EngineArgs(**options)
        with constructing(files.architecture), without_sequence_parallel_experts():
            self.llm = LLMEngine.from_vllm_config(
                engine_config(arguments), disable_log_stats=arguments.disable_log_stats
            )
        self.expert_layers = [block.layer for block in files.architecture.expert_blocks]
        self.vocab = files.architecture.vocab
        self.limits = limits
        self.uses_fp8 = settings.uses_fp8
        self.host_group = get_tp_group().cpu_group
        self.replicas = dp
        # A prompt is reused in whole blocks only. The config's size is that of the layers with the shortest ones.
        self.block_tokens = self.llm.engine_core.engine_core.scheduler.block_size
        self.model = self.llm.apply_model(lambda model: model)[0]
        self.tower = Tower(image_processor, getattr(torch, memory.dtype)) if image_processor else None
        if image_processor:
            image_processor.vision.adapt_engine(self.model)
        self.constant_names = {weight.engine_name for weight in constants(files.architecture).values()}
        self.logit_cap = files.architecture.logit_cap
        logits_processor = getattr(self.model, "language_model", self.model).logits_processor
        logits_processor.soft_cap = None  # it would round the logits three more times, in the run's type
        logits_processor.register_forward_hook(self._scale_logits)
        self.temperature = 1.0  # of every unfinished request; 0 is greedy
        self.sampled_tokens = 0  # tokens, in the last step
        self.sampling = dict(settings.sampling_options)
        if not self.sampling.get("ignore_eos"):
            self.sampling["stop_token_ids"] = end_tokens
        self.sleep()

    def _scale_logits(self, _: Any, __: Any, logits: torch.Tensor | None) -> torch.Tensor | None:
        """Applies the model's soft cap to the logits, and then the temperature, before vLLM's sampler sees them.

        vLLM's raw log-probs leave out temperature, and its processed ones are renormalised after top-p and top-k. With
        the temperature applied here, the raw ones describe the same distribution as the trainer's.
        """
        self.sampled_tokens = 0 if logits is None else len(logits)
        if logits is not None and self.logit_cap:
            logits = logits.float().div_(self.logit_cap).tanh_().mul_(self.logit_cap)
        return logits if logits is None or self.temperature in (0, 1) else logits.float() / self.temperature

    @property
    def busy(self) -> bool:
        """Whether any replica has a request. All must ask."""
        return self.llm.has_unfinished_requests()

    def encode_images(self, images: tuple[ImageInput, ...], version: int) -> tuple[EngineImage, ...]:
        """Returns the images' features from the vision tower. Only the engine's first rank calls it."""
        return tuple(run for image in images for run in self.tower.encode_image(image, version)) if self.tower else ()

    def submit(self, request: EngineRequest) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        options = self.sampling | {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        if least := options.get("min_tokens"):
            options["min_tokens"] = max(0, min(least - request.begun, request.max_tokens))
        # vLLM's noise depends on the seed and the position, so a turn that is taken up again reuses none of it.
        sampling = SamplingParams(
            temperature=1.0 if self.temperature else 0.0,
            max_tokens=request.max_tokens,
            seed=request.seed,
            logprobs=0,
            flat_logprobs=True,
            stop=list(request.stop),
            detokenize=bool(request.stop),
            output_kind=RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=len(request.prompt_ids) if request.routes_from is None else request.routes_from,
            **options,
        )
        prompt = {"prompt_token_ids": request.prompt_ids}
        if request.images:
            prompt = engine_input(request.prompt_ids, request.images)
        self.llm.add_request(str(request.number), prompt, sampling)

    def step(self) -> list[EngineOutput]:
        """Starts a forward pass over the running requests. Returns those that the pass before it finished.

        A replica that has none runs a dummy batch, so that its experts serve the others.
        """
        self.sampled_tokens = 0
        return [self._output(result) for result in self.llm.step()]

    def _output(self, result: Any) -> EngineOutput:
        (output,) = result.outputs
        if output.finish_reason not in (FinishReason.STOPPED, FinishReason.TRUNCATED):
            raise RunError(f"vLLM ended a response with the reason {output.finish_reason}.")
        logprobs = _sampled_logprobs(output.logprobs)
        status = FinishReason(output.finish_reason)
        routes = self._routes([] if output.routed_experts is None else [output.routed_experts])
        return EngineOutput(
            int(result.request_id), list(output.token_ids), logprobs, status, result.num_cached_tokens or 0, routes
        )

    def _routes(self, parts: list[np.ndarray]) -> np.ndarray | None:
        return np.concatenate(parts)[:, self.expert_layers].astype(np.int16) if parts else None

    def abort(self, numbers: list[int]) -> None:
        """Ends these requests, which free their cache and give no output."""
        self.llm.abort_request([str(number) for number in numbers])

    def interrupt(self) -> list[EngineOutput]:
        """Ends every request, and returns what each has sampled. vLLM's own outputs have that only step by step."""
        outputs = []
        for state in self.llm.output_processor.request_states.values():
            assert state.detokenizer and state.logprobs_processor
            ids = list(state.detokenizer.output_token_ids)
            logprobs = _sampled_logprobs(state.logprobs_processor.logprobs)
            cached = state.num_cached_tokens
            routes = self._routes(state.routed_experts_chunks)
            outputs.append(
                EngineOutput(int(state.external_req_id), ids, logprobs, FinishReason.RUNNING, cached, routes)
            )
        self.abort([output.number for output in outputs])
        return outputs

    def close(self) -> None:
        """Shuts the engine down. Call it last, since vLLM destroys every process group, the world's included."""
        if self.llm.is_sleeping():  # shutting down would unmap the sleeping memory a second time
            with suppress(RuntimeError):  # after an out-of-memory error, which is the one to show
                self.llm.wake_up()
        self.llm.engine_core.shutdown()

    def _drain(self) -> None:
        """Collects the batch that is in flight.

        vLLM schedules a step ahead, so one is left when the last request ends on an end token or is aborted. Its own
        sleep leaves that queued (`pause_scheduler` in v1/engine/core.py), to be read against the next wake's cache.
        """
        while self.llm.engine_core.engine_core.batch_queue:
            self.llm.engine_core.get_output()  # `step` would add a dummy batch, which other replicas may not join

    def sleep(self) -> None:
        self._drain()
        self.llm.sleep(level=2)  # discards weights and cache, and keeps buffers such as rope tables
        if self.tower:
            self.tower.memory.release()

    def wake_weights(self) -> dict[str, torch.Tensor]:
        """Returns the weights for a sync to write, under the weight plan's names.

        They have their checkpoint's layout until `wake_cache`, whatever their kernels want.
        """
        from vllm.model_executor.model_loader.reload import start_reload

        self.llm.wake_up(["weights"])
        start_reload(self.model)
        if self.tower:
            self.tower.memory.restore()
            for scratch in getattr(self.model, self.tower.vision.engine_scratch, ()):
                scratch.zero_()
        parameters = self._parameters()
        if self.uses_fp8:
            mark_unwritten(parameters)
        return parameters

    def _parameters(self) -> dict[str, torch.Tensor]:
        loaded = self.model._ckpt_param_names  # vLLM makes the others from these
        weights = {name: weight for name, weight in self.model.named_parameters() if name in loaded}
        weights |= {name: buffer for name, buffer in self.model.named_buffers() if name in self.constant_names}
        if not self.tower:
            return weights
        vision = self.tower.vision
        plain = {
            name.replace(vision.engine_body, "model.").replace(vision.engine_head, HEAD): w
            for name, w in weights.items()
        }
        return plain | self.tower.parameters

    def wake_cache(self) -> None:
        """Wakes the rest of the engine, once the weights are written."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finish_reload

        if self.uses_fp8:  # its rounding could hide one missed weight from the check of the log-probs
            check_written(self._parameters())
        config = self.llm.vllm_config
        with set_current_vllm_config(config):  # it repacks and derives in place, where CUDA graphs look
            finish_reload(self.model, config.model_config, device.current())
        device.release_cache()
        self.llm.wake_up(["kv_cache"])
        if self.llm.is_sleeping() or not self.llm.reset_prefix_cache():  # a wrong tag would only warn
            raise RunError("vLLM did not wake with an empty prefix cache, so it could reuse older weights' results.")


def _sampled_logprobs(flat: Any) -> list[float]:
    return [flat.logprobs[start] for start in flat.start_indices]
