"""What a plain install, which has no CUDA toolkit and none of FlashInfer's kernels, turns off or refuses."""

import importlib.util
import os
import sys

import pytest

from megarl.config.rollout import RolloutSettings
from megarl.rollout.vllm_options import option_problems
from megarl.runtime import compilers, restore_process


@pytest.mark.parametrize("downloaded", [False, True])
def test_flashinfer_is_hidden_for_a_job_without_its_kernels(monkeypatch, downloaded):
    monkeypatch.setattr(compilers, "has_flashinfer_kernels", lambda: downloaded)
    monkeypatch.delitem(sys.modules, "flashinfer", raising=False)
    with restore_process.restored():
        assert bool(importlib.util.find_spec("flashinfer")) == downloaded
    assert importlib.util.find_spec("flashinfer")


@pytest.mark.parametrize("downloaded", [False, True])
@pytest.mark.parametrize(
    "options", [{"attention_backend": "FLASHINFER"}, {"attention_config": {"backend": "flashinfer_mla"}}]
)
def test_asking_for_flashinfer_needs_its_kernels(monkeypatch, options, downloaded):
    monkeypatch.setattr(compilers, "has_flashinfer_kernels", lambda: downloaded)
    problems = option_problems(RolloutSettings(engine_options=options), on_gpu=True)
    assert ["download-kernels" in problem for problem in problems] == ([] if downloaded else [True])


def test_a_users_own_cache_folder_is_kept(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": "/scratch/mine"})
    compilers.keep_caches_local()
    assert os.environ.pop("TRITON_CACHE_DIR") == "/scratch/mine"
    assert os.environ and all(f"/megarl-{os.getuid()}/" in folder for folder in os.environ.values())
