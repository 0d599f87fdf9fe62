"""Training steps on CPU tensors that take the GPU's branches."""

import gc

from tests.rehearsal import hopper


def start():
    """Sends Megatron to the CPU as a job does, but leaves it its own fused functions and kernels."""
    from megarl.runtime import device
    from megarl.runtime.cpu import fusions

    device.prepare_environment()
    fusions.install = hopper.returning(None)
    device.select()


def finish_imports():
    import megarl.rl.loop
    import megarl.training.trainer_factory  # noqa: F401
    import tests.support.learn  # noqa: F401

    gc.freeze()


def learn_here(steps, **settings):
    """`tests.support.learn.learn` on one rank, in this process."""
    from tests.support import learn

    learn.rank_group()
    learn.on_ranks = lambda size, function: [function()]
    return learn.learn(1, steps, **settings)
