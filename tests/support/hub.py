"""A hub on loopback that has one model, org/tiny."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    """`requests` has the path of each request, and `ranges` the length of each range that was sent.

    `asked` has each path with its authorisation.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.ranges, self.withheld, self.knows_ranges = folder, [], [], set(), True
        self.asked = []

    def env_for(self, home):
        """For a machine that uses this hub, and keeps everything in the folder `home`."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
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
        name = self.path.rpartition("/")[2]
        if self.path.startswith("/api/models/org/tiny/revision"):
            siblings = [{"rfilename": path.name} for path in self.server.folder.iterdir()]
            self.answer(200, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif self.path.startswith("/org/tiny/resolve/") and name not in self.server.withheld:
            self.send_file((self.server.folder / name).read_bytes())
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
def small_hub(folder):
    with Hub(folder) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
