"""Settings of episodes with more than one turn."""

from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_serializer, field_validator
from pydantic_core import PydanticCustomError

from megarl.config.fields import Count, Positive, Whole, setting
from megarl.config.rewards import callable_name
from megarl.config.user_code import CodeSettings

Target = str | Callable[..., Any]
Address = Annotated[str, AfterValidator(lambda text: str(IPv4Address(text)))]
SEQUENCE_BUDGETS = 4  # in an agent's episode, by default


class EpisodeSettings(CodeSettings):
    """Episodes"""

    tools: list[str | Callable[..., Any]] = setting(
        [],
        "What the model may call: python, which runs its code in the sandbox; or your functions, as file.py, "
        "file.py:name, package.module:name or a verl tool YAML.",
    )
    environment: str | Callable[..., Any] | dict[str, Callable[..., Any]] = setting(
        "", "A class with `reset`, and either `step` or methods that are tools. One instance for each episode."
    )
    agent: str | Callable[..., Any] = setting(
        "", "`async def run(row, base_url, api_key)`, which talks to an endpoint with OpenAI's and Anthropic's APIs."
    )
    agent_command: str | list[str] = setting(
        "",
        "A program in place of --agent: a shell command, or in a recipe also a list of words. "
        "It gets the endpoint's address and key in the usual variables.",
    )
    endpoint_host: Address = setting(
        "127.0.0.1", "The IPv4 address that an agent's endpoint listens on. 0.0.0.0: all of each node's.", resume="free"
    )
    stop: list[Annotated[str, Field(min_length=1)]] = setting(
        [], "A turn ends with the token that completes one of these texts."
    )
    max_turns: Whole = setting(0, "The most replies in an episode. 0: as many as --max-new-tokens holds.")
    max_episode_tokens: Whole = setting(
        0,
        "The most tokens after the prompts of all of an agent's sequences, each of which may have --max-new-tokens. "
        f"0: {SEQUENCE_BUDGETS} times that.",
    )
    tool_timeout: Positive = setting(
        60.0, "Seconds for one call of a tool or an environment, and between an agent's requests.", resume="free"
    )
    max_observation_chars: Annotated[int, Field(ge=100, le=10**7)] = setting(
        20_000, "A longer result of a tool or an environment loses its middle."
    )
    episode_concurrency: Count = setting(
        256, "Episodes under way beside each engine, where each needs a process.", resume="free"
    )

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools) or self.makes_own_prompts

    @property
    def makes_own_prompts(self) -> bool:
        """Whether an environment or an agent is given, which may supply prompts and rewards."""
        return bool(self.environment) or self.has_agent

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.agent_command)

    def episode_tokens(self, max_new_tokens: int) -> int:
        """Returns the most tokens after an episode's prompts. Only an agent can have more than one sequence."""
        if not self.has_agent:
            return max_new_tokens
        return self.max_episode_tokens or SEQUENCE_BUDGETS * max_new_tokens

    @field_validator("agent_command")
    @classmethod
    def _can_be_run(cls, command: str | list[str]) -> str | list[str]:
        if "\0" in "".join(command):
            raise PydanticCustomError("agent_command", "A command cannot hold a NUL character")
        return command.strip() if isinstance(command, str) else command

    @field_serializer("tools")
    def _tools_by_name(self, tools: list[Target]) -> list[str]:
        return [target_name(tool) for tool in tools]

    @field_serializer("environment", "agent")
    def _by_name(self, target: Any) -> str:
        return target_name(target)


def target_name(target: Target | dict[str, Callable[..., Any]]) -> str:
    if isinstance(target, dict):
        return ", ".join(f"{name}={callable_name(factory)}" for name, factory in target.items())
    return target if isinstance(target, str) else callable_name(target)
