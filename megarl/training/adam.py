"""AdamW over each rank's slice of the weights: Megatron's distributed optimizer, or the same step on the host."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch.optim.adamw import adamw

from megarl.config.optimizer import OptimizerSettings
from megarl.runtime import device

STAGING_ELEMENTS = 1 << 24


@dataclass
class Shard:
    """The run of a flattened parameter that this data-parallel rank updates."""

    name: str
    parameter: Any
    start: int
    stop: int
    state: dict[str, torch.Tensor] = field(default_factory=dict)  # float32: master, exp_avg, exp_avg_sq

    @property
    def weights(self) -> torch.Tensor:
        return self.parameter.detach().view(-1)[self.start : self.stop]

    @property
    def gradient(self) -> torch.Tensor:
        return self.parameter.main_grad.view(-1)[self.start : self.stop]


class DeviceAdam:
    def __init__(
        self, wrapped: list[Any], shards: list[Shard], dtype: torch.dtype, settings: OptimizerSettings
    ) -> None:
        config = OptimizerConfig(
            lr=0.0,
            min_lr=0.0,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.adam_betas[0],
            adam_beta2=settings.adam_betas[1],
            adam_eps=settings.adam_eps,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        self.optimizer = get_megatron_optimizer(config, wrapped, use_gloo_process_groups=False)
        self.inner = [part.optimizer for part in self.optimizer.chained_optimizers if not part.is_stub_optimizer]
        by_parameter = {id(shard.parameter): shard for shard in shards}
        for part in self.optimizer.chained_optimizers:
            for parameter in getattr(part, "model_param_group_index_map", ()):
                shard = by_parameter[id(parameter)]
                master = part._get_main_param_and_optimizer_states(parameter)["param"]
                assert master.numel() == shard.stop - shard.start
                if parameter.dtype != dtype:  # a float32 weight's master would be a view of it, and offloaded with it
                    master.data = master.data.clone()
                # Made now rather than at the first step, so that memory shows at once and a resume can fill them.
                moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
                part.optimizer.state[master].update(moments)
                shard.state = moments | {"master": master}
        self.weight_decay = settings.weight_decay

    def step(self, lr: float, count: int) -> None:
        """`count` is this update's number, from 1."""
        for inner in self.inner:
            for group in inner.param_groups:
                group.update(lr=lr, weight_decay=self.weight_decay * group["wd_mult"])
                if isinstance(inner, torch.optim.AdamW):
                    group.update(fused=True, foreach=False)  # the default makes a temporary as large as the moments
                    for master in group["params"]:
                        inner.state[master]["step"] = master.new_full((), count - 1)
                else:  # the fused Adam of Transformer Engine and apex counts in the group
                    group["step"] = count - 1
        self.optimizer.prepare_grads()
        self.optimizer.step_with_ready_grads()


class HostAdam:
    """Masters and moments stay in host memory. Gradients come down and weights go up in slices,
    through two pinned slots each, while the slice between them is stepped on all of this rank's cores."""

    def __init__(self, portions: list[list[Shard]], dtype: torch.dtype, settings: OptimizerSettings) -> None:
        """The `portions` are stepped in their order."""
        self.settings = settings
        self.slices: list[tuple[Shard, slice]] = []
        self.portions: list[range] = []  # of the slices
        for shards in portions:
            first = len(self.slices)
            for shard in shards:
                size = shard.stop - shard.start
                master = torch.empty(size).copy_(shard.weights)
                shard.state = {
                    "master": master,
                    "exp_avg": torch.zeros_like(master),
                    "exp_avg_sq": torch.zeros_like(master),
                }
                starts = range(0, size, STAGING_ELEMENTS)
                self.slices += [(shard, slice(start, min(start + STAGING_ELEMENTS, size))) for start in starts]
            self.portions.append(range(first, len(self.slices)))
        size = max((part.stop - part.start for _, part in self.slices), default=0)
        self.gradients = device.pinned(2 * size, torch.float32).view(2, size)
        self.weights = device.pinned(2 * size, dtype).view(2, size)

    def steps(self, lr: float, count: int) -> Iterator[Any]:
        """Steps one portion at a time, and yields the event at which its weights are on the device."""
        arriving = self._fetch(0)
        for portion in self.portions:
            for index in portion:
                # Copies run in order on one stream, so this wait also frees the slot of the upload before last.
                arrived, arriving = arriving, self._fetch(index + 1)
                arrived.synchronize()
                self._step_slice(index, lr, count)
            yield device.recorded_event()

    def _fetch(self, index: int) -> Any:
        if index < len(self.slices):
            shard, part = self.slices[index]
            self.gradients[index % 2, : part.stop - part.start].copy_(shard.gradient[part], non_blocking=True)
        return device.recorded_event()

    def _step_slice(self, index: int, lr: float, count: int) -> None:
        shard, part = self.slices[index]
        slot = index % 2, slice(part.stop - part.start)
        master, exp_avg, exp_avg_sq = (shard.state[name][part] for name in ("master", "exp_avg", "exp_avg_sq"))
        adamw(
            [master],
            [self.gradients[slot]],
            [exp_avg],
            [exp_avg_sq],
            [],
            [torch.tensor(count - 1.0)],
            fused=True,
            amsgrad=False,
            beta1=self.settings.adam_betas[0],
            beta2=self.settings.adam_betas[1],
            lr=lr,
            weight_decay=self.settings.weight_decay if shard.parameter.dim() > 1 else 0.0,
            eps=self.settings.adam_eps,
            maximize=False,
        )
        is_staged = shard.parameter.dtype == self.weights.dtype  # all but the few that keep float32
        shard.weights[part].copy_(self.weights[slot].copy_(master) if is_staged else master, non_blocking=is_staged)
