"""A reward server that speaks OpenRLHF's protocol."""

import json
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from megarl.errors import UsageError
from megarl.rewards.items import Context, Description, Item, Score, Spec
from megarl.rewards.options import Options, read_options
from megarl.rewards.results import as_scores
from megarl.workers.messages import MAX_SECONDS

ATTEMPTS = 3
MAX_REPLY_BYTES = 1 << 28


class ServerOptions(Options):
    headers: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)


class Server:
    def __init__(self, url: str, spec: Spec) -> None:
        self.url, self.description = url, Description(spec.name, batched=True)
        try:
            user = urllib3.util.parse_url(url).auth
        except urllib3.exceptions.LocationParseError:
            raise UsageError(f"--reward {url} is not a valid address. Write it as http://host:port/path.") from None
        headers = urllib3.make_headers(basic_auth=user and unquote(user)) | {"Content-Type": "application/json"}
        retries = urllib3.Retry(
            ATTEMPTS - 1,
            allowed_methods=None,
            status_forcelist=range(400, 600),
            backoff_factor=0.5,
            backoff_max=spec.timeout / 4,
        )
        options: dict[str, Any] = {"headers": headers | read_options(ServerOptions, spec).headers, "retries": retries}
        options["timeout"] = min(3 * spec.timeout, MAX_SECONDS)
        self.client = urllib3.PoolManager(**options)
        address = urlsplit(url)
        if (proxy := getproxies().get(address.scheme)) and not proxy_bypass(address.hostname or ""):
            self.client = urllib3.ProxyManager(proxy, **options)

    def score(self, items: list[Item], context: Context) -> list[Score]:
        body = {
            "query": [item.raw_prompt + item.raw_response for item in items],
            "prompts": [item.raw_prompt for item in items],
            "labels": [item.answer for item in items],
        }
        with self.client.request("POST", self.url, json.dumps(body, default=str), preload_content=False) as reply:
            rewards = json.loads(reply.read(MAX_REPLY_BYTES))["rewards"]
        return as_scores(rewards if isinstance(rewards, list) else [rewards], len(items))
