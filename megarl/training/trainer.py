"""The `Trainer`: one Megatron model with its optimizer. It knows no algorithm."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from megarl.checkpoint import manifest
from megarl.checkpoint.manifest import Manifest, Progress
from megarl.datum import Datum
from megarl.errors import MisuseError, collecting
from megarl.models.model_shard import ShardedModel
from megarl.models.parameter_rows import rows_from_host
from megarl.roles import Role
from megarl.runtime import device
from megarl.runtime.offload import OffloadManager
from megarl.runtime.ranks import RankGroup
from megarl.training import batch_distribution, checkpoints, export, pipeline
from megarl.training.checkpoints import TrainedModel
from megarl.training.custom_loss import SequenceLoss
from megarl.training.data_checks import checked_data
from megarl.training.micro_batch import MicroBatch
from megarl.training.optimizer import ShardedOptimizer
from megarl.training.origin import ModelOrigin
from megarl.weights.dist_checkpoint import DistCheckpoint
from megarl.weights.vllm_bridge import Bridge

Folder = str | os.PathLike[str]


class Trainer:
    """Every rank makes the same calls. Each call takes the GPU from whatever had it.

    `forward`, `forward_backward`, `optim_step`, `save_state`, `load_state` and `export` are public.
    """

    def __init__(
        self,
        role: Role,
        model: ShardedModel,
        optimizer: ShardedOptimizer | None,  # None for a frozen model
        offload: OffloadManager,
        ranks: RankGroup,
        *,
        micro_batch_tokens: int,
        max_tokens: int,  # of one sequence of a script's
        temperature: float,
        routing: pipeline.Routing,
        origin: ModelOrigin | None,
    ) -> None:
        self.role = role
        self.model = model
        self.offload = offload
        self.ranks = ranks
        self.micro_batch_tokens = micro_batch_tokens
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.routing = routing
        self.weights_version = 0  # grows whenever the weights change
        self.bridge: Bridge | None = None  # to the engines, for the policy
        self._optimizer = optimizer
        self._origin = origin
        self._is_half_loaded = False

    def forward(self, data: Iterable[Datum]) -> list[torch.Tensor]:
        """Returns each datum's log-probs, as a host tensor as long as its ids, with 0 off the mask."""
        checked = checked_data(data, self.model.arch, self.max_tokens)
        flat = ["it takes data one by one, and not as tuples."] if checked.tuples else []
        self._check_call("trainer.forward", checked.digest, checked.problems + flat)
        outputs = self.forward_packed(self.pack(checked.data, replicated=True))
        mine = {index: values.numpy() for index, values in outputs.items() if self.model.reports}
        found = {index: values for theirs in self.ranks.all_gather(mine) for index, values in theirs.items()}
        return [
            F.pad(torch.tensor(found[index]), (datum.prompt_length or 0, 0)).where(torch.tensor(datum.loss_mask), 0)
            for index, datum in checked.data.items()
        ]

    def forward_backward(
        self, data: Iterable[Datum] | Iterable[Sequence[Datum]], loss: Callable[..., torch.Tensor]
    ) -> dict[str, float]:
        """Adds the gradient of the sum of `loss` over the data. Returns that sum, and the number of target tokens.

        `loss(logprobs, inputs)` returns a loss for each token of one datum. If the data come as tuples, it gets a list
        of each for one tuple, and returns one number.
        """
        checked = checked_data(data, self.model.arch, self.max_tokens)
        problems = checked.problems + (
            [] if callable(loss) else ["the loss must be a function of logprobs and inputs."]
        )
        self._check_call("trainer.forward_backward", checked.digest, problems)
        if not (tokens := sum(int(datum.loss_mask.sum()) for datum in checked.data.values())):
            return {"loss": 0.0, "tokens": 0}  # and no gradient, since Adam's momentum would move weights on one of 0
        groups = {index: number for number, indices in enumerate(checked.tuples or ()) for index in indices}
        batches = self.pack(checked.data, groups, replicated=True, whole_groups=bool(groups))
        batch_loss = SequenceLoss(loss, checked.data, checked.tuples)
        sums = self.forward_backward_packed(batches, batch_loss)
        try:
            self._check_call("trainer.forward_backward", problems=batch_loss.problems)
        except MisuseError:
            self.optimizer.discard_last_gradient()
            raise
        total = torch.stack(sums).double().sum().cpu() if self.model.reports else torch.zeros((), dtype=torch.float64)
        return {"loss": self.ranks.all_reduce(total).item(), "tokens": tokens}

    def optim_step(self, lr: float) -> dict[str, float]:
        """Clips the gradient, takes one AdamW step and clears the gradient. Returns `grad_norm`, before clipping.

        If there is no gradient, or one that is not finite, nothing changes.
        """
        rate = float(lr) if hasattr(lr, "__float__") else math.nan
        problems = [] if 0 <= rate < math.inf else [f"lr must be a number of 0 or more, not {lr!r:.40}."]
        self._check_call("trainer.optim_step", rate, problems)
        if not self.optimizer.has_gradient:
            return {"grad_norm": 0.0}
        norm = self.begin_optim_step(rate)
        self.finish_optim_step()
        return {"grad_norm": norm}

    def save_state(self, folder: Folder) -> None:
        """Writes the weights and the optimizer's state as a checkpoint, which any layout can load."""
        target = self._agreed_folder("trainer.save_state", folder)
        problems: list[str] = []
        with collecting(problems):
            self.ranks.run_on_first(lambda: checkpoints.check_may_replace(target, self.origin))
        self.ranks.raise_problems(problems, MisuseError)
        self.offload.refresh_host_copy(self.role)
        updates = self.optimizer.updates
        progress = asdict(Progress(step=updates, updates={self.role.name: updates}))
        described = Manifest(manifest.FORMAT, progress, self.origin.settings, self.origin.fingerprints)
        checkpoints.write_checkpoint(target, [self.trained_model], lambda: described, self.ranks)

    def load_state(self, folder: Folder) -> int:
        """Sets the weights and the optimizer's state from a checkpoint. Returns how many updates that had taken."""
        checkpoint = self._agreed_folder("trainer.load_state", folder)
        problems: list[str] = []
        with collecting(problems):
            updates = checkpoints.check_suits(checkpoint, self.trained_model)
        self.ranks.raise_problems(problems, MisuseError)
        self.optimizer.clear_gradient()
        self._is_half_loaded = True
        self.weights_version += 1
        with self.offload.using(self.role, changes_weights=True), collecting(problems):
            self.model.load(DistCheckpoint(checkpoint, f"{self.role}/"))
            self.optimizer.reset_masters()
            checkpoints.read_optimizer_state(checkpoint, self.role, self.optimizer, updates)
        self.ranks.raise_problems(problems, MisuseError)
        self._is_half_loaded = False
        return updates

    def export(self, folder: Folder, adapter: bool = False) -> None:
        """Writes a Hugging Face model, with LoRA merged in. With `adapter`, writes the LoRA adapter alone, for PEFT."""
        target = self._agreed_folder("trainer.export(adapter=True)" if adapter else "trainer.export", folder)
        problems = ["This model has no adapter to export. Give setup a lora_rank."] * (
            adapter and not self.model.arch.lora
        )
        with collecting(problems):
            self.ranks.run_on_first(lambda: export.check_may_replace(target, self.model, self.origin))
        self.ranks.raise_problems(problems, MisuseError)
        self.write_export(target, adapter)

    # megarl's own loops use the calls below, which leave each sequence's results on the ranks that computed them.

    def pack(
        self,
        data: Mapping[int, Datum],
        groups: Mapping[int, Hashable] = {},
        replicated: bool = False,
        whole_groups: bool = False,
        targets_only: bool = False,
        micro_batch_tokens: int | None = None,  # default: this trainer's
    ) -> list[MicroBatch]:
        """Returns this rank's micro-batches. The policy's suit every trainer of the job.

        Each rank gives the data that it owns, under numbers that are unique across ranks; if `replicated`, all give
        all. Data share a prompt only within one of the `groups`. With `whole_groups`, each stays in one micro-batch.
        With `targets_only`, the head skips the tokens off the mask, whose outputs are then 0.
        """
        if self.routing == "own":  # the engine's experts are the policy's, whose layers may be others
            data = {index: replace(datum, routed_experts=None) for index, datum in data.items()}
        return batch_distribution.distribute(
            data,
            groups,
            self.model,
            micro_batch_tokens or self.micro_batch_tokens,
            self.ranks,
            replays_routing=self.routing == "replayed",
            replicated=replicated,
            whole_groups=whole_groups,
            targets_only=targets_only,
        )

    def forward_packed(
        self, batches: list[MicroBatch], temperature: float | None = None, without_adapters: bool = False
    ) -> dict[int, torch.Tensor]:
        """Returns the log-probs or values after each sequence's prompt, by its number, on the last stage alone."""

        def keep(_: MicroBatch, outputs: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return outputs.new_zeros(()), outputs

        routing = "own" if without_adapters else self.routing
        with self.offload.using(self.role), self.model.without_adapters() if without_adapters else nullcontext():
            outputs = pipeline.run(self.model, batches, keep, temperature or self.temperature, routing=routing)
        by_batch = zip(batches, outputs, strict=False)
        return {index: own for batch, values in by_batch for index, own in batch.split(values.cpu()).items()}

    def forward_backward_packed(
        self, batches: list[MicroBatch], loss: pipeline.BatchLoss, with_gradient: bool = True
    ) -> list[Any]:
        """Adds the gradient of the micro-batches' losses. Returns what `loss` recorded, on the last stage alone."""
        with self.offload.using(self.role, training=with_gradient):
            if not with_gradient:
                return pipeline.run(self.model, batches, loss, self.temperature, routing=self.routing)
            with self.optimizer.accumulating() as wrapped:
                return pipeline.run(self.model, batches, loss, self.temperature, wrapped, self.routing)

    def begin_optim_step(self, lr: float) -> float:
        """Returns the gradient's norm. A step on the host may still be running, and every later call waits for it."""
        with self.offload.using(self.role, training=True):
            norm = self.optimizer.begin_step(lr)
        self.weights_version += math.isfinite(norm)
        return norm

    def finish_optim_step(self) -> None:
        with self.offload.phases.phase(self.role.phase):
            self.optimizer.finish_step()

    def write_export(self, target: Path, adapter: bool) -> None:
        """Replaces whatever `target` holds."""
        self.optimizer.finish_step()
        self.offload.bring_weights(self.role)
        export.write_export(target, self.model, self.origin, adapter, self.ranks)

    def write_into(self, parameters: dict[str, torch.Tensor]) -> None:
        """Streams the weights into an engine's parameters."""
        assert self.bridge
        on_host = self.offload.read_in_sync
        read = partial(self.model.read, rows_of=rows_from_host(on_host)) if on_host else self.model.read
        self.bridge.sync(read, parameters)

    def free_memory(self) -> None:
        """Gives up the device's memory for good, though a script may still hold this object."""
        state = [tensor for shard in self.optimizer.shards for tensor in shard.state.values()]
        gradients = [buffer.grad_data for buffer in self.optimizer.buffers]
        for tensor in (*self.model.parameters.values(), *state, *gradients):
            tensor.untyped_storage().resize_(0)
        self.bridge = None
        device.release_cache()

    @property
    def optimizer(self) -> ShardedOptimizer:
        assert self._optimizer, f"the {self.role} is frozen"
        return self._optimizer

    @property
    def origin(self) -> ModelOrigin:
        assert self._origin, f"the {self.role} has no files"
        return self._origin

    @property
    def trained_model(self) -> TrainedModel:
        return TrainedModel(self.role, self.optimizer, self.origin, self.offload.offloaded.get(self.role))

    def _check_call(self, name: str, arguments: object = "", problems: Sequence[str] = ()) -> None:
        if self._is_half_loaded and name != "trainer.load_state":
            problems = ["a load_state that failed left the weights mixed. Load a whole checkpoint first."]
        self.ranks.check_same_call(name, arguments, problems)

    def _agreed_folder(self, call: str, folder: Any) -> Path:
        is_path = isinstance(folder, str | os.PathLike) and bool(os.fspath(folder))
        path = Path(folder).expanduser().resolve() if is_path else Path()
        self._check_call(call, str(path), [] if is_path else [f"it takes a folder's path, not {folder!r:.40}."])
        return path
