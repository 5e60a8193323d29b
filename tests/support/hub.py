"""A model hub on loopback, for the faults, datasets and uploads that the real one can't be asked for."""

import base64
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
        status, headers, body = self.accept(path, posted) or self.answer(path, unquote(posted))
        self.send_response(status)
        known = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (known | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def accept(self, path, posted):
        """Takes the requests of an upload. It asks for every file inside the commit, and none through LFS."""
        if path == "/api/repos/create":
            asked = json.loads(posted)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo.startswith("gated/"):
                return 403, {}, b""
            if repo not in self.server.repos and (asked.get("private") or asked.get("visibility") == "private"):
                self.server.private.add(repo)
            self.server.repos.setdefault(repo, {})
            reply = {"url": f"{self.server.url}/{repo}"}
        elif "/preupload/" in path:
            files = json.loads(posted)["files"]
            reply = {
                "files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]
            }
        elif "/commit/" in path:
            files = self.server.repos[repo := "/".join(path.split("/")[3:5])]
            for line in map(json.loads, posted.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            reply = {"commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        elif path == "/api/validate-yaml":
            reply = {}
        else:
            return None
        return 200, {}, json.dumps(reply).encode()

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
            about = {"id": repo, "sha": COMMIT, "private": repo in self.server.private}
            return 200, {}, json.dumps(about | {"siblings": [{"rfilename": name} for name in files]}).encode()
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def log_message(self, *_):
        pass


@contextmanager
def serving(repos):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.asked, server.url = repos, [], f"http://127.0.0.1:{server.server_port}"
        server.private = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
