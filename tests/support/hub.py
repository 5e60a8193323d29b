"""A model hub on loopback, for the faults and the datasets that the real one can't be asked for."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.asked.append(path)
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status, headers, body = self.answer(path, unquote(posted))
        self.send_response(status)
        known = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (known | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def answer(self, path, posted):
        if "/gated/" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        repo = next((repo for repo in self.server.repos if f"/{repo}/" in f"{path}/"), None)
        if repo is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        files = self.server.repos[repo]
        listing = [{"type": "file", "path": name, "size": len(body), "oid": COMMIT} for name, body in files.items()]
        if "/resolve/" in path and path.rpartition("/")[2] in files:
            return 200, {}, files[path.rpartition("/")[2]]
        if "/paths-info/" in path:
            return 200, {}, json.dumps([entry for entry in listing if entry["path"] in posted]).encode()
        if path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/") and "/tree/" not in path:
            return 200, {}, json.dumps({"id": repo, "sha": COMMIT, "siblings": []}).encode()
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def log_message(self, *_):
        pass


@contextmanager
def serving(repos):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.asked, server.url = repos, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
