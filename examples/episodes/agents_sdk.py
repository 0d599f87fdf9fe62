"""An agent on the OpenAI Agents SDK, with its defaults: --agent examples/episodes/agents_sdk.py:run"""

from agents import Agent, AgentsException, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


agent = Agent(name="solver", instructions="Use the tool. End with the number.", tools=[add])


async def run(row: dict, base_url: str, api_key: str) -> float:
    """Pays for the right answer. The SDK finds the endpoint in the environment's variables."""
    try:
        result = await Runner.run(agent, row["question"])
    except AgentsException:  # the model ran out of tokens or turns, or called a tool that does not exist
        return 0.0
    return float(result.final_output.rstrip(" .").endswith(str(row["answer"]).rpartition("####")[2].strip()))
