"""Count the kernels that one micro-batch launches on a GPU, and its waits for the device, on fake tensors."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.planning.routing import assume_imbalance
from megarl.planning.trace import join_as_stage, run_fullest_steps
from megarl.roles import Role
from megarl.runtime.fusing import Fused
from megarl.runtime.phase_timers import Phases

aten = torch.ops.aten
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_efficientzerotensor", "lift_fresh", "detach", "resize")
_NEED_VALUES = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)


class Launches(TorchDispatchMode):
    """Counts launches and waits.

    An operation on the device is one launch, and so is a function that a GPU runs as one kernel.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()
        self.micro_batches = 0
        self.is_counting = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = 0 if op is aten._local_scalar_dense.default else op(*args, **kwargs)
        name = op.overloadpacket.__name__
        read, written = (
            {leaf.device.type for leaf in tree_leaves(side) if torch.is_tensor(leaf)} for side in (args, result)
        )
        if self.is_counting and "meta" in read | written and op.namespace != "prim":
            is_copy = op in (aten._to_copy.default, aten.copy_.default) and len(read | written) > 1
            if op in _NEED_VALUES or (is_copy and not kwargs.get("non_blocking") and args[2:] != (True,)):
                self.waits[name] += 1
            elif not op.is_view and not name.startswith(_NO_KERNEL):
                self.kernels[name] += 1
        return result

    @contextmanager
    def counting(self, is_on: bool) -> Iterator[None]:
        before = self.is_counting
        self.is_counting = is_on
        yield
        self.is_counting = before

    def as_one(self, function: Callable[..., Any], name: str, kernels: int = 1) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.kernels[name] += kernels * self.is_counting
            with self.counting(False):
                return function(*args, **kwargs)

        return counted


def count(
    config: ResolvedConfig, grid: ProcessGrid, models: dict[Role, Architecture], stage: int
) -> dict[str, dict[str, float]]:
    """Returns the launches and waits of a mean training micro-batch.

    It patches the process, so call it in a new one.
    """
    ranks = join_as_stage(grid, stage)
    launches = Launches()
    _watch(launches)
    with FakeTensorMode(allow_non_fake_inputs=True), launches:
        run_fullest_steps(config, grid, models, Phases(), ranks)
    found = {"kernels": launches.kernels, "waits": launches.waits}
    return {
        kind: {name: n / launches.micro_batches for name, n in ops.most_common() if n} for kind, ops in found.items()
    }


class _OneEachWay(torch.autograd.Function):
    """A fused function, whose gradients take one kernel too."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *args: Any) -> Any:
        ctx.gradients = backward
        ctx.args = args
        return forward(*args)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        return None, None, *ctx.gradients(ctx.args)


def _gradients(args: tuple[torch.Tensor, ...]) -> list[torch.Tensor | None]:
    return [torch.empty_like(arg) if arg.requires_grad else None for arg in args]


def _watch(launches: Launches) -> None:
    from megatron.core.fusions import fused_bias_swiglu

    from megarl.models import token_dispatcher
    from megarl.runtime.cpu import fusions
    from megarl.training import pipeline

    run = pipeline.run

    def counted(
        model: Any, batches: list[Any], loss_of: Any, temperature: float, wrapped: Any = None, routing: Any = "own"
    ) -> Any:
        launches.micro_batches += len(batches) if wrapped else 0
        with launches.counting(bool(wrapped)):
            return run(model, batches, loss_of, temperature, wrapped, routing)

    def fused(self: Fused, *args: Any) -> Any:
        name = self.function.__name__
        once = launches.as_one(self.function, self.function.__name__)
        if not torch.is_grad_enabled():
            return once(*args)
        return _OneEachWay.apply(once, launches.as_one(_gradients, f"{name} backward"), *args)

    assume_imbalance()
    read_traffic = token_dispatcher.read_traffic

    def waiting(*args: Any) -> Any:
        launches.waits["read_traffic"] += launches.is_counting
        return read_traffic(*args)

    token_dispatcher.read_traffic = waiting  # type: ignore[assignment]
    pipeline.run = counted
    Fused.__call__ = fused  # type: ignore[method-assign]
    # What stands in for torch's and Megatron's own GPU kernels. The norm's backward has one for each gradient.
    for owner, name, kernels in (
        (fusions.RmsNorm, "forward", 1),
        (fusions.RmsNorm, "backward", 2),
        (fused_bias_swiglu, "swiglu", 1),
        (fused_bias_swiglu, "swiglu_back", 1),
    ):
        setattr(
            owner, name, launches.as_one(getattr(owner, name), f"{owner.__name__.rpartition('.')[2]}.{name}", kernels)
        )
