import torch

import megarl
from tests.api.test_trainer import SIZES
from tests.support.ranks import Ranks


def test_the_delta_rule_is_tuned_for_a_ranks_heads_while_the_model_loads(model):
    """In the first step, tuning would keep the other ranks waiting in a collective."""
    settings = SIZES | {"model": model("qwen3_5"), "tp": 2, "dtype": "bfloat16"}

    def script():
        from megarl.models import delta_rule, recurrence

        tuned = []
        recurrence.has_kernel = lambda *_: True
        delta_rule.autotune = lambda *shapes, backward: tuned.append((*shapes, backward))
        with megarl.setup(settings):
            return tuned

    assert Ranks(2, script).results() == [[((2, 6), (4, 10), torch.bfloat16, True)]] * 2
