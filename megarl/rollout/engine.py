"""This rank's shard of a vLLM engine. Ids go in; ids and log-probs come out."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from megarl.config.memory import SettledMemory
from megarl.config.rollout import EngineLimits, RolloutSettings
from megarl.errors import RunError
from megarl.rollout.options import engine_options, overridden
from megarl.samples import Status
from megarl.weights.model_files import ModelFiles


class Request(NamedTuple):
    number: int  # not shared with another unfinished request
    prompt_ids: list[int]
    seed: int
    max_tokens: int
    stop: Sequence[str] = ()  # needs an engine that reads text
    begun: int = 0  # tokens at the prompt's end that were drawn for this same turn, by earlier weights


class Reply(NamedTuple):
    number: int
    ids: list[int]
    logprobs: list[float]
    status: Status
    cached: int = 0  # tokens of the prompt that were found in the prefix cache


class Engine:
    """Every rank of an engine must make the same calls in the same order. It starts asleep, with no weights."""

    def __init__(
        self,
        files: ModelFiles,
        settings: RolloutSettings,
        memory: SettledMemory,
        limits: EngineLimits,
        tp: int,
        end_tokens: list[int],
        reads_text: bool = False,
    ) -> None:
        from vllm import EngineArgs, LLMEngine
        from vllm.distributed import get_tp_group

        options = overridden(engine_options(files, memory, limits, tp, reads_text), settings.engine_options)
        self.llm = LLMEngine.from_engine_args(EngineArgs(**options))
        self.limits, self.host_group = limits, get_tp_group().cpu_group
        self.model = self.llm.apply_model(lambda model: model)[0]
        self.model.logits_processor.register_forward_hook(self._apply_temperature)
        self.temperature = 1.0  # of every unfinished request; 0 is greedy
        self.drawn = 0  # tokens, in the last step
        self.sampling = dict(settings.sampling_options)
        if not self.sampling.get("ignore_eos"):
            self.sampling["stop_token_ids"] = end_tokens
        self.sleep()

    def _apply_temperature(self, _: Any, __: Any, logits: torch.Tensor | None) -> torch.Tensor | None:
        """vLLM's raw log-probs leave out temperature, and its processed ones are renormalised after top-p and top-k.
        With the temperature applied here, the raw ones describe the same distribution as the trainer's."""
        self.drawn = 0 if logits is None else len(logits)
        return logits if logits is None or self.temperature in (0, 1) else logits.float() / self.temperature

    @property
    def busy(self) -> bool:
        return self.llm.has_unfinished_requests()

    def submit(self, request: Request) -> None:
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
            **options,
        )
        self.llm.add_request(str(request.number), {"prompt_token_ids": request.prompt_ids}, sampling)

    def step(self) -> list[Reply]:
        """One forward pass over the running requests. Returns those that it finished."""
        self.drawn = 0
        return [_reply(result) for result in self.llm.step()]

    def abort(self, numbers: list[int]) -> None:
        """These requests free their cache and give no reply."""
        self.llm.abort_request([str(number) for number in numbers])

    def interrupt(self) -> list[Reply]:
        """Ends every request, and gives what each has drawn so far. vLLM's own outputs have that only step by step."""
        replies = []
        for state in self.llm.output_processor.request_states.values():
            assert state.detokenizer and state.logprobs_processor
            ids, logprobs = list(state.detokenizer.output_token_ids), _chosen(state.logprobs_processor.logprobs)
            replies.append(Reply(int(state.external_req_id), ids, logprobs, Status.RUNNING, state.num_cached_tokens))
        self.abort([reply.number for reply in replies])
        return replies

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


def _reply(result: Any) -> Reply:
    (output,) = result.outputs
    if output.finish_reason not in (Status.STOPPED, Status.TRUNCATED):
        raise RunError(f"vLLM ended a response with the reason {output.finish_reason}.")
    logprobs, status = _chosen(output.logprobs), Status(output.finish_reason)
    return Reply(int(result.request_id), list(output.token_ids), logprobs, status, result.num_cached_tokens or 0)


def _chosen(flat: Any) -> list[float]:
    return [flat.logprobs[start] for start in flat.start_indices]
