"""The host optimizer's step, on a thread of its own, beside whatever does not need its result yet.

The step cannot begin before the gradient's norm is known, and backward cannot begin before the step has read the
gradient. In between lie the gathering of the new weights, the next batch's packing, and one forward pass.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from megarl.config.optimizer import OptimizerSettings
from megarl.models.model_shard import ShardedModel
from megarl.runtime import device
from megarl.training.adam import HostAdam, Shard

BEFORE_LAYERS = -1


class Portion(NamedTuple):
    """Weights that become usable together."""

    layer: float  # the first one of a forward pass that needs any of them
    shards: list[Shard]
    bucket_group: Any = None  # of DDP, if the other data-parallel ranks have shards of them


class HostStep:
    """The thread only copies and computes. Collectives stay on the main thread, in an order that no clock decides."""

    def __init__(
        self, model: ShardedModel, wrapped: list[Any], shards: list[Shard], settings: OptimizerSettings
    ) -> None:
        # A later stage's stream first waits to receive, and the step's copies could queue behind that.
        self.layers = list(model.chunks[0].decoder.layers) if model.chunks[0].pre_process else []
        self.portions = sorted(_portions(model, wrapped, shards), key=lambda portion: portion.layer)
        self.adam = HostAdam([portion.shards for portion in self.portions], model.dtype, settings)
        self._stepping: list[Future[Any]] = []  # each portion's, of the last step
        self._unfinished: deque[tuple[Portion, Future[Any]]] = deque()

    def step(self, lr: float, count: int) -> None:
        """Begins the step, and returns at once."""
        steps = self.adam.steps(lr, count)
        thread = ThreadPoolExecutor(1, "optimizer", initializer=_follow, initargs=(device.recorded_event(),))
        self._stepping = [thread.submit(next, steps) for _ in self.portions]
        self._unfinished.extend(zip(self.portions, self._stepping, strict=True))
        thread.shutdown(wait=False)

    def wait_for_state(self) -> None:
        """Returns when the masters and moments are all stepped, or raises the step's error. Any thread may call it."""
        for stepping in self._stepping:
            stepping.result()

    def finish(self, layer: float = math.inf) -> None:
        """Collective. Makes the new weights usable on this thread's stream, up to those of the layer."""
        while self._unfinished and self._unfinished[0][0].layer <= layer:
            portion, stepping = self._unfinished[0]
            stepping.result().wait()
            if portion.bucket_group:
                portion.bucket_group.start_param_sync(force_sync=True)
            self._unfinished.popleft()

    def finish_during_forward(self, then: Callable[[], None]) -> None:
        """Collective. Has the next forward pass wait for each layer's weights, and before the last one call `then`."""

        def finish_all(*_: Any) -> None:
            self.finish()
            for hook in hooks:
                hook.remove()
            then()

        hooks: list[Any] = []
        if not (self._unfinished and self.layers):
            finish_all()
            return
        self.finish(BEFORE_LAYERS)
        waits = [partial(self._before_layer, number) for number in range(len(self.layers) - 1)] + [finish_all]
        hooks += [layer.register_forward_pre_hook(wait) for layer, wait in zip(self.layers, waits, strict=True)]

    def _before_layer(self, number: int, *_: Any) -> None:
        self.finish(number)


def _follow(gradient_is_ready: Any) -> None:
    device.use_own_stream()
    gradient_is_ready.wait()


def _portions(model: ShardedModel, wrapped: list[Any], shards: list[Shard]) -> Iterator[Portion]:
    """Yields each bucket that is shared with other ranks, and the rest layer by layer."""
    first = model.chunks[0]
    needed_at: dict[Any, float] = defaultdict(lambda: math.inf, dict.fromkeys(first.parameters(), BEFORE_LAYERS))
    for number, layer in enumerate(first.decoder.layers):
        needed_at |= dict.fromkeys(layer.parameters(), number)
    shard_of = {shard.parameter: shard for shard in shards}
    unshared: dict[float, list[Shard]] = defaultdict(list)
    for group in (group for chunk in wrapped for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups):
        parameters = [parameter for bucket in group.buckets for parameter in bucket.params_list]
        own = [shard_of[parameter] for parameter in parameters if parameter in shard_of]
        if group.intra_distributed_optimizer_instance_size > 1:
            yield Portion(min(needed_at[parameter] for parameter in parameters), own, group)
            continue
        for shard in own:
            unshared[needed_at[shard.parameter]].append(shard)
    yield from (Portion(layer, own) for layer, own in unshared.items())
