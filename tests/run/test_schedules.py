"""Learning rates in whole runs, and the deadline's margin."""

import pytest
import torch
import transformers

from megarl.checkpoint.manifest import Progress
from megarl.run.deadline import Deadline
from megarl.runtime.ranks import RankGroup
from tests.support.runs import Run


def test_the_policys_schedule_starts_after_the_critics_warm_up_and_can_be_set_anew(job, model):
    settings = {"model": str(model(num_hidden_layers=1)), "algo": "ppo", "critic_warmup": 2, "max_new_tokens": 3}
    settings |= {"lr_schedule": "cosine", "warmup_steps": 2, "kl_coef": 0.1, "kl_target": 1.0, "kl_horizon": 10}

    def theirs(step, total):
        return 1e-3 * transformers.get_scheduler("cosine", torch.optim.SGD([torch.zeros(1)]), 2, total).lr_lambdas[0](
            step
        )

    run = Run(1, job(steps=7, **settings))
    assert [row["lr"] for row in run.metrics] == pytest.approx([0, 0, 5e-4, 1e-3, *(theirs(n, 5) for n in (2, 3, 4))])
    assert [row["kl_coef"] for row in run.metrics[:4]] == pytest.approx([0.1, 0.1, 0.1, 0.08])
    assert "schedule ends" not in run.output

    refusal = str(Run(1, job(steps=8, **settings), refused=True).error)
    assert "ends at step 7, so steps 8 to 8 would train at a learning rate of 0. Give --schedule-steps 8" in refusal
    assert len(run.metrics) == 7 and (run.path / "status").read_text() == "finished\n"
    renewed = Run(1, job(steps=9, schedule_steps=9, **settings))
    assert [row["lr"] for row in renewed.metrics[7:]] == pytest.approx([theirs(5, 7), theirs(6, 7)])
    assert "schedule ends" not in renewed.output


def test_a_stall_is_forgotten():
    progress = Progress(step=3, save_seconds=5.0)
    deadline = Deadline(0, progress, 10**12, RankGroup())
    deadline.note({"time/step": 60, "time/eval": 900})
    deadline.note({"time/step": 3600, "time/eval": 30})
    assert deadline.margin == 3600 + 30 + 2 * 5
    assert Deadline(0, progress, 10**12, RankGroup()).margin == 30 + 2 * 5, "the next allocation"
    for _ in range(10):
        deadline.note({"time/step": 60})
    assert deadline.margin == 60 + 30 + 2 * 5
