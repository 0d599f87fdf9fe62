"""The client of a reward server that uses OpenRLHF's protocol."""

import json
import time
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, ProxySchemeUnknown, ReadTimeoutError
from urllib3.util import Url, parse_url

from megarl.config.credentials import censor_for
from megarl.errors import UsageError
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.kwargs_checks import RewardOptions, read_options
from megarl.rewards.retries import ATTEMPTS, Outage, is_outage
from megarl.rewards.return_values import as_scores
from megarl.workers.protocol import MAX_SECONDS

FIRST_PAUSE_SECONDS = 4.0
MAX_REDIRECTS = 3
MAX_REPLY_BYTES = 1 << 28
SHOWN_CHARACTERS = 500


class ServerOptions(RewardOptions):
    headers: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)


class RewardServerClient:
    def __init__(self, url: str, spec: RewardSpec) -> None:
        self.info = RewardInfo(spec.name, batched=True)
        self.timeout = spec.timeout
        try:
            address = parse_url(url)
        except LocationParseError:
            address = Url()
        if not address.host:
            raise UsageError(f"--reward {url} is not a valid address. Write it as http://host:port/path.")
        self.url = address._replace(auth=None).url
        private = urllib3.make_headers(basic_auth=_user(address)) | read_options(ServerOptions, spec).headers
        headers = urllib3.HTTPHeaderDict({"Content-Type": "application/json"})
        headers.update(private)
        # Only redirects are left to the library, which would repeat a request at once and discard an error's body.
        redirects = urllib3.Retry(
            None,
            connect=0,
            read=False,
            other=0,
            redirect=MAX_REDIRECTS,
            raise_on_redirect=False,
            respect_retry_after_header=False,
            remove_headers_on_redirect=list(private),
        )
        timeout = urllib3.Timeout(min(3 * spec.timeout, MAX_SECONDS))
        self.client = _client(address, headers=headers, retries=redirects, timeout=timeout)
        self.censor = censor_for({"reward": url, "reward_kwargs": {spec.name: spec.kwargs}})

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score]:
        """Post the whole batch. A lasting outage becomes each sample's error, and any other failure is raised."""
        request = {
            "query": [item.raw_prompt + item.raw_response for item in items],
            "prompts": [item.raw_prompt for item in items],
            "labels": [item.answer for item in items],
        }
        try:
            reply = self._post_with_retries(json.dumps(request, default=str))
        except Outage as outage:
            return [Score(error=str(outage), outage=True) for _ in items]
        try:
            rewards = json.loads(reply)["rewards"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f'the server\'s reply is not {{"rewards": [...]}}: {self._excerpt(reply)}') from None
        return as_scores(rewards if isinstance(rewards, list) else [rewards], len(items))

    def _post_with_retries(self, body: str) -> bytes:
        for attempt in range(1, ATTEMPTS):
            try:
                return self._post(body)
            except Outage as outage:
                time.sleep(outage.pause(attempt, FIRST_PAUSE_SECONDS, self.timeout))
            except TimeoutError:
                continue
        return self._post(body)

    def _post(self, body: str) -> bytes:
        try:
            with self.client.request("POST", self.url, body, preload_content=False) as reply:
                content = reply.read(MAX_REPLY_BYTES)
        except ReadTimeoutError:  # no outage, since a response can be what keeps the server busy
            raise TimeoutError(f"the server gave no answer in {3 * self.timeout:g} s (see --reward-timeout)") from None
        except HTTPError as error:
            cause = self.censor(str(getattr(error, "reason", error)))
            raise Outage(f"there is no connection to the server: {cause}") from None
        if reply.status < 300:
            return content
        cause = f"the server answered {reply.status}: {self._excerpt(content)}"
        raise Outage(cause, reply.headers.get("Retry-After", "")) if is_outage(reply.status) else RuntimeError(cause)

    def _excerpt(self, content: bytes) -> str:
        """Return the start of a reply. It is censored before it is cut, or part of a credential would be missed."""
        return self.censor(content.decode(errors="replace")).strip()[:SHOWN_CHARACTERS]


def _user(address: Url) -> str | None:
    return address.auth and unquote(address.auth)


def _proxy_for(address: Url) -> str:
    """Return the environment's proxy for this address, with a scheme, or an empty string."""
    proxy = getproxies().get(address.scheme or "", "")
    if not proxy or proxy_bypass(address.netloc or ""):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _client(address: Url, **options: Any) -> urllib3.PoolManager:
    if not (proxy := _proxy_for(address)):
        return urllib3.PoolManager(**options)
    try:
        parsed = parse_url(proxy)
        headers = urllib3.make_headers(proxy_basic_auth=_user(parsed))
        return urllib3.ProxyManager(parsed._replace(auth=None).url, proxy_headers=headers, **options)
    except (LocationParseError, ProxySchemeUnknown):
        raise UsageError(
            f"The variable {address.scheme}_proxy names no HTTP proxy. Write it as http://host:port, "
            f"or add {address.host} to no_proxy."
        ) from None
