"""HTTP servers on the loopback."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """answer(request, body) gives a status, a reply and perhaps headers. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.content = self.rfile.read(int(self.headers["Content-Length"] or 0))
            is_json = self.content.startswith((b"{", b"["))
            status, reply, *headers = answer(self, json.loads(self.content) if is_json else {})
            reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for name, value in (
                {"Content-Type": "application/json", "Content-Length": len(reply)} | dict(*headers)
            ).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply)

        do_GET = do_HEAD = do_PUT = do_CONNECT = do_POST

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *args):
            pass  # a client that gave up

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def refusing():
    """Yields the address of a port that is ours, and that takes no connection."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def completion(text, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": text} | fields
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}
