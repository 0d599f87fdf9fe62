"""Fresh processes for each distributed test, forked from one that has paid for the imports."""

import contextlib
import fcntl
import functools
import multiprocessing
import os
import pickle
import socket
import struct
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist

GPUS = torch.cuda.device_count()
CONTEXT = multiprocessing.get_context("spawn" if GPUS else "forkserver")
multiprocessing.set_forkserver_preload(["tests.support.preload"])
ROOT = Path(__file__).parents[2]


def as_nodes(size):
    """With fewer cards than ranks, each rank plays a node. RANKS_AS_NODES=1 does so on the CPU too."""
    return size > 1 and (0 < GPUS < size or os.environ.get("RANKS_AS_NODES") == "1")


def _become_a_node(rank):
    """NCCL refuses two ranks on one card unless it takes them for two hosts, and then talks over sockets."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", NCCL_HOSTID=f"rank-{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    os.environ.update(VLLM_ALLREDUCE_USE_FLASHINFER="0")
    if GPUS:
        cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = cards[rank % GPUS]  # CUDA has not started in this process
    from megarl.rollout import engine

    options, sleep = engine.engine_options, engine.Engine.sleep
    engine.engine_options = lambda *args: options(*args) | {"disable_custom_all_reduce": True}  # its peer check fails

    def sleep_on_a_shared_card(self):
        """vLLM asserts that the card's free memory grew as it slept, while other ranks allocate (gpu_worker.py)."""
        with mock.patch.object(torch.accelerator, "get_memory_info", return_value=(0, 0)):
            sleep(self)

    engine.Engine.sleep = sleep_on_a_shared_card


def _main(rank, size, folder, payload):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    if as_nodes(size):
        _become_a_node(rank)
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
    try:
        dist.init_process_group("nccl" if GPUS else "gloo", f"file://{folder}/store", rank=rank, world_size=size)
        (folder / f"{rank}.pickle").write_bytes(cloudpickle.dumps(pickle.loads(payload)()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Ranks:
    """No launcher watches these, so a rank that outlives a failure shows as a hang."""

    def __init__(self, size, function):
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        (self.folder / "output").touch()
        arguments = size, self.folder, cloudpickle.dumps(function)
        self.processes = [CONTEXT.Process(target=_main, args=(rank, *arguments)) for rank in range(size)]
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def wait(self, seconds=400):
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + 60)
            time.sleep(0.02)
        hung = self.alive
        self.kill()
        assert not hung, f"a rank was still running:\n{self.output}"
        return [process.exitcode for process in self.processes]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    def results(self, seconds=400):
        assert not any(self.wait(seconds)), self.output
        return [pickle.loads((self.folder / f"{rank}.pickle").read_bytes()) for rank in range(len(self.processes))]


@functools.cache
def rank_group():
    """On a rank. Sets up megarl's groups, once."""
    from megarl.runtime import world

    return world.start()


def on_ranks(size, function):
    """Each rank's result of `function`, with megarl's groups and device set up."""

    def started():
        ranks = rank_group()
        result = function()
        ranks.barrier()
        return result

    return Ranks(size, started).results()


def own_network():
    """A `preexec_fn` that leaves a process only a loopback, where allowed: torchrun listens on every address."""
    with contextlib.suppress(PermissionError):
        os.unshare(os.CLONE_NEWNET)
        with socket.socket() as handle:
            fcntl.ioctl(handle, 0x8914, struct.pack("16sh22x", b"lo", 0x1))  # SIOCSIFFLAGS, IFF_UP
