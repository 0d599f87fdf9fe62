"""The environment variables by which clients with their defaults find the episode's endpoint, and no other service."""

import os

_OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_ANTHROPIC_URLS = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE")  # its clients add /v1 themselves
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_OVERRIDES = ("OPENAI_WEBSOCKET_BASE_URL", "ANTHROPIC_AUTH_TOKEN")  # clients may prefer these to the others
_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"
# No client supports this scheme, so none connects, and its error shows the text.
_BEFORE_ANY_EPISODE = "make-the-client-inside-run://megarl"


def set_before_loading(has_agent: bool) -> None:
    """Call it before the user's code is imported. A client that an agent makes then would be shared by all episodes."""
    _disable_tracing()
    if has_agent:
        _point_clients_at(_BEFORE_ANY_EPISODE, "none")


def set_for_episode(host: str, port: int, key: str) -> str:
    """Points clients at the endpoint, and returns OpenAI's base URL."""
    _disable_tracing()
    for name in ("NO_PROXY", "no_proxy"):  # clusters often set a proxy for everything
        os.environ[name] = ",".join(filter(None, [os.environ.get(name.lower()) or os.environ.get(name), host]))
    _point_clients_at(f"http://{host}:{port}", key)
    return os.environ[_OPENAI_URLS[0]]


def _disable_tracing() -> None:
    """Keeps the OpenAI Agents SDK from uploading each conversation, unless the user has chosen."""
    os.environ[_TRACING] = os.environ.get(_TRACING) or "1"


def _point_clients_at(origin: str, key: str) -> None:
    os.environ.update(dict.fromkeys(_OPENAI_URLS, f"{origin}/v1"))
    os.environ.update(dict.fromkeys(_ANTHROPIC_URLS, origin))
    os.environ.update(dict.fromkeys(_KEYS, key))
    for name in _OVERRIDES:
        os.environ.pop(name, None)
