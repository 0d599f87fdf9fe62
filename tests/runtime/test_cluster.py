"""What goes wrong on a real cluster's nodes, as far as it can be shown on one machine."""

import json
import os
import resource
import shutil
import subprocess
import sys
from datetime import timedelta
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch

from megarl.errors import UsageError
from megarl.runtime import compilers, device, gpu_driver_checks, world
from tests.support import tiny
from tests.support.ranks import ROOT, Ranks, own_network
from tests.support.runs import Run, assert_identical, weights


def test_cards_that_torch_cannot_use_are_refused_unless_hidden(monkeypatch, tmp_path):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update.")

    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "nvidia0").touch()
    present = gpu_driver_checks.present
    monkeypatch.setattr(gpu_driver_checks, "present", lambda: present(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(UsageError, match="too old .found version 12040.*R580"):
        world.start()
    for hidden in ("", "-1"):
        os.environ["CUDA_VISIBLE_DEVICES"] = hidden
        assert not gpu_driver_checks.problems(1)


def test_triton_needs_a_compiler_and_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(compilers.sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert ["C compiler" in text or "Python.h" in text for text in compilers.triton_problems()] == [True, True]
    (tmp_path / "Python.h").touch()
    (tmp_path / "gcc").touch(0o755)
    assert not compilers.triton_problems()


@pytest.mark.parametrize("built", [False, True])
def test_flashinfer_is_off_without_its_kernels(monkeypatch, model, built):
    from megarl.config.rollout import EngineLimits, RolloutSettings
    from megarl.rollout.vllm_options import engine_options, overridden
    from megarl.weights.model_files import ModelFiles

    monkeypatch.setattr(compilers, "has_flashinfer_kernels", lambda: built)
    monkeypatch.setattr(os, "environ", {})
    device.prepare_environment()
    memory = SimpleNamespace(dtype="float32", kv_cache_gib=1)
    files = ModelFiles.find(str(model()))
    options = engine_options(files, RolloutSettings(), memory, EngineLimits(1, 1, 1), 2, timedelta(minutes=1))
    compiler = overridden(options, {"compilation_config": {"mode": 0}})["compilation_config"]
    assert compiler == {"mode": 0} | ({} if built else {"pass_config": {"fuse_allreduce_rms": False}})
    switches = [os.environ.get(name) for name in ("VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_USE_FLASHINFER_SAMPLER")]
    assert switches == [None if built else "0"] * 2 and "megarl-" in os.environ["FLASHINFER_WORKSPACE_BASE"]


def test_the_limit_on_open_files_is_raised():
    def on_rank():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        world.start()
        return resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)

    assert Ranks(1, on_rank).results() == [True]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="makes a network of its own")
def test_gloo_gets_the_interface_that_reaches_the_master():
    """The first node's name is its own loopback, as on Debian. The last node sees it at 10.9.0.1."""
    script = """
import os, subprocess, torch.distributed as dist
from megarl.runtime import network
if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"): raise SystemExit(77)
for command in ("link add fast0 type veth peer name fast1", "addr add 10.9.0.1/24 dev fast0", "link set fast0 up"):
    if subprocess.run(["ip", *command.split()]).returncode: raise SystemExit(77)
store = dist.HashStore()
for master, is_last in (("10.9.0.1", True), ("localhost", False)):
    os.environ = {"MASTER_ADDR": master}
    network.use_route_to_master(store, is_last)
    print(os.environ["GLOO_SOCKET_IFNAME"], os.environ["VLLM_HOST_IP"])
"""
    done = subprocess.run([sys.executable, "-c", script], preexec_fn=own_network, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("cannot make an interface here")
    assert done.stdout == "fast0 10.9.0.1\n" * 2, done.stderr


def test_each_export_file_has_one_writing_node(job, model, tmp_path):
    def two_nodes_and_small_files():
        from megarl.weights import hf_files

        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        hf_files.SafetensorsWriter.__init__ = partialmethod(hf_files.SafetensorsWriter.__init__, limit=100_000)
        write = os.pwrite

        def recorded(descriptor, *args):
            with (tmp_path / "writes").open("a") as file:
                print(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")), world.rank() // 2, file=file)
            return write(descriptor, *args)

        os.pwrite = recorded

    run = Run(4, job(model=str(model("qwen2")), tp=2, pp=2, steps=1), two_nodes_and_small_files)
    writes = {tuple(line.split()) for line in (tmp_path / "writes").read_text().splitlines()}
    assert len(writes) == len({file for file, _ in writes}) > 3 and {node for _, node in writes} == {"0", "1"}
    stored = {key.removeprefix("policy/"): value for key, value in run.stored(1).items() if key.startswith("policy/")}
    assert_identical(weights(run.path / "hf"), stored)


def test_a_mistral_folder_is_read_from_its_hugging_face_files(job, model, tmp_path):
    folder = shutil.copytree(model("mistral"), tmp_path / "official")
    (folder / "params.json").write_text(json.dumps({"dim": 4096, "n_layers": 32, "n_heads": 32, "vocab_size": 32768}))
    (folder / "tekken.json").write_text("{}")
    (folder / "consolidated.safetensors").write_text("")
    run = Run(1, job(model=str(folder), steps=1, shuffle=False))
    assert run.rollouts(1)[0]["prompt_ids"] == tiny.tokenizer().encode("u:0 + 0?|a:")
    assert run.metrics[0]["logprob_gap/max"] < 1e-3


def test_a_cached_model_asks_the_hub_nothing(model, tmp_path, monkeypatch):
    import huggingface_hub

    from megarl.weights.model_files import ModelFiles

    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(model(), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.socket.connect", lambda *args: pytest.fail("it went to the network"))
    monkeypatch.setattr("socket.getaddrinfo", lambda *args, **kwargs: pytest.fail("it went to the network"))
    files = ModelFiles.find("someone/tiny")
    assert files.tokenizer.eos_token_id == 2 and "model.norm.weight" in files.weights().tensors


def test_the_container_gets_the_cache_and_the_doctor_the_flags(tmp_path):
    script = f"""
    srun() {{ echo "$@"; }}
    scontrol() {{ echo "NodeAddr=127.0.0.1 $1"; }}
    export -f srun scontrol
    SLURM_JOB_ID=1 IMAGE=a.sif HF_HOME={tmp_path}/hf bash examples/slurm/container.sbatch {tmp_path} --doctor --tp 8
    """
    command = subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
    assert f"{tmp_path}/hf:{tmp_path}/hf" in command and f"megarl doctor --train --tp 8 --out {tmp_path}" in command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "expected"), [("test-gpu", " passed"), ("bench-gpu", "| TRL |")], ids=["test-gpu", "bench-gpu"]
)
def test_the_gpu_targets_run_on_the_cpu(target, expected):
    environment = os.environ | {"RANKS_AS_NODES": "1"}
    done = subprocess.run(["make", target], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and expected in done.stdout, done.stdout + done.stderr
