"""An OpenAI-compatible chat endpoint for one episode of an agent. It lives in that episode's process, on loopback."""

import copy
import json
import os
import secrets
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from multiprocessing.connection import Connection
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from megarl.environments.exchange import ChatRequest, Completion, Failure, Message

MAX_REQUEST_BYTES = 1 << 24
MODEL = "policy"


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
        """As templates take it."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message: Message = {"role": "system" if self.role == "developer" else self.role, "content": text or ""}
        message |= self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        return message | ({"tool_calls": [call.plain() for call in self.tool_calls]} if self.tool_calls else {})


class _Request(BaseModel):
    """Sampling settings are the run's, so a request's are passed over."""

    model: str = MODEL
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def plain(self) -> ChatRequest:
        stop = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if text]
        messages, limit = [message.plain() for message in self.messages], self.max_completion_tokens or self.max_tokens
        return ChatRequest(messages, self.tools or [], limit, stop, self.chat_template_kwargs or {})


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, trainer: Connection) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.trainer, self.key, self.turn = trainer, secrets.token_urlsafe(), threading.Lock()
        self.last: tuple[bytes, Any] = b"", None  # a request and its answer


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        if self._is_allowed("/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "megarl"}
            self._send(200, json.dumps({"object": "list", "data": [model]}))

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_REQUEST_BYTES:
            return self._refuse(413, f"A request needs a Content-Length of at most {MAX_REQUEST_BYTES:,} bytes.")
        body = self.rfile.read(int(length))
        if not self._is_allowed("/chat/completions"):
            return None
        try:
            request = _Request.model_validate_json(body)
            plain = request.plain()
        except ValidationError as error:
            problem = error.errors()[-1]
            return self._refuse(400, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")
        except (ValueError, RecursionError) as error:
            return self._refuse(400, f"A tool call's arguments are not JSON: {error}")
        with self.server.turn:
            # A client that tired of waiting and asks again gets the turn that was drawn for it meanwhile.
            if self.headers.get("X-Stainless-Retry-Count", "0") == "0" or self.server.last[0] != body:
                self.server.trainer.send(plain)
                self.server.last = body, self.server.trainer.recv()
            answer = copy.deepcopy(self.server.last[1])
        if isinstance(answer, Failure):
            return self._refuse(400, answer.text)
        if not request.stream:
            return self._send(200, json.dumps(_whole(request, answer)))
        events = [*map(json.dumps, _chunks(request, _whole(request, answer))), "[DONE]"]
        return self._send(200, "".join(f"data: {event}\n\n" for event in events), "text/event-stream")

    def _is_allowed(self, ending: str) -> bool:
        if not secrets.compare_digest(
            self.headers.get("Authorization", "").encode(), f"Bearer {self.server.key}".encode()
        ):
            self._refuse(401, "Use the api_key that this episode was given.")
        elif not self.path.partition("?")[0].rstrip("/").endswith(ending):
            self._refuse(404, "This endpoint has only /v1/chat/completions and /v1/models.")
        else:
            return True
        return False

    def _refuse(self, status: int, message: str) -> None:
        self._send(status, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def _whole(request: _Request, answer: Completion) -> dict[str, Any]:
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


def _chunks(request: _Request, whole: dict[str, Any]) -> list[dict[str, Any]]:
    """A stream has the whole turn in its first chunk."""
    (choice,), usage = whole.pop("choices"), whole.pop("usage")
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        call["index"] = index
    head = whole | {"object": "chat.completion.chunk"}
    chunks = [
        head | {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]},
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": usage})
    return chunks


@contextmanager
def serving(trainer: Connection) -> Iterator[tuple[str, str]]:
    """Gives the base URL and the key. Afterwards the connection is the caller's again."""
    for name in ("NO_PROXY", "no_proxy"):  # clusters often set a proxy for everything
        os.environ[name] = ",".join(filter(None, [os.environ.get(name.lower()) or os.environ.get(name), "127.0.0.1"]))
    server = _Server(trainer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}/v1", server.key
    finally:
        server.turn.acquire()  # for good
