"""The doctor's callbacks in a real job. Rank 0 gathers what the ranks hold, and compares it with plain models."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megarl.commands.doctor.findings import Findings
from megarl.commands.doctor.hf_reference import HfModel, Tensors
from megarl.commands.doctor.memory_overheads import allowances
from megarl.errors import RunError
from megarl.families.model_weights import model_weights, shapes
from megarl.roles import POLICY, Role
from megarl.run.callbacks import Callbacks
from megarl.runtime import microbenchmarks
from megarl.startup.build import initial_weights
from megarl.startup.preparation import Prepared
from megarl.training.trainer import Trainer
from megarl.weights.layouts import Box, matrix, whole
from megarl.weights.sources import Slab, read_whole

# The log-probs' is a mean difference in nats. The others are relative to the norm of what is wanted.
LIMITS = {
    "float32": {"engine log-probs": 1e-3, "loss": 1e-3, "gradient scale": 1e-3, "gradient": 2e-3, "update": 2e-3},
    "bfloat16": {"engine log-probs": 0.05, "loss": 0.05, "gradient scale": 0.05, "gradient": 0.25, "update": 2e-3},
}
FP8_LIMITS = {"engine log-probs": 0.1}


class ExpectedState:
    """On rank 0, what one trained model should hold: a plain model, float32 master weights and torch's AdamW."""

    def __init__(self, model: HfModel, added: Tensors, lr: float, memory: Path, is_resumed: bool) -> None:
        """`added` is the initial adapters and value head. The file `memory` keeps the state for the next start."""
        self.model = model
        self.memory = memory
        self.masters = {key: matrix(tensor).clone() for key, tensor in (model.tensors() | added).items()}
        self.trained = list(shapes([weight for weight in model_weights(model.arch) if weight.trained]))
        self.adam = torch.optim.AdamW([self.masters[key] for key in self.trained], lr, weight_decay=0)
        self.gradient: Tensors = {}  # the trainer's, in this step
        if is_resumed:
            masters, state = torch.load(memory)
            torch._foreach_copy_(list(self.masters.values()), masters)
            self.adam.load_state_dict(state)


class TrainingProbes(Callbacks):
    """Checks the weights, the gradient, the update and the export. A subclass has its method's loss."""

    def __init__(
        self,
        prepared: Prepared,
        trainers: dict[Role, Trainer],
        scratch: Path,
        findings: Findings,
        keep: Callable[[], None],
        context_bytes: int | None,
    ) -> None:
        """`keep` writes the findings. With `context_bytes`, the machine's memory and rates are measured at the end."""
        self.config = config = prepared.config
        self.estimate = prepared.estimate
        self.step = prepared.progress.step + 1
        self.policy = trainers[POLICY]
        self.ranks = self.policy.ranks
        self.findings = findings
        self.keep = keep
        self.context_bytes = context_bytes
        self.dtype = getattr(torch, config.dtype)
        self.replicas: dict[Role, ExpectedState] = {}
        trained = {role: trainer for role, trainer in trainers.items() if role.trains}
        self.dtype_of = {role: trainer.model.dtype_of for role, trainer in trained.items()}
        if self.ranks.rank == 0:
            for role, trainer in trained.items():
                model = HfModel(scratch / "model", trainer.model.arch, config.temperature)
                first_start = initial_weights(role, prepared.inputs, prepared.sources[role], config.seed)
                added = {key: read_whole(first_start, key).to(self.dtype).float() for key in model.added}
                lr = config.lr if role == POLICY else config.critic_lr
                self.replicas[role] = ExpectedState(model, added, lr, scratch / f"{role}.pt", is_resumed=self.step > 1)
            self.base_arch = replace(self.policy.model.arch, lora=None)
            self.reference = HfModel(scratch / "model", self.base_arch, config.temperature)
        self.policy.offload.bring_weights(POLICY)
        weights = self._gathered(POLICY, _own_slabs(self.policy))
        self._on_first(lambda: self._check_weights(POLICY, weights))

    def before_export(self) -> None:
        """Measures after training has opened the job's communicators, and before the links' own are opened."""
        if self.context_bytes is None:
            return
        self.findings.memory_gib = self._overheads(self.context_bytes)
        self.findings.rates = microbenchmarks.measure(self.ranks) | microbenchmarks.measure_links(self.ranks)
        self.findings.warnings += microbenchmarks.warnings(self.findings.rates)

    def _overheads(self, context_bytes: int) -> dict[str, dict[str, float]]:
        return allowances(context_bytes, self.estimate, self.ranks)

    def _backward(self, role: Role, model: HfModel) -> None:
        """Adds the gradient of this step's loss to the plain model."""
        raise NotImplementedError

    def before_optim_step(self, trainer: Trainer) -> None:
        """Checks the weights and the gradient."""
        role = trainer.role
        weights = self._gathered(role, _own_slabs(trainer))
        gradient = self._gathered(role, trainer.optimizer.slabs("gradient", owned_only=True))

        def compare() -> None:
            replica = self.replicas[role]
            self._check_weights(role, weights)
            replica.model.load(weights)
            replica.gradient = gradient
            self._backward(role, replica.model)
            self._compare_gradients(role, replica)

        self._on_first(compare)

    def _check_weights(self, role: Role, weights: Tensors) -> None:
        if wrong := [
            key for key, wanted in self._rounded_masters(role).items() if not torch.equal(weights[key], wanted)
        ]:
            source = "the checkpoint or the last update" if self.step > 1 else "the model's files"
            raise RunError(f"The {role}'s {wrong[0]} is not what {source} should have left, after offload.")

    def _compare_gradients(self, role: Role, replica: ExpectedState) -> None:
        wanted = replica.model.tensors("grad")
        keys = replica.trained
        got = _flat(replica.gradient, keys)
        whole_wanted = _flat(wanted, keys)
        scale = (got.norm() / whole_wanted.norm()).item()
        is_parallel = _distance(got / scale, whole_wanted) <= LIMITS[self.config.dtype]["gradient"]
        if not self._note("gradient scale", abs(scale - 1)) and is_parallel:
            raise RunError(f"The gradient's scale is wrong: it is {scale:.4g} times plain Transformers' ({role}).")
        floor = 0.05 * whole_wanted.norm() / math.sqrt(len(keys))  # some gradients are zero in theory
        errors = {key: _distance(replica.gradient[key], matrix(wanted[key]), floor) for key in keys}
        if self.dtype == torch.bfloat16 and replica.model.arch.experts:  # rounding sends tokens elsewhere
            errors = {"weights as a whole": _distance(got, whole_wanted)}
        worst = max(errors, key=lambda key: math.inf if math.isnan(errors[key]) else errors[key])
        if not self._note("gradient", errors[worst]):
            raise RunError(
                f"The gradient of the {role}'s {worst} differs from plain Transformers' by {errors[worst]:.2%}."
            )

    def after_optim_step(self, trainer: Trainer) -> None:
        """Checks the update. Both optimizers get one gradient, since Adam magnifies the rounding of small ones."""
        trainer.finish_optim_step()
        role = trainer.role
        weights = self._gathered(role, _own_slabs(trainer))
        slabs = (
            _own_slabs(trainer) if self.dtype == torch.float32 else trainer.optimizer.slabs("master", owned_only=True)
        )
        masters = self._gathered(role, slabs)

        def compare() -> None:
            replica = self.replicas[role]
            before = _flat(replica.masters, replica.trained)
            for key in replica.trained:
                replica.masters[key].grad = replica.gradient[key]
            replica.adam.step()
            got, wanted = (_flat(side, replica.trained) - before for side in (masters, replica.masters))
            if not self._note("update", error := _distance(got, wanted)):
                hint = " Its state may not have been restored." if self.config.optimizer_offload == "off" else ""
                raise RunError(f"The {role}'s update differs from torch's AdamW by {error:.2%}.{hint}")
            for key in replica.trained:
                replica.masters[key].copy_(masters[key])
            self._check_weights(role, weights)
            torch.save((list(replica.masters.values()), replica.adam.state_dict()), replica.memory)

        self._on_first(compare)

    def check_run_folder(self, folder: Path) -> None:
        """Checks that the export holds the trained weights. Rank 0 calls it after the job."""
        exported = self._exported(folder / "hf")
        trained = self._trained_weights()
        if wrong := [key for key, one in exported.items() if not self._is_same(matrix(one), trained[key])]:
            self.findings.problems.append(f"The export's {wrong[0]} is not the trained one.")
        self._note("export", float(len(wrong)))

    def _exported(self, folder: Path) -> Tensors:
        return HfModel(folder, self.base_arch).tensors()

    def _trained_weights(self) -> Tensors:
        """Returns what an engine or an export should hold of the policy."""
        return self.replicas[POLICY].model.merged(self._rounded_masters(POLICY))

    def _rounded_masters(self, role: Role) -> Tensors:
        return {key: one.to(self.dtype_of[role](key)).float() for key, one in self.replicas[role].masters.items()}

    def _is_same(self, got: torch.Tensor, wanted: torch.Tensor) -> bool:
        """Returns whether the two are equal.

        A weight with an adapter is wanted in float64, and may differ by rounding.
        """
        rounding = torch.finfo(self.dtype).eps if wanted.dtype == torch.float64 else 0
        return torch.allclose(got.to(wanted.dtype), wanted, rtol=rounding, atol=0)

    def _gathered(self, role: Role, slabs: Iterable[Slab]) -> Tensors:
        """Returns whole float32 matrices, on rank 0. What no rank holds is NaN."""
        parts = self.ranks.gather([(box, values.detach().to("cpu", torch.float32, copy=True)) for box, values in slabs])
        found = {key: torch.full_like(m, math.nan) for key, m in self.replicas[role].masters.items()} if parts else {}
        for box, values in (slab for theirs in parts for slab in theirs):
            found[box.key][place(box, found)] = values
        return found

    def _note(self, check: str, error: float) -> bool:
        """Returns whether the error is within its limit."""
        dtype = self.config.dtype
        limit = (LIMITS[dtype] | (FP8_LIMITS if self.config.uses_fp8 else {})).get(check, 0.0)
        error = 1e30 if math.isnan(error) else min(error, 1e30)
        entry = self.findings.errors.setdefault(dtype, {}).setdefault(check, {"worst": 0.0, "limit": limit})
        entry["worst"] = max(entry["worst"], error)
        return error <= limit

    def _on_first(self, compare: Callable[[], None]) -> None:
        def judged() -> None:
            try:
                with torch.enable_grad():
                    compare()
            except RunError as error:
                self.findings.problems.append(f"In {self.config.dtype}, at step {self.step}: {error}")
                raise
            finally:
                self.keep()

        self.ranks.run_on_first(judged)


def _own_slabs(trainer: Trainer) -> Iterable[Slab]:
    return map(trainer.model.slab, trainer.model.owned_pieces())


def place(box: Box, tensors: Tensors) -> tuple[slice, slice]:
    return box.within(whole(box.key, tensors[box.key].shape))


def _flat(tensors: Tensors, order: Iterable[str]) -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in order]).double()


def _distance(got: torch.Tensor, wanted: torch.Tensor, floor: Any = 0.0) -> float:
    return ((got - wanted).norm() / max(wanted.norm(), floor)).item()
