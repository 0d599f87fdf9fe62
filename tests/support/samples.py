"""Scored trajectories made by hand."""

from dataclasses import replace

import numpy as np

from megarl.trajectories import (
    Prompt,
    RolloutRequest,
    SampleKey,
    ScoredTrajectory,
    Tokens,
    TokenSequence,
    Trajectory,
    TrajectoryHeader,
)


def scored(group=0, prompt=(1,), ids=(), logprobs=(), loss_mask=None, owner=0, held_out=False, task="", **fields):
    row, tokens = Prompt(group, list(prompt)), Tokens.sampled(ids, logprobs)
    if loss_mask is not None:
        tokens = replace(tokens, loss_mask=np.array(loss_mask, bool))
    request = RolloutRequest.for_row(row, SampleKey(group=group, held_out=held_out), seed=0, task=task)
    header = TrajectoryHeader.of(Trajectory(request, (TokenSequence(row, tokens),)), owner)
    return ScoredTrajectory(**vars(header) | fields)
