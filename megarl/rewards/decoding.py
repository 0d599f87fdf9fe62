"""Decode a response's ids into the texts that rewards are given."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megarl.config.rewards import RewardSettings
from megarl.families import harmony, thought_channel
from megarl.reward_types import RewardInput
from megarl.rewards.answer_extraction import THINKING_TAGS, with_thinking_tags

_TAGS = {*THINKING_TAGS, *THINKING_TAGS.values(), "<answer>", "</answer>"}


class ResponseDecoder:
    def __init__(self, settings: RewardSettings, tokenizer: Any) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.known_ids = len(tokenizer)
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
        self.tags = {number for number, text in special.items() if text in _TAGS}
        self.controls = special.keys() - self.tags
        self.channels = harmony.ChannelReader(tokenizer, partial(self.decode, special=False))
        self.thoughts = thought_channel.ThoughtReader(tokenizer, self.decode)

    def decode(self, ids: list[int], special: bool = True) -> str:
        """Decode the ids that the tokenizer knows. The model's vocabulary can be larger."""
        return self.tokenizer.decode([i for i in ids if i < self.known_ids], skip_special_tokens=not special)

    def readable(self, ids: list[int], special: bool = True) -> str:
        """Decode ids for a saved sample. Channels keep their tokens, without which they would run together."""
        if not special and not {self.thoughts.opener, self.thoughts.closer}.isdisjoint(ids):
            return self.decode([i for i in ids if i not in self.controls])
        return self.decode(ids, special or self.channels.has_channels(ids))

    def fill(
        self, item: RewardInput, prompt_ids: list[int], last_turn: list[int] | None = None, closing: str = ""
    ) -> RewardInput:
        """Set the item's texts from its `ids`. The template's `closing` text is removed, as an end token is."""

        def without_closing(text: str) -> str:
            return text.rpartition(closing)[0].rstrip() if closing and closing in text else text

        settings = self.settings
        ids = item.ids
        text_ids = prompt_ids + ids if settings.reward_text == "full" else ids
        item.text = self.decode(text_ids, settings.reward_special_tokens)
        item.text = item.text if settings.reward_special_tokens else without_closing(item.text)
        item.raw_prompt = self.decode(prompt_ids)
        item.raw_response = self.decode(ids)
        if last_turn is not None:  # an answer inside an observation is not the model's
            ids = last_turn
        if settings.reward_text == "full" or settings.reward_special_tokens or last_turn is not None:
            item.plain_response = without_closing(self.decode(ids, special=False))
        if not self.tags.isdisjoint(ids):
            item.tagged_response = without_closing(self.decode([i for i in ids if i not in self.controls]))
        self._read_channels(item, prompt_ids, ids)
        self._read_thoughts(item, prompt_ids, ids, without_closing)
        return item

    def _read_thoughts(
        self, item: RewardInput, prompt_ids: list[int], last_turn: list[int], without_closing: Callable[[str], str]
    ) -> None:
        """Where the response has a thought channel, leave that out of every text that cannot mark it."""
        if not (whole := self.thoughts.split(prompt_ids, item.ids)):
            return
        if not self.settings.reward_special_tokens:
            before = prompt_ids if self.settings.reward_text == "full" else []
            item.text = without_closing(self.decode(before + whole[1], special=False))
        if turn := self.thoughts.split(prompt_ids + _before_last(item.ids, last_turn), last_turn):
            thinking, rest = (self.decode([i for i in ids if i not in self.controls]) for ids in turn)
            thinking = thinking.removeprefix(thought_channel.NAME).strip()
            item.plain_response = without_closing(self.decode(turn[1], special=False))
            item.tagged_response = with_thinking_tags(harmony.Turn(thinking, without_closing(rest), None))

    def _read_channels(self, item: RewardInput, prompt_ids: list[int], last_turn: list[int]) -> None:
        """Where the response is in the harmony format, leave its thinking out of every text that cannot mark it."""
        is_one_turn = len(last_turn) == len(item.ids)
        if turn := self.channels.turn(prompt_ids if is_one_turn else [], last_turn):
            item.plain_response = turn.final
            item.tagged_response = with_thinking_tags(turn)
        if self.settings.reward_special_tokens or not (turn or self.channels.has_channels(item.ids)):
            return
        if turn and is_one_turn:
            text = turn.final
        else:
            found = harmony.messages(self.channels.pieces(item.ids))
            text = "\n".join(one.text for one in found if one.is_final or one.is_call or not one.is_from_assistant)
        item.text = self.decode(prompt_ids, special=False) + text if self.settings.reward_text == "full" else text


def _before_last(ids: list[int], run: list[int]) -> list[int]:
    """Return the ids before the last place at which they have this run."""
    starts = (at for at in range(len(ids) - len(run), -1, -1) if ids[at : at + len(run)] == run)
    return ids[: next(starts, 0)]
