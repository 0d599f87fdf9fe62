"""An agent on Anthropic's client, with a tool: --agent examples/episodes/anthropic_client.py:run"""

from anthropic import AsyncAnthropic, beta_async_tool


@beta_async_tool
async def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return str(a + b)


async def run(row: dict, base_url: str, api_key: str) -> float:
    """Pays for the right answer. The client finds the endpoint in the environment's variables."""
    async with AsyncAnthropic() as client:
        reply = await client.beta.messages.tool_runner(
            model="policy",
            max_tokens=1024,
            system="Use the tool. End with the number.",
            messages=[{"role": "user", "content": row["question"]}],
            tools=[add],
        ).until_done()
    text = "".join(block.text for block in reply.content if block.type == "text")
    return float(text.rstrip(" .").endswith(str(row["answer"]).rpartition("####")[2].strip()))
