"""A hub on loopback that has one model, org/tiny."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    """`requests` has the path of each request, and `ranges` the length of each range that was sent.

    `asked` has each path with its authorisation. `refusals` has the statuses with which the next GETs are answered, by
    the path's last part. GETs of files are redirected to `storage`, if there is one. It can also play an HTTP proxy.
    """

    def __init__(self, folder, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.ranges, self.withheld, self.knows_ranges = folder, [], [], set(), True
        self.asked, self.refusals, self.storage, self._origin = [], {}, None, "http://127.0.0.1"
        if tls:
            self.socket, self._origin = tls.wrap_socket(self.socket, server_side=True), "https://localhost"

    def env_for(self, home):
        """For a machine that uses this hub, and keeps everything in the folder `home`."""
        return {
            "HF_ENDPOINT": f"{self._origin}:{self.server_port}",
            "HF_HOME": str(home / "home"),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "INFERCORE_CACHE_DIR": str(home / "cache"),
        }

    def handle_error(self, *_):
        pass  # a client has hung up


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.asked.append((self.path, self.headers.get("Authorization")))
        path, folder = urlsplit(self.path).path, self.server.folder
        name = path.split("/", 6 if path.startswith("/api/") else 5)[-1]
        if self.command == "GET" and self.server.refusals.get(name):
            self.answer(self.server.refusals[name].pop(0), b"", ("Retry-After", 0))
        elif path.startswith("/api/models/org/tiny/revision"):
            files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            siblings = [{"rfilename": file} for file in files]
            self.answer(200, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif self.command == "GET" and self.server.storage:
            self.answer(302, b"", ("Location", self.server.storage + path))
        elif path.startswith("/org/tiny/resolve/") and name not in self.server.withheld and (folder / name).is_file():
            self.send_file((folder / name).read_bytes())
        else:
            self.answer(403 if name in self.server.withheld else 404, b"")

    do_HEAD = do_GET  # noqa: N815

    def send_file(self, content):
        if self.server.knows_ranges and (span := re.fullmatch(r"bytes=((\d+)-(\d+))", self.headers.get("Range", ""))):
            self.server.ranges.append(len(part := content[int(span[2]) : int(span[3]) + 1]))
            self.answer(206, part, ("Content-Range", f"bytes {span[1]}/{len(content)}"))
        else:
            self.answer(200, content)

    def answer(self, status, body, *headers):
        self.send_response(status)
        always = ("Content-Length", len(body)), ("ETag", hashlib.sha256(body).hexdigest()), ("X-Repo-Commit", COMMIT)
        for name, value in (*always, *headers):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def small_hub(folder, tls=None):
    with Hub(folder, tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
