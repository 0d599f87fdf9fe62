"""An OpenAI-compatible chat endpoint for one episode of an agent. It lives in that episode's process, on loopback."""

import copy
import json
import os
import secrets
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from megarl.environments.endpoint.records import ChatRequest, Completion, Message, Refusal

MAX_REQUEST_BYTES = 1 << 24
HEARTBEAT_SECONDS = 1.5  # well within httpx's default timeout, which is 5
MAX_WAITING_REPORTS = 32
MODEL = "policy"
JSON = "application/json"
EVENTS = "text/event-stream"

_StopText = Annotated[str, Field(max_length=1000)]  # the engine searches for each after every token


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = {}


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function

    def plain(self) -> dict[str, Any]:
        arguments = self.function.arguments
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def plain(self) -> Message:
        """Return the message as chat templates take it."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message: Message = {"role": "system" if self.role == "developer" else self.role, "content": text or ""}
        message |= self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        return message | ({"tool_calls": [call.plain() for call in self.tool_calls]} if self.tool_calls else {})


class _Request(BaseModel):
    """A chat completion request. Its sampling settings are ignored, since the run's apply."""

    model: str = MODEL
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _StopText | Annotated[list[_StopText], Field(max_length=256)] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def plain(self) -> ChatRequest:
        stop = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if text]
        messages = [message.plain() for message in self.messages]
        limit = self.max_completion_tokens or self.max_tokens
        return ChatRequest(messages, self.tools or [], limit, stop, self.chat_template_kwargs or {})


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, trainer: Connection, on_first_request: Callable[[], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.trainer = trainer
        self.key = secrets.token_urlsafe()
        self.turn = threading.Lock()
        self.room_for_reports = threading.Semaphore(MAX_WAITING_REPORTS)
        self.on_first_request = cache(on_first_request)
        self.last: tuple[bytes, Any] = b"", None  # a request and its answer

    def ask(self, request: ChatRequest, body: bytes, is_retry: bool, answers: SimpleQueue[Any]) -> None:
        """Puts the trainer's answer into `answers`. An episode's requests go to the trainer one at a time."""
        with self.turn, suppress(EOFError, OSError):  # the trainer has hung up, and this process is about to end
            self.on_first_request()
            # A client that tired of waiting and asks again gets the turn that was sampled for it meanwhile.
            if not is_retry or self.last[0] != body:
                self.trainer.send(request)
                self.last = body, self.trainer.recv()
            answers.put(copy.deepcopy(self.last[1]))

    def report(self, refusal: Refusal) -> None:
        """Tell the trainer of a refusal. It logs them, and ends an episode that gets nothing else."""
        if self.room_for_reports.acquire(blocking=False):  # they pile up during a training phase
            with self.turn, suppress(EOFError, OSError):
                self.trainer.send(refusal)
                self.trainer.recv()
            self.room_for_reports.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if refusal := self._check_route("/models"):
            return self._answer_refusal(refusal)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "megarl"}
        return self._send(200, json.dumps({"object": "list", "data": [model]}))

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_REQUEST_BYTES:
            message = f"A request needs a Content-Length of at most {MAX_REQUEST_BYTES:,} bytes."
            return self._answer_refusal(Refusal(message, 413))
        body = self.rfile.read(int(length))
        if refusal := self._check_route("/chat/completions"):
            return self._answer_refusal(refusal)
        try:
            request = _Request.model_validate_json(body)
            plain = request.plain()._replace(size=len(body))
        except ValidationError as error:
            problem = error.errors()[-1]
            return self._answer_refusal(Refusal(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"))
        except (ValueError, RecursionError) as error:
            return self._answer_refusal(Refusal(f"A tool call's arguments are not JSON: {error}"))
        with suppress(ConnectionError):  # the client has given up
            self._complete(request, plain, body)
        return None

    def _complete(self, request: _Request, plain: ChatRequest, body: bytes) -> None:
        """Answer a chat request. A slow answer is preceded by filler that parsers skip, so that no client times out.

        A carried episode waits here through a whole training phase.
        """
        answers: SimpleQueue[Completion | Refusal] = SimpleQueue()
        is_retry = self.headers.get("X-Stainless-Retry-Count", "0") != "0"
        threading.Thread(target=self.server.ask, args=(plain, body, is_retry, answers), daemon=True).start()
        kind, filler = (EVENTS, ": waiting\n\n") if request.stream else (JSON, " ")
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
        if isinstance(answer, Refusal) and not has_begun:
            self._send(answer.status, _error(answer))
        elif not has_begun:
            self._send(200, _body(request, answer), kind)
        elif request.stream or not isinstance(answer, Refusal):
            self._send_chunk(_body(request, answer))
            self._send_chunk("")
        # Otherwise it is too late for an error's status. The body breaks off, and a client that retries gets the error.

    def _heartbeat_seconds(self) -> float:
        """Return the seconds between fillers: long if the client says it waits, so that an error keeps its status."""
        with suppress(ValueError):
            if (seconds := float(self.headers.get("X-Stainless-Read-Timeout", ""))) > 0:
                return min(seconds / 4, 60)
        return HEARTBEAT_SECONDS

    def _check_route(self, ending: str) -> Refusal | None:
        given = self.headers.get("Authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {self.server.key}".encode()):
            return Refusal("Use the api_key that this episode was given.", 401)
        if not (path := self.path.partition("?")[0]).rstrip("/").endswith(ending):
            return Refusal(f"This endpoint has only /v1/chat/completions and /v1/models, not {path:.100}.", 404)
        return None

    def _answer_refusal(self, refusal: Refusal) -> None:
        """Send an error reply. The trainer is told first, since the agent may end as soon as it has the reply."""
        reporting = threading.Thread(target=self.server.report, args=(refusal,), daemon=True)
        reporting.start()
        reporting.join(HEARTBEAT_SECONDS)
        self._send(refusal.status, _error(refusal))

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


def _error(refusal: Refusal) -> str:
    return json.dumps({"error": {"message": refusal.text, "type": "invalid_request_error"}})


def _body(request: _Request, answer: Completion | Refusal) -> str:
    if isinstance(answer, Refusal):
        return f"data: {_error(answer)}\n\n"
    if not request.stream:
        return json.dumps(_completion(request, answer))
    events = [*map(json.dumps, _chunks(request, _completion(request, answer))), "[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events)


def _completion(request: _Request, answer: Completion) -> dict[str, Any]:
    message = answer.message
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        message["content"] = message["content"] or None
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": answer.finish_reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def _chunks(request: _Request, completion: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a completion into a stream's chunks. The first has the whole turn."""
    (choice,) = completion.pop("choices")
    usage = completion.pop("usage")
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        call["index"] = index
    head = completion | {"object": "chat.completion.chunk"}
    chunks = [
        head | {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]},
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": usage})
    return chunks


def lift_default_timeouts() -> None:
    """Remove aiohttp's default limit on a whole request, which no filler can extend. --tool-timeout still applies."""
    import aiohttp.client

    vars(aiohttp.client)["DEFAULT_TIMEOUT"] = aiohttp.ClientTimeout(total=None, sock_connect=30)


@contextmanager
def serving(trainer: Connection, on_first_request: Callable[[], None]) -> Iterator[tuple[str, str]]:
    """Serve the endpoint, and yield its base URL and key. Afterwards the connection is the caller's again."""
    for name in ("NO_PROXY", "no_proxy"):  # clusters often set a proxy for everything
        os.environ[name] = ",".join(filter(None, [os.environ.get(name.lower()) or os.environ.get(name), "127.0.0.1"]))
    server = _Server(trainer, on_first_request)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}/v1", server.key
    finally:
        server.turn.acquire()  # for good
