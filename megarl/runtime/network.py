"""Which network interface the ranks use for host traffic.

Gloo takes the address of the host's own name, which many systems map to the loopback. vLLM takes the route to the
internet, which a compute node may not have.
"""

import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

from megarl.errors import UsageError

_KEY = "megarl/master_address"


def use_loopback() -> None:
    _use("lo", "127.0.0.1")


def use_route_to_master(store: dist.Store, is_last_rank: bool) -> None:
    """Collective. Selects the interface that leads to the first node.

    That node's own name may be its loopback too, so all ranks use the address that the last rank sees.
    """
    if is_last_rank:
        store.set(_KEY, _route(os.environ["MASTER_ADDR"])[1])
    own = _route(store.get(_KEY).decode())[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if own in (address.address.partition("%")[0] for address in addresses):
            _use(interface, own)


def _route(host: str) -> tuple[str, str]:
    """Returns the local and the remote address of the route to `host`. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], probe.getpeername()[0]
    raise UsageError(f"{socket.gethostname()} has no route to {host}. Give a --master-addr that every node reaches.")


def _use(interface: str, address: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("VLLM_HOST_IP", address)
