"""The largest micro-batch of supervised training, DPO and reward models."""

from megarl.config.root_config import Config, ResolvedConfig


def sides(config: Config) -> int:
    """Returns how many continuations follow one prompt."""
    return 2 if config.trains_pairs else 1


def longest_example(config: Config) -> int:
    """Returns the most tokens that must stay in one micro-batch: a sequence, or a pair that shares next to nothing."""
    return sides(config) * config.max_tokens


def pass_tokens(config: ResolvedConfig) -> int:
    """Returns the most tokens in a micro-batch: the budget, unless an example is larger or the whole batch smaller."""
    longest = longest_example(config)
    if not config.trains_pairs:  # a conversation may be any number of sequences
        return max(longest, config.micro_batch_tokens)
    return max(longest, min(config.micro_batch_tokens, config.batch_size * longest))


def pass_prompt_tokens(config: ResolvedConfig, tokens: int) -> int:
    """Returns how many of a micro-batch's tokens can belong to prompts."""
    if not config.trains_pairs:
        return tokens
    return min(tokens, max(config.micro_batch_tokens, config.max_tokens), config.batch_size * config.max_tokens)


def pass_keys(config: ResolvedConfig, tokens: int) -> int:
    """Returns the most keys that attention gathers for a micro-batch. Each continuation copies its prompt's."""
    return tokens + sides(config) * pass_prompt_tokens(config, tokens)
