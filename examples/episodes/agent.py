"""An agent on the `openai` client, which knows nothing of training: --agent examples/episodes/agent.py:run"""

import re

from openai import AsyncOpenAI


async def run(row: dict, base_url: str, api_key: str) -> float:
    """Asks the question, has the model check its reply, and pays for the right number at the end."""
    messages = [{"role": "user", "content": row["question"]}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        first = await client.chat.completions.create(model="policy", messages=messages)
        messages += [first.choices[0].message, {"role": "user", "content": "Check it. End with the number."}]
        second = await client.chat.completions.create(model="policy", messages=messages)
    numbers = re.findall(r"-?\d+(?:\.\d+)?", (second.choices[0].message.content or "").replace(",", ""))
    return float(numbers[-1:] == [str(row["answer"]).rpartition("####")[2].strip().replace(",", "")])
