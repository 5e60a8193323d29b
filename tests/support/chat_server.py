"""An OpenAI-compatible server on loopback that says, and fails, as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

# Patched by name, so that tests which use no server run without the OpenAI client.
FEWER_RETRIES = {"target": "retort.inference.openai", "RETRIES": 1, "QUOTA_SECONDS": 0.5, "QUOTA_PAUSE": 0.02}


def completion(text, finish="stop", **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": len((text or "").split()) + 1}}


def asked(body):
    return body["messages"][-1]["content"]


def is_greeting(body):
    return asked(body) == "Say hello."


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        if is_greeting(body) and self.server.greets:
            return self.send("Hello")
        self.server.requests.append(body)
        return self.send(self.server.reply(body))

    def send(self, reply):
        """A reply is an answer's text, a whole completion, raw bytes, or (status, body, headers)."""
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        body = completion(body) if isinstance(body, str) else body
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json", "Content-Length": len(data)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(reply, models=("served",), greets=True):
    with Server(("127.0.0.1", 0), Handler) as server, mock.patch.multiple(**FEWER_RETRIES):
        server.reply, server.models, server.greets, server.requests, server.headers = reply, models, greets, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def error(status, message="failed", **headers):
    return status, {"error": {"message": message}}, {"retry-after-ms": 1} | headers


@contextmanager
def dead_url():
    with Server(("127.0.0.1", 0), Handler, bind_and_activate=False) as server, mock.patch.multiple(**FEWER_RETRIES):
        server.server_bind()  # the port is ours, and nothing listens on it
        yield f"http://127.0.0.1:{server.server_port}/v1"
