"""The doctor's checks of reinforcement learning: the weight sync, the engine's cache and log-probs, and the losses."""

from typing import Any

import torch

from megarl.commands.doctor import hf_reference
from megarl.commands.doctor.hf_reference import HfModel, Response
from megarl.commands.doctor.training_checks import TrainingProbes, place
from megarl.errors import RunError
from megarl.families.model_weights import model_weights
from megarl.families.weight_spec import Weight
from megarl.roles import CRITIC, Role
from megarl.rollout.engine import EngineRequest
from megarl.rollout.generator import Generator
from megarl.trajectories import ScoredTrajectory, TokenSequence
from megarl.weights.engine_fp8 import SCALE
from megarl.weights.layouts import Box, Piece, matrix


class RLProbes(TrainingProbes):
    def __init__(self, generator: Generator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.generator = generator
        self.responses: list[Response] = []
        self.advantages: list[torch.Tensor] = []

    def after_weight_update(self) -> None:
        self.check_sync()
        self.check_cache()

    def _overheads(self, context_bytes: int) -> dict[str, dict[str, float]]:
        self.generator.update_weights(self.policy)  # torch counts a sleeping engine's memory
        found = super()._overheads(context_bytes)
        self.policy.offload.sleep_engine()
        return found

    def check_sync(self) -> None:
        """Syncs once more, and reads the engine's weights before vLLM repacks them for its kernels."""
        held: list[tuple[Box, torch.Tensor, torch.Tensor | None]] = []

        def write_and_read(parameters: dict[str, torch.Tensor]) -> None:
            assert self.policy.bridge
            self.policy.write_into(parameters)
            held.extend((piece.box, *_read(parameters, piece)) for piece in self.policy.bridge.plan.target.pieces)

        self.policy.offload.sleep_engine()
        self.policy.offload.wake_engine(self.generator.engine, write_and_read)
        engines = self.ranks.gather(held)

        def compare() -> None:
            synced = self._trained_weights()
            by_key = {key: weight for weight in model_weights(self.policy.model.arch) for key, _ in weight.parts}
            for rank, slabs in enumerate(engines):
                for box, values, scales in slabs:
                    rows, cols = place(box, synced)
                    wanted = synced[box.key][rows]
                    if not (
                        self._is_held(by_key[box.key], values, wanted[:, cols])
                        if scales is None
                        else _is_rounded(values, scales, wanted, cols)
                    ):
                        raise RunError(f"The weight bridge missed {box.key}: rank {rank}'s engine holds other values.")
            self._note("weight sync", 0.0)

        self._on_first(compare)

    def _is_held(self, weight: Weight, in_engine: torch.Tensor, trained: torch.Tensor) -> bool:
        """Returns whether the engine has these values of the trainer's, in its own form."""
        if weight.engine_holds_negative_exp:
            return torch.allclose(in_engine, -trained.float().exp(), rtol=1e-6, atol=0)
        return self._is_same(in_engine, trained.to(self.dtype) if weight.engine_rounds else trained)

    def check_cache(self) -> None:
        """Checks that a sync reset the prefix cache.

        The same prompt goes in twice after every sync. It must find its keys from this sync, and no older ones.
        """
        stale, fresh = (self.ranks.all_reduce_max(self._cached_tokens())[0] for _ in range(2))

        def compare() -> None:
            if stale:
                raise RunError(
                    f"The engine's prefix cache was not reset after a sync: it reused {stale:g} tokens that older "
                    "weights had computed."
                )
            self._note("stale cache", stale)
            unused = "The engine did not reuse a repeated prompt, so each of a group's samples computes its own."
            if not fresh and unused not in self.findings.warnings:
                self.findings.warnings.append(unused)

        self._on_first(compare)

    def _cached_tokens(self) -> int:
        engine = self.generator.engine
        replies = []
        ids = [60 - at % 59 for at in range(engine.block_tokens + 2)]
        engine.submit(EngineRequest(number=1 << 40, prompt_ids=ids, seed=0, max_tokens=1))
        while engine.busy:
            replies += engine.step()
        return replies[0].cached

    def before_update(self, samples: list[ScoredTrajectory], step: int) -> None:
        def response(sample: ScoredTrajectory, sequence: TokenSequence) -> Response:
            tokens = sequence.response
            images = [image.read() for image in sequence.prompt.images]
            is_fresh = torch.tensor(tokens.versions == step - 1)
            replays = self.config.routing_replay and not is_fresh.all()  # these weights might choose other experts
            routes = torch.tensor(sequence.routed_experts) if replays else None
            per_token = (torch.tensor(tokens.logprobs), is_fresh, routes)
            return Response(
                sample.key.group, sequence.prompt.ids, images, tokens.ids.tolist(), sample.reward, *per_token
            )

        self.step = step
        mine = [response(sample, sample.trajectory.sequences[0]) for sample in samples if sample.trajectory]
        self.responses = [one for theirs in self.ranks.gather(mine) for one in theirs]
        self.advantages = hf_reference.group_advantages(self.responses)  # unless there is a critic

    def _backward(self, role: Role, model: HfModel) -> None:
        config = self.config
        if role == CRITIC:
            self.advantages = hf_reference.critic_backward(model, self.responses, config.gae_lambda)
        else:
            self._check_logprobs(model)
            hf_reference.policy_backward(
                model, self.reference, self.responses, self.advantages, config.kl_coef, config.tis_cap
            )

    @torch.no_grad()
    def _check_logprobs(self, policy: HfModel) -> None:
        gaps = torch.cat([(policy.logprobs(r) - r.engine_logprobs)[r.is_fresh] for r in self.responses]).abs()
        if len(gaps) and not self._note("engine log-probs", gaps.mean().item()):
            raise RunError(
                f"vLLM has the right weights, but its log-probs differ from plain Transformers' by "
                f"{gaps.mean():.2g}. Its kernels or graphs are at fault; try --engine-options "
                """'{"enforce_eager": true}'."""
            )


def _read(parameters: dict[str, torch.Tensor], piece: Piece) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns copies of a piece's values and, in FP8, of its rows' scales."""
    rows, cols = piece.slices()
    values = parameters[piece.parameter].data.view(-1, piece.box.cols)[rows, cols].to("cpu", torch.float32, copy=True)
    scales = parameters.get(piece.parameter + SCALE)
    return values, None if scales is None else matrix(scales.data)[rows].to("cpu", copy=True)


def _is_rounded(values: torch.Tensor, scales: torch.Tensor, whole_rows: torch.Tensor, cols: slice) -> bool:
    """Whether FP8 values are these columns of the rows, to half a step. A merged adapter adds bfloat16's rounding."""
    whole_rows = whole_rows.float()
    has_scales = torch.allclose(448 * scales, whole_rows.abs().amax(1, keepdim=True), rtol=2**-7)
    return has_scales and torch.allclose(values, whole_rows[:, cols] / scales, rtol=2**-4 + 2**-7, atol=2**-9)
