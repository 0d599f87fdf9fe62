"""The time to score a step's samples with a judge on this machine that sleeps for a second in each call."""

import json
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from megarl.config.rewards import RewardSettings
from megarl.rewards.checks import describe, specs_of
from megarl.rewards.items import Context, Item
from megarl.rewards.panel import Panel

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
    specs, seconds = specs_of(settings, {}), []
    with closing(Panel(settings, describe(specs), dict(enumerate(specs)))) as panel:
        for _ in range(4):
            started = time.perf_counter()
            pending = [panel.submit(0, [Item(f"response {number}")], Context()) for number in range(SAMPLES)]
            if failed := [score.error for wait in pending for score in wait() if score.value != 1]:
                sys.exit(failed[0])
            seconds.append(time.perf_counter() - started)
    (folder / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
