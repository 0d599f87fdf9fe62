"""A process that has died must not take its owner with it."""

import subprocess
import sys

from tests.support.ranks import ROOT

SCRIPT = """
import gc
from multiprocessing import Pipe
from megarl.workers.fork_server import ForkedProcess
from megarl.workers.worker import Crashed

def keep_the_error():
    ours, theirs = Pipe()
    theirs.close()
    try:
        ForkedProcess(ours).request("anything", 1)
    except Crashed as error:
        kept = error  # in a cycle with this frame, as a future keeps it
        print(kept)

keep_the_error()
gc.collect()
"""


def test_the_error_of_a_send_to_a_dead_process_can_be_collected():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "its process crashed\n", "")
