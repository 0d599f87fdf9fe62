"""Start the endpoint for one episode of an agent."""

import importlib.util
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from megarl.environments.endpoint import variables
from megarl.environments.endpoint.handler import EndpointServer
from megarl.environments.endpoint.trainer_link import TrainerLink
from megarl.errors import UsageError

LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = "0.0.0.0"


@contextmanager
def serving(
    trainer: Connection, on_first_request: Callable[[], None], host: str = LOOPBACK
) -> Iterator[tuple[str, str]]:
    """Serves the endpoint, and yields its base URL and key. Afterwards the connection is the caller's again.

    Both are also put into this process's environment variables, for clients and for the programs that it starts.
    """
    link = TrainerLink(trainer, on_first_request)
    server = EndpointServer(host, link)
    name = socket.gethostname() if host == EVERY_ADDRESS else host
    base_url = variables.set_for_episode(name, server.server_address[1], server.key)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield base_url, server.key
    finally:
        link.release()


def check_host(host: str) -> None:
    """Raises `UsageError` unless an endpoint can listen on this address."""
    try:
        with socket.socket() as probe:
            probe.bind((host, 0))
    except OSError as error:
        raise UsageError(
            f"--endpoint-host {host} cannot be listened on: {error.strerror}. "
            f"Give an address that every node has, or {EVERY_ADDRESS} for all of each node's."
        ) from None


def lift_default_timeouts() -> None:
    """Removes aiohttp's default limit on a whole request, which no filler can extend. --tool-timeout still applies."""
    if importlib.util.find_spec("aiohttp"):
        import aiohttp.client

        vars(aiohttp.client)["DEFAULT_TIMEOUT"] = aiohttp.ClientTimeout(total=None, sock_connect=30)
