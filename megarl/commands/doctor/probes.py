"""Checks that sit inside a real job. Rank 0 gathers what the ranks hold, and compares it with the plain model."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from megarl.commands.doctor.findings import Findings
from megarl.commands.doctor.plain import Drawn, Plain, Tensors
from megarl.errors import RunError
from megarl.rollout.engine import Request
from megarl.run.job import Job
from megarl.runtime import world
from megarl.samples import Sample
from megarl.weights.layouts import Box, matrix, whole
from megarl.weights.sources import Slab

# The log-probs' is a mean difference in nats. The others are relative to the norm of what is wanted.
LIMITS = {
    "float32": {"engine log-probs": 1e-3, "gradient scale": 1e-3, "gradient": 2e-3, "update": 2e-3},
    "bfloat16": {"engine log-probs": 0.05, "gradient scale": 0.05, "gradient": 0.25, "update": 2e-3},
}
_PROBE = Request(number=1 << 40, prompt_ids=list(range(60, 1, -1)), seed=0, max_tokens=1)


class Probes:
    """`memory` is a file that takes the plain optimizer, and so the weights, from one start to the next."""

    def __init__(self, job: Job, model: Path, memory: Path, findings: Findings, keep: Callable[[], None]) -> None:
        self.job, self.memory, self.findings, self.keep = job, memory, findings, keep
        self.learner, self.dtype = job.trainer.policy, job.config.dtype
        self.samples: list[Sample] = []
        self.weights: Tensors = {}  # the trainer's, at the last sync
        if world.rank() == 0:
            self.plain, self.reference = (Plain(model, job.config.temperature) for _ in range(2))
            self.masters = {name: matrix(tensor).clone() for name, tensor in self.reference.tensors().items()}
            self.adam = torch.optim.AdamW(self.masters.values(), job.config.lr, weight_decay=0)
            if job.progress.step:
                masters, state = torch.load(memory)
                torch._foreach_copy_(list(self.masters.values()), masters)
                self.adam.load_state_dict(state)
        _follow(job.residency, "sync", self.check_sync)
        _follow(job.sampler.engine, "wake_cache", self.check_cache)
        _follow(job.trainer, "pack", lambda samples, *_: setattr(self, "samples", samples))
        _follow(self.learner, "backward", lambda *_: self.check_gradient())
        _follow(self.learner, "step", lambda *_: self.check_update())

    def check_sync(self, parameters: dict[str, torch.Tensor]) -> None:
        self.weights = self._gathered(map(self.learner.model.slab, self.learner.model.owned_pieces()))
        pieces = self.job.bridge.plan.target.pieces
        engines = world.to_first([(p.box, matrix(parameters[p.parameter].data)[p.slices(p.box)].cpu()) for p in pieces])

        def compare() -> None:
            wanted = {name: master.to(self.learner.model.dtype).float() for name, master in self.masters.items()}
            if wrong := [name for name in wanted if not torch.equal(self.weights[name], wanted[name])]:
                source = "the checkpoint or the last update" if self.job.progress.step else "the model's files"
                raise RunError(f"The trainer's {wrong[0]} is not what {source} should have left, after offload.")
            for rank, slabs in enumerate(engines):
                for box, values in slabs:
                    if not torch.equal(values.float(), self.weights[box.key][_place(box, self.weights)]):
                        raise RunError(f"The weight bridge missed {box.key}: rank {rank}'s engine holds other values.")
            self._note("weight sync", 0.0)

        self._on_first(compare)

    def check_cache(self) -> None:
        """The same prompt goes in after every sync, and must never find its own keys from the sync before."""
        engine, replies = self.job.sampler.engine, []
        engine.submit(_PROBE)
        while engine.busy:
            replies += engine.step()
        reused = world.largest(replies[0].cached)[0]

        def compare() -> None:
            if reused:
                raise RunError(
                    f"The engine's prefix cache was not reset after a sync: it reused {reused:g} tokens that older "
                    "weights had computed."
                )
            self._note("stale cache", reused)

        self._on_first(compare)

    def check_gradient(self) -> None:
        mine = [s for s in self.samples if s.holder == world.rank()]
        rows = [Drawn(s.group, s.prompt.ids, s.tokens.ids.tolist(), s.reward, s.tokens.logprobs) for s in mine]
        samples = [row for theirs in world.to_first(rows) for row in theirs]
        self.gradient = self._gathered(self.learner.slabs("gradient", owned_only=True))

        def compare() -> None:
            self.plain.load(self.weights)
            gaps = torch.cat([self.plain.logprobs(s).detach() - s.engine_logprobs for s in samples]).abs()
            if not self._note("engine log-probs", gaps.mean().item()):
                raise RunError(
                    f"vLLM has the right weights, but its log-probs differ from plain Transformers' by "
                    f"{gaps.mean():.2g}. Its kernels or graphs are at fault; try --engine-options "
                    """'{"enforce_eager": true}'."""
                )
            wanted = self.plain.gradient(samples, self.reference, self.job.config.kl_coef)
            got, plain = _flat(self.gradient, wanted), _flat(wanted, wanted)
            scale = (got.norm() / plain.norm()).item()
            is_parallel = _distance(got / scale, plain) <= LIMITS[self.dtype]["gradient"]
            if not self._note("gradient scale", abs(scale - 1)) and is_parallel:
                raise RunError(f"The gradient's scale is wrong: it is {scale:.4g} times plain Transformers'.")
            floor = 0.05 * plain.norm() / math.sqrt(len(wanted))  # some gradients are zero in theory
            errors = {name: _distance(self.gradient[name], matrix(one), floor) for name, one in wanted.items()}
            if self.dtype == "bfloat16" and self.learner.model.arch.experts:  # rounding sends tokens elsewhere
                errors = {"the whole model": _distance(got, plain)}
            worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
            if not self._note("gradient", errors[worst]):
                raise RunError(f"The gradient of {worst} differs from plain Transformers' by {errors[worst]:.2%}.")

        self._on_first(compare)

    def check_update(self) -> None:
        """Both optimizers are given the same gradient, since Adam magnifies the rounding of small ones."""
        model = self.learner.model
        own = map(model.slab, model.owned_pieces())
        masters = self._gathered(own if self.dtype == "float32" else self.learner.slabs("master", owned_only=True))

        def compare() -> None:
            before = _flat(self.masters, masters)
            for name, master in self.masters.items():
                master.grad = self.gradient[name]
            self.adam.step()
            error = _distance(_flat(masters, masters) - before, _flat(self.masters, masters) - before)
            if not self._note("update", error):
                hint = " Its state may not have been restored." if self.job.config.optimizer_offload == "off" else ""
                raise RunError(f"The optimizer's update differs from torch's AdamW by {error:.2%}.{hint}")
            for name, master in self.masters.items():
                master.copy_(masters[name])
            torch.save((list(self.masters.values()), self.adam.state_dict()), self.memory)

        self._on_first(compare)

    def check_export(self, folder: Path) -> None:
        """On rank 0, after the job."""
        exported = Plain(folder, 1.0).tensors()
        if wrong := [name for name, one in exported.items() if not torch.equal(matrix(one), self.weights[name])]:
            self.findings.problems.append(f"The export's {wrong[0]} is not the trained one.")
        self._note("export", float(len(wrong)))

    def _gathered(self, slabs: Iterable[Slab]) -> Tensors:
        """Whole float32 matrices, on rank 0. What no rank holds is NaN."""
        parts = world.to_first([(box, values.detach().to("cpu", torch.float32, copy=True)) for box, values in slabs])
        found = {name: torch.full_like(master, math.nan) for name, master in self.masters.items()} if parts else {}
        for box, values in (slab for theirs in parts for slab in theirs):
            found[box.key][_place(box, found)] = values
        return found

    def _note(self, check: str, error: float) -> bool:
        """Returns whether the error is within its limit."""
        limit, error = LIMITS[self.dtype].get(check, 0.0), 1e30 if math.isnan(error) else min(error, 1e30)
        entry = self.findings.errors.setdefault(self.dtype, {}).setdefault(check, {"worst": 0.0, "limit": limit})
        entry["worst"] = max(entry["worst"], error)
        return error <= limit

    def _on_first(self, compare: Callable[[], None]) -> None:
        def judged() -> None:
            try:
                with torch.enable_grad():
                    compare()
            except RunError as error:
                self.findings.problems.append(f"In {self.dtype}, at step {self.job.progress.step + 1}: {error}")
                raise
            finally:
                self.keep()

        world.on_first(judged)


def _follow(owner: Any, name: str, check: Callable[..., None]) -> None:
    """Run `check` after each call of a method, with its arguments."""
    method = getattr(owner, name)

    def followed(*arguments: Any) -> Any:
        result = method(*arguments)
        check(*arguments)
        return result

    setattr(owner, name, followed)


def _place(box: Box, tensors: Tensors) -> tuple[slice, slice]:
    return box.within(whole(box.key, tensors[box.key].shape))


def _flat(tensors: Tensors, order: Iterable[str]) -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in order]).double()


def _distance(got: torch.Tensor, wanted: torch.Tensor, floor: Any = 0.0) -> float:
    return ((got - wanted).norm() / max(wanted.norm(), floor)).item()
