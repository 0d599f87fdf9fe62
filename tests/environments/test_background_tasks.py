"""An async environment's own tasks, such as a WebSocket's keep-alive."""

import os
import select
from contextlib import closing

from megarl.config.episodes import EpisodeSettings
from megarl.environments.process_messages import MethodCall, Seeds
from megarl.environments.process_pool import EnvironmentPool, EnvironmentProcess

CODE = """
import asyncio, os

class Connected:
    async def reset(self, pings, pongs):
        self.pings = os.open(pings, os.O_RDWR)
        self.pongs = os.open(pongs, os.O_RDWR)
        asyncio.get_running_loop().add_reader(self.pings, lambda: os.write(self.pongs, os.read(self.pings, 1)))

    def step(self, reply):
        return reply, 0, True
"""


def test_they_run_while_the_model_generates(tmp_path):
    (tmp_path / "connected.py").write_text(CODE)
    row = {name: str(tmp_path / name) for name in ("pings", "pongs")}
    for path in row.values():
        os.mkfifo(path)
    with closing(EnvironmentPool(EpisodeSettings(environment=f"{tmp_path}/connected.py:Connected"))) as pool:
        process = EnvironmentProcess(pool, row, Seeds(0, 1))
        assert process.send(process.reset_call).result().has_step
        with open(row["pings"], "wb", buffering=0) as pings, open(row["pongs"], "rb", buffering=0) as pongs:
            pings.write(b"p")
            assert select.select([pongs], [], [], 30)[0] and pongs.read(1) == b"p"
        assert process.send(MethodCall("step", ("on",))).result().text == "on"
