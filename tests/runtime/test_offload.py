"""What goes back to the host's copy of an offloaded model."""

import torch

from megarl.roles import POLICY
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import Phases


def test_training_copies_back_only_what_trains_and_loading_copies_all():
    frozen, trained = torch.zeros(3), torch.zeros(2)
    offload = OffloadManager("all", Phases())
    offload.add(POLICY, [frozen], [trained])

    def after_adding_one(**use):
        with offload.using(POLICY, **use):
            frozen.add_(1)
            trained.add_(1)
        offload.release_models()
        offload.bring_weights(POLICY)
        return frozen[0].item(), trained[0].item()

    assert after_adding_one() == (0, 0)
    assert after_adding_one(training=True) == (0, 1)
    assert after_adding_one(changes_weights=True) == (1, 2)
