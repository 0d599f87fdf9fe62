"""A sample as a line of samples.jsonl, rollouts/ or eval/."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megarl.images import thumbnail
from megarl.reporting.records import by_reward
from megarl.trajectories import Prompt, ScoredTrajectory, TokenSequence, Trajectory

Record = dict[str, Any]
KEPT_IMAGES = 6


@dataclass(frozen=True)
class SampleRecords:
    decode: Callable[..., str]
    special_tokens: bool  # whether a response's text keeps them

    def with_messages(self, sample: ScoredTrajectory, trajectory: Trajectory) -> Record:
        record = self._readable(sample, trajectory.sequences[0])
        if trajectory.messages is not None:
            record["messages"] = trajectory.messages
        if len(trajectory.sequences) > 1:
            record["sequences"] = [
                {"prompt": self.decode(_without_repeats(sequence.prompt)), "messages": sequence.messages}
                for sequence in trajectory.sequences
            ]
        return record

    def summary(self, sample: ScoredTrajectory, trajectory: Trajectory) -> Record:
        record = self.with_messages(sample, trajectory)
        images = list(trajectory.sequences[0].images)
        for sequence in trajectory.sequences[1:]:
            images += [image for image in sequence.images if all(image.key != seen.key for seen in images)]
        if images:
            record["thumbnails"] = [thumbnail(image.source) for image in images[:KEPT_IMAGES]]
        return record

    def complete(self, sample: ScoredTrajectory, trajectory: Trajectory) -> list[Record]:
        """Returns a record for each sequence, with its tokens."""
        complete = []
        for sequence in trajectory.sequences:
            record = self._readable(sample, sequence)
            tokens = sequence.response
            reply = [{"role": "assistant", "content": record["response"]}]
            record |= {
                "episode": sample.key.name,
                "messages": reply if sequence.messages is None else sequence.messages,
                "prompt_ids": sequence.prompt.ids,
                "response_ids": tokens.ids.tolist(),
                "logprobs": tokens.logprobs.tolist(),
                "loss_mask": tokens.loss_mask.astype(int).tolist(),
                "versions": tokens.versions.tolist(),
            }
            if sequence.prompt.teacher:
                record["teacher_prompt_ids"] = sequence.prompt.teacher.ids
            if sequence.images:
                record["pictures"] = [
                    {"start": i.start, "tokens": len(i.ids), "digest": i.key} for i in sequence.images
                ]
            if tokens.rewards.any():
                record["step_rewards"] = tokens.rewards.tolist()
            complete.append(record)
        return complete

    def _readable(self, sample: ScoredTrajectory, sequence: TokenSequence) -> Record:
        record = {
            "task": sample.request.task,
            "group": sample.key.group,
            "prompt": self.decode(_without_repeats(sequence.prompt)),
            "response": self.decode(sequence.response.ids.tolist(), self.special_tokens),
            "finish_reason": sample.finish_reason.value,
            "reward": sample.reward,
            "scores": by_reward(dict(sample.scores)),
            "answer": sequence.prompt.answer,
            "source": sequence.prompt.source,
            "row": sequence.prompt.row,
        }
        if sample.info:
            record["info"] = dict(sample.info)
        if sample.failed:
            record["error"] = "\n".join(sample.errors.values())
        return record


def _without_repeats(prompt: Prompt) -> list[int]:
    """Returns its ids with an image's placeholder once, in place of its many."""
    ids = list(prompt.ids)
    for image in reversed(prompt.images):
        ids[image.start : image.stop] = [statistics.mode(image.ids)]
    return ids
