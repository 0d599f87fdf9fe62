"""A session on the OpenEnv server at $OPENENV_URL. For another server, change the field `message` to its own."""

import os

from openenv import GenericEnvClient


class Session:
    async def reset(self, seed: int) -> str:
        self.client = GenericEnvClient(os.environ.get("OPENENV_URL", "http://127.0.0.1:8000"))
        result = await self.client.reset(seed=int(seed))
        return result.observation["message"]

    async def step(self, reply: str) -> tuple[str, float | None, bool, dict | None]:
        result = await self.client.step({"message": reply})
        return result.observation["message"], result.reward, result.done, result.metadata

    async def close(self) -> None:
        await self.client.close()
