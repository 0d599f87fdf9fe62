"""The time to score a step's samples with a judge on this machine that sleeps for a second in each call."""

import json
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from megarl.config.rewards import RewardSettings
from megarl.reward_types import RewardContext, RewardInput
from megarl.rewards.pool import RewardPool
from megarl.rewards.validation import inspect_rewards, reward_specs

SAMPLES = 256


class SlowJudge(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(1)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 1"}}]}).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = SAMPLES


def main(folder: Path) -> None:
    server = Server(("127.0.0.1", 0), SlowJudge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    (folder / "rubric.txt").write_text("Score from 0 to 1.")
    settings = RewardSettings(
        reward=[f"judge:http://127.0.0.1:{server.server_port}/v1"],
        reward_kwargs={"judge": {"rubric": str(folder / "rubric.txt"), "model": "slow"}},
    )
    specs, seconds = reward_specs(settings), []
    with closing(RewardPool(settings, inspect_rewards(specs), dict(enumerate(specs)))) as pool:
        for _ in range(4):
            started = time.perf_counter()
            pending = [
                pool.submit(0, [RewardInput(f"response {number}")], RewardContext()) for number in range(SAMPLES)
            ]
            if failed := [score.error for wait in pending for score in wait() if score.value != 1]:
                sys.exit(failed[0])
            seconds.append(time.perf_counter() - started)
    (folder / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
