"""Under torchrun: the bridge against gathering whole tensors on every rank and calling vLLM's loader.

With no arguments, it times the bridge's plan for large jobs.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.running import spread
from megarl.config.loading import load_config
from megarl.config.process_grid import ProcessGrid
from megarl.families.model_weights import model_weights, shapes
from megarl.rollout.engine import Engine
from megarl.runtime import device, world
from megarl.runtime.ranks import RankGroup
from megarl.weights.layouts import engine_layout, matrix, trainer_layout, whole
from megarl.weights.model_files import ModelFiles
from megarl.weights.sync_plan import make_plan
from megarl.weights.vllm_bridge import Bridge

LARGE_JOBS = (
    ("Qwen2.5-72B", ProcessGrid(tp=8, pp=8, dp=16, rollout_tp=8)),
    ("DeepSeek-V3", ProcessGrid(tp=2, pp=3, dp=4, ep=16, cp=4, rollout_tp=4, rollout_dp=8)),
    ("DeepSeek-V3", ProcessGrid(tp=2, pp=3, dp=4, ep=16, cp=4, rollout_tp=32)),
)


def print_plan_times() -> None:
    print("\n| Model | Ranks | Trainer | Engine | A rank's plan, s |\n|---|---|---|---|---|")
    for name, grid in LARGE_JOBS:
        arch = ModelFiles.find(f"tests/fixtures/shapes/{name}").architecture
        times = []
        for _ in range(3):
            model_weights.cache_clear()
            started = time.perf_counter()
            make_plan(arch, grid, grid.size - 1, 32 << 20)
            times.append(time.perf_counter() - started)
        layouts = f"TP{grid.tp} x PP{grid.pp} x EP{grid.ep} | TP{grid.rollout_tp} x DP{grid.rollout_dp}"
        print(f"| {name} | {grid.size:,} | {layouts} | {spread(times)} |", flush=True)


def gathered(model: Any, layouts: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter goes to the other stages, is gathered over TP, and is cut into Hugging Face tensors."""
    from megatron.core import parallel_state

    grid, tp_rank = model.grid, model.grid.tp_rank(model.rank)
    for weight in model_weights(model.arch):
        stage = next(stage for stage in range(grid.pp) if weight.name in layouts[stage * grid.tp].shapes)
        owners = layouts[stage * grid.tp : (stage + 1) * grid.tp]
        own = model.parameters.get(weight.name)
        shard = torch.empty(owners[0].shapes[weight.name]) if own is None else matrix(own.detach())
        dist.broadcast(shard, stage * grid.tp + tp_rank, parallel_state.get_pipeline_model_parallel_group())
        shards = [shard] if weight.cut == "whole" else [torch.empty_like(shard) for _ in owners]
        if weight.cut != "whole":
            dist.all_gather(shards, shard, parallel_state.get_tensor_model_parallel_group())
        tensors = {key: torch.empty(shape) for key, shape in shapes([weight]).items()}
        for layout, values in zip(owners, shards, strict=False):
            for piece in (piece for piece in layout.pieces if piece.parameter == weight.name):
                tensor = tensors[piece.box.key]
                matrix(tensor)[piece.box.within(whole(piece.box.key, tensor.shape))] = values[piece.slices()]
        yield from tensors.items()


def seconds(ranks: RankGroup, work: Callable[[], Any]) -> list[float]:
    times = []
    for _ in range(6):
        ranks.barrier()
        started = time.perf_counter()
        work()
        ranks.barrier()
        times.append(time.perf_counter() - started)
    return times


def main(folder: Path, source: str, tp: int) -> None:
    ranks = world.start()
    device.select(world.local_rank())
    from megarl.models.model_shard import ShardedModel

    settings = {
        "tp": tp,
        "pp": 2,
        "dtype": "float32",
        "kv_cache_gib": 0.01,
        "max_prompt_tokens": 8,
        "max_new_tokens": 8,
    }
    config, files = load_config(settings | {"sampling_options": {"ignore_eos": True}})[0], ModelFiles.find(source)
    grid, arch = ProcessGrid.of(config, world.size()), files.architecture
    engine = Engine(files, config, config, config.engine_limits(grid.engines), tp, [])
    device.share_cores(world.local_size())
    world.split(grid, ranks.timeout)
    model, bridge = (
        ShardedModel(arch, grid, ranks.rank, torch.float32),
        Bridge(arch, grid, ranks.rank, torch.float32, int(config.bucket_mib * 2**20)),
    )
    model.load(files.weights())
    parameters, layouts = engine.wake_weights(), [trainer_layout(arch, grid, rank) for rank in range(grid.size)]

    result: dict[str, Any] = {"bridge": seconds(ranks, lambda: bridge.sync(model.read, parameters))}
    ours = {name: parameter.clone() for name, parameter in parameters.items()}
    engine.sleep()
    engine.wake_weights()  # poisoned again
    result["gather"] = seconds(ranks, lambda: engine.model.load_weights(gathered(model, layouts)))
    assert all(torch.equal(ours[name], parameters[name]) for name in ours)

    needed = [piece.box for piece in engine_layout(arch, tp, world.rank() % tp).pieces]
    held = [a.overlap(b.box) for a in needed for b in model.layout.pieces if a.key == b.box.key]
    missing = sum(box.size for box in needed) - sum(box.size for box in held if box)
    result["received"], result["lower_bound"] = zip(
        *ranks.all_gather((bridge.bytes_received, 4 * missing)), strict=True
    )
    if world.rank() == 0:
        (folder / "result.json").write_text(json.dumps(result))
    engine.close()


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    else:
        print_plan_times()
