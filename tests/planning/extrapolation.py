"""The trace of a deep model, from traces of a few of its layers. All of Qwen3-235B takes 11 minutes a stage."""

from dataclasses import replace

from megarl.planning.estimate import Traced, fullest_stages, item_size
from megarl.planning.trace import trace
from megarl.roles import POLICY
from megarl.weights.sync_plan import make_plan
from tests.support.ranks import CONTEXT


def extrapolated(config, grid, models):
    """By stage. Each further layer of a kind adds what the second of that kind added.

    Free parts of the allocator's segments follow no line, so they are taken to be the most that any trace had.
    """
    (arch,) = models.values()
    return {stage: _of_stage(config, grid, arch, stage) for stage in fullest_stages(grid)}


def _of_stage(config, grid, arch, stage):
    layers, kinds = sorted(grid.layers_on(stage, arch.layers)), {}
    recomputed = set(layers[: config.recomputed(len(layers))])
    for layer in layers:
        kinds.setdefault(
            (layer in recomputed, *(replace(block, layer=0) for block in arch.blocks_in({layer}))), []
        ).append(layer)
    firsts, repeated = [alike[0] for alike in kinds.values()], [alike for alike in kinds.values() if alike[1:]]
    choices = [firsts, *([*firsts, alike[1]] for alike in repeated)]
    jobs = [_with_only(sorted(chosen), recomputed, config, grid, arch, stage) for chosen in choices]
    with CONTEXT.Pool(2, maxtasksperchild=1) as pool:
        traces = pool.starmap(trace, jobs, chunksize=1)

    whole, *shallow = (_for_the_engine(*job) for job in [(config, grid, {POLICY: arch}, stage), *jobs])
    tensors, held = {}, {}
    for phase in traces[0].tensors:
        base, *deeper = (one.tensors[phase] - apart(phase) for one, apart in zip(traces, shallow, strict=True))
        added = sum((peak - base) * (len(alike) - 1) for peak, alike in zip(deeper, repeated, strict=True))
        tensors[phase] = base + added + whole(phase)
        held[phase] = tensors[phase] + max(one.held[phase] - one.tensors[phase] for one in traces)
    return Traced(tensors, held)


def _for_the_engine(config, grid, models, stage):
    """A phase's bytes of the engine's weights and the bridge's buffers. They depend on the other stages' layers too."""
    size, arch = item_size(config), models[POLICY]
    plan = make_plan(arch, grid, stage * grid.stage_size, int(config.bucket_mib * 2**20) // size)
    links = [*plan.sends.values(), *plan.receives.values()]
    buffers = 2 * sum(max(sum(transfer.box.size for transfer in bucket) for bucket in link) for link in links)
    return lambda phase: size * (buffers + plan.target.elements * (phase in ("sync", "rollout")))


def _with_only(chosen, recomputed, config, grid, arch, stage):
    """The arguments of a trace in which this stage has only these layers, and each other stage has one."""
    layers = [*[chosen[0]] * stage, *chosen, *[chosen[-1]] * (grid.pp - stage - 1)]
    blocks = [replace(block, layer=place) for place, layer in enumerate(layers) for block in arch.blocks_in({layer})]
    depths = tuple(len(chosen) if other == stage else 1 for other in range(grid.pp))
    config = config.replace(reward=[], recompute_layers=len(recomputed.intersection(chosen)))
    return config, replace(grid, stage_layers=depths), {POLICY: replace(arch, blocks=tuple(blocks))}, stage
