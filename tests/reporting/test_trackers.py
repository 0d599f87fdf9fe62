"""Weights & Biases' own client, against a server on the loopback."""

import hashlib
import os
import shutil
import sys

from megarl.checkpoint.run_folder import RunFolder
from megarl.config.run import RunSettings
from megarl.reporting import trackers
from megarl.startup.stored_run_migration import migrate_run_folder
from tests.support.ranks import Ranks
from tests.support.servers import serving
from tests.support.trackers import needs_wandb, wandb_variables

pytestmark = needs_wandb


class Service:
    """Keeps each run's id and all that it is sent. It refuses metrics while it is `down`."""

    def __init__(self, down=False):
        self.down, self.runs, self.received = down, [], b""

    def answer(self, request, body):
        self.received += request.content
        if not request.path.endswith("/graphql"):
            return 503 if self.down else 200, {}
        variables, project = body.get("variables") or {}, {"name": "p", "entity": {"name": "me"}}
        data = {"viewer": {"id": "1", "entity": "me", "username": "me", "teams": {"edges": []}}}
        if "upsertBucket" in body["query"]:
            if variables.get("name") and variables.get("displayName"):
                self.runs.append(variables["name"])
            data = {"upsertBucket": {"bucket": {"id": "1", "name": variables.get("name"), "project": project}}}
        elif "createRunFiles" in body["query"]:
            address = f"http://{request.headers['Host']}/upload"
            files = [{"name": name, "uploadUrl": address} for name in variables["files"]]
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return 200, {"data": data}


def track(tmp_path, service, action):
    """Runs `action` in a process of its own, up to wandb's handler for that process's exit. Returns the output."""

    def on_rank():
        os.environ.update(wandb_variables(tmp_path, address, "online"))
        action()
        sys.modules["wandb"].teardown()

    with serving(service.answer) as address:
        ranks = Ranks(1, on_rank)
        ranks.results(60)
    return ranks.output


def one_start(out, step, **settings):
    opened = trackers.Trackers(RunSettings(out=str(out), wandb_project="p", **settings), {"lr": 0.125}, step)
    opened.log(step + 1, {"reward/mean": 0.625})
    opened.close()


def test_only_a_resumed_run_joins_an_earlier_one_and_no_command_line_is_sent(tmp_path):
    out, service = tmp_path / "run", Service()

    def starts():
        sys.argv = ["train_rl.py", "--reward", "http://me:SECRET@127.0.0.1/score"]
        out.mkdir()
        for step in (0, 3, 0):
            one_start(out, step)
        one_start(out, 3, resume_from="elsewhere")
        shutil.rmtree(out)
        out.mkdir()
        one_start(out, 0)
        (out / "wandb" / "run_id").unlink()  # as release 0.1.0 left its folders
        migrate_run_folder(RunFolder(out))
        one_start(out, 3)

    assert "Warning" not in track(tmp_path, service, starts)
    first, resumed, restarted, branch, reused, older = service.runs
    assert first == resumed and len({first, restarted, branch, reused}) == 4
    assert older == hashlib.sha256(bytes(out)).hexdigest()[:16]
    assert b"0.625" in service.received and b"0.125" in service.received and b"SECRET" not in service.received


def test_an_outage_does_not_hold_the_job(tmp_path):
    def start():
        trackers.FINISH_SECONDS = 0.5
        one_start(tmp_path, 0)

    assert f"wandb sync {tmp_path}/wandb/latest-run" in track(tmp_path, Service(down=True), start)
    assert list((tmp_path / "wandb" / "latest-run").glob("*.wandb"))
