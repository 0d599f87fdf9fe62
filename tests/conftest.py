from functools import cache

import pytest
import torch
import transformers
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests.support import tiny
from tests.support.runs import Run, jobs_in

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis would also draw the literals of the modules imported so far, which depend on a worker's earlier tests.
providers._get_local_constants = lambda: providers._local_constants
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(family, ...) is a folder, built once. Tests must not change it."""

    @cache
    def folder(family="llama", head="CausalLM", **changes):
        return tiny.save(tmp_path_factory.mktemp(family), family, head, **changes)

    return folder


@pytest.fixture
def job(model, tmp_path):
    return jobs_in(tmp_path, model())


@pytest.fixture(scope="session")
def _finished(model, tmp_path_factory):
    return Run(1, jobs_in(tmp_path_factory.mktemp("finished"), model())(save_every=1))


@pytest.fixture
def finished(_finished, tmp_path):
    """The test's own copy of a run of two steps, with a checkpoint of each."""
    return _finished.copy(tmp_path / "run")
