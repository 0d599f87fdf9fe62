import json
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT, Ranks

CALLER = """
import json, os, random, resource, signal, sys
import numpy, torch, torch._dynamo
import megarl

def state():
    functions = [torch.zeros, torch.Tensor.cuda, torch.Tensor.type, torch.Tensor.pin_memory, torch.cuda.Stream]
    functions += [torch.cuda.current_device, torch.cuda.current_stream, torch.Event, torch.distributed.all_gather]
    return {
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "precision": torch.get_float32_matmul_precision(),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "functions": functions,
        "compiler": torch._dynamo.config.disable,
        "groups": torch.distributed.is_initialized(),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "streams": (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "gradients": torch.is_grad_enabled(),
    }

torch.set_num_threads(3)
torch.set_float32_matmul_precision("high")
resource.setrlimit(resource.RLIMIT_NOFILE, (1000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
before = state()
for changes in ({"data": "missing.jsonl"}, {"steps": 1}, {"steps": 2}):
    try:
        megarl.train(json.loads(sys.argv[1]) | changes)
    except megarl.UsageError:
        print("refused")
    print("changed:", [name for name, value in state().items() if value != before[name]])
with torch.device("meta"):  # Transformers loads models under this
    print("made on", torch.zeros(1).device)
"""


@pytest.mark.slow
def test_train_gives_the_process_back_and_can_be_called_again(job):
    done = subprocess.run([sys.executable, "-c", CALLER, json.dumps(job())], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.count("changed: []") == 3, done.stdout + done.stderr
    assert "made on meta" in done.stdout
    assert done.stdout.count("refused") == 1 and done.stdout.count("Finished") == 2 and "step 2/2" in done.stdout


def test_the_ranks_of_tests_begin_with_the_libraries_loaded():
    """The fork server ignores an import that fails, and every test would only take longer."""
    assert Ranks(1, lambda: "tests.support.preload" in sys.modules).results() == [True]
