"""The client of a judge's server, and which of the environment's credentials it may send there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from urllib.parse import SplitResult, parse_qsl, urlsplit

import openai

from megarl.errors import UsageError

OPENAI_HOST = "api.openai.com"


def parse_address(url: str) -> SplitResult:
    try:
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address._replace(path=_api_path(address) or "/v1")
    except ValueError:  # such as a port that is no number
        pass
    raise UsageError(f"--reward judge:{url} has no valid address. Write it as judge:http://host:port/v1.")


def is_openai(address: SplitResult) -> bool:
    """Return whether the OPENAI_ variables are meant for this address: OpenAI's own over https, or $OPENAI_BASE_URL."""
    scheme, host, port = _origin(address)
    if scheme == "https" and port == 443 and f".{host}".endswith(f".{OPENAI_HOST}"):  # its regions are subdomains
        return True
    try:
        base = urlsplit(os.environ.get("OPENAI_BASE_URL", ""))
        return _origin(base) == _origin(address) and f"{address.path}/".startswith(f"{_api_path(base)}/")
    except ValueError:
        return False


def key_for(address: SplitResult, variable: str) -> str:
    """Return the key in the user's `variable`, or without one the default key if it is meant for this address."""
    if not variable:
        return os.environ.get("OPENAI_API_KEY", "").strip() if is_openai(address) else ""
    if not (key := os.environ.get(variable, "").strip()):
        raise UsageError(f"The variable {variable} is not set. Export the judge's key in it.")
    return key


def open_client(address: SplitResult, key: str, connect_seconds: float) -> openai.AsyncOpenAI:
    """Return a client that makes one attempt, with no limit on the wait for a reply: the worker keeps that deadline."""
    with nullcontext() if is_openai(address) else _without_openai_variables():
        return openai.AsyncOpenAI(
            base_url=address._replace(query="", fragment="").geturl(),
            api_key=key or "none",
            default_query=dict(parse_qsl(address.query)),
            max_retries=0,
            timeout=openai.Timeout(None, connect=connect_seconds),
        )


@contextmanager
def _without_openai_variables() -> Iterator[None]:
    """Hide the OPENAI_ variables, or the library would send the organisation, the project and custom headers."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _origin(address: SplitResult) -> tuple[str, str | None, int]:
    return address.scheme, address.hostname, address.port or (443 if address.scheme == "https" else 80)


def _api_path(address: SplitResult) -> str:
    return address.path.removesuffix("/").removesuffix("/chat/completions")
