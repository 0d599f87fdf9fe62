"""Answer one HTTP request: check its key, choose its API, and keep its client from timing out."""

import json
import secrets
import socketserver
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from queue import Empty
from typing import Any

from megarl.environments.endpoint.anthropic_messages import AnthropicMessages
from megarl.environments.endpoint.chat_completions import ChatCompletions
from megarl.environments.endpoint.exchange import MODEL, Exchange
from megarl.environments.endpoint.fields import Fields, RequestError, parse_json
from megarl.environments.endpoint.records import Refusal
from megarl.environments.endpoint.responses import Responses
from megarl.environments.endpoint.trainer_link import TrainerLink

MAX_REQUEST_BYTES = 1 << 26
HEARTBEAT_SECONDS = 1.5  # well within httpx's default timeout, which is 5
JSON = "application/json"
EVENTS = "text/event-stream"
# By the path's ending, since some clients add /v1 to a base URL and others do not.
APIS: dict[str, type[Exchange]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/messages": AnthropicMessages,
}
_MODEL_FOR_OPENAI = {"id": MODEL, "object": "model", "created": 0, "owned_by": "megarl"}
_MODEL_FOR_ANTHROPIC = {
    "type": "model",
    "display_name": MODEL,
    "created_at": "1970-01-01T00:00:00Z",
    "lifecycle": "active",
}
_MODELS = {"object": "list", "data": [_MODEL_FOR_OPENAI | _MODEL_FOR_ANTHROPIC], "has_more": False}


class EndpointServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, trainer: TrainerLink) -> None:
        super().__init__((host, 0), _Handler)
        self.trainer = trainer
        self.key = secrets.token_hex(32)
        self.stored: dict[str, Any] = {}


class _Handler(BaseHTTPRequestHandler):
    server: EndpointServer
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if not self._has_key():
            self._refuse_key()
        elif self._route.endswith("/models"):
            self._send(200, json.dumps(_MODELS))
        else:
            self._refuse_route()

    def do_POST(self) -> None:
        with suppress(ConnectionError):  # the client has given up
            self._post()

    def _post(self) -> None:
        length = self.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() and len(length) < 16 else None
        if not self._has_key():
            self._refuse_key()
        elif size is None or size > MAX_REQUEST_BYTES:
            self._refuse(Refusal(f"A request needs a Content-Length of at most {MAX_REQUEST_BYTES:,} bytes.", 413))
        elif not self._api:
            self._refuse_route()
        else:
            try:
                exchange = self._api(Fields(parse_json(self.rfile.read(size), "The request")), self.server.stored)
            except RequestError as error:
                return self._refuse(error.refusal)
            return self._complete(exchange)
        return self._discard_body(size or 0)

    def _discard_body(self, size: int) -> None:
        """Reads a refused body, since a client that cannot finish sending may never read the reply."""
        while size > 0 and (piece := self.rfile.read(min(size, 1 << 16))):
            size -= len(piece)

    def _complete(self, exchange: Exchange) -> None:
        """Answers a request. A slow answer is preceded by filler that parsers skip, so that no client times out.

        A carried episode waits here through a whole training phase.
        """
        is_retry = self.headers.get("X-Stainless-Retry-Count", "0") != "0"
        answers = self.server.trainer.ask(exchange.request, is_retry)
        kind, filler = (EVENTS, ": waiting\n\n") if exchange.streams else (JSON, " ")
        answer = None
        has_begun = False
        while answer is None:
            try:
                answer = answers.get(timeout=self._heartbeat_seconds())
            except Empty:
                if not has_begun:
                    self._send_head(200, kind, {"Transfer-Encoding": "chunked"})
                    has_begun = True
                self._send_chunk(filler)
        if not isinstance(answer, Refusal):
            reply = exchange.reply(answer)
            body = "".join(exchange.events(reply)) if exchange.streams else json.dumps(reply)
        elif not has_begun:
            return self._send(answer.status, json.dumps(exchange.error(answer)))
        elif exchange.streams:
            body = exchange.error_event(answer)
        else:  # it is too late for an error's status. The body breaks off, and a client that retries gets the error
            return None
        if not has_begun:
            return self._send(200, body, kind)
        self._send_chunk(body)
        return self._send_chunk("")

    def _heartbeat_seconds(self) -> float:
        """Returns the seconds between fillers: long if the client says it waits, so that an error keeps its status."""
        with suppress(ValueError):
            if (seconds := float(self.headers.get("X-Stainless-Read-Timeout", ""))) > 0:
                return min(seconds / 4, 60)
        return HEARTBEAT_SECONDS

    @property
    def _route(self) -> str:
        return self.path.partition("?")[0].rstrip("/")

    @property
    def _api(self) -> type[Exchange] | None:
        return next((api for ending, api in APIS.items() if self._route.endswith(ending)), None)

    def _has_key(self) -> bool:
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        given = [self.headers.get("X-Api-Key", ""), token if scheme.lower() == "bearer" else ""]
        return any(secrets.compare_digest(key.encode(), self.server.key.encode()) for key in given)

    def _refuse_key(self) -> None:
        self._refuse(Refusal("Use the api_key that this episode was given.", 401))

    def _refuse_route(self) -> None:
        served = ", ".join(f"POST /v1{ending}" for ending in APIS)
        asked = f"{self.command} {self._route:.100}"
        self._refuse(Refusal(f"This endpoint has only {served} and GET /v1/models, not {asked}.", 404))

    def _refuse(self, refusal: Refusal) -> None:
        """Sends an error reply. The trainer is told first, since the agent may end as soon as it has the reply."""
        self.server.trainer.report(refusal, HEARTBEAT_SECONDS)
        api = self._api or (AnthropicMessages if "Anthropic-Version" in self.headers else ChatCompletions)
        self._send(refusal.status, json.dumps(api.error(refusal)))

    def _send(self, status: int, text: str, kind: str = JSON) -> None:
        self._send_head(status, kind, {"Content-Length": str(len(body := text.encode()))})
        self.wfile.write(body)

    def _send_head(self, status: int, kind: str, framing: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in ({"Content-Type": kind, "Connection": "close"} | framing).items():
            self.send_header(name, value)
        self.end_headers()

    def _send_chunk(self, text: str) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data := text.encode()), data))

    def log_message(self, *_: Any) -> None:
        pass
