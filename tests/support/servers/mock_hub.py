"""A Hugging Face Hub on loopback, which serves local folders and records the files that clients ask for."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.repos = {}  # the content of each file, by the model's name and the file's path
        self.requested = set()  # the paths of the files, whether by HEAD or by GET

    @property
    def env(self):
        """The variables that point a command at this hub, with an empty cache."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(self.cache), "HF_HUB_OFFLINE": "0"}

    @property
    def requested_weights(self):
        return {path for path in self.requested if "safetensors" in path}

    def publish(self, folder):
        """Serves a folder's files as a model, and returns the model's name."""
        name, files = f"tests/model-{len(self.repos)}", filter(Path.is_file, Path(folder).rglob("*"))
        self.repos[name] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        return name


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self._send_headers())

    def do_HEAD(self):
        self._send_headers()

    def log_message(self, *_):
        """Keeps requests out of the test's output."""

    def _send_headers(self):
        body = self._find(unquote(urlsplit(self.path).path))
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{_oid(body := body or b"")}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def _find(self, path):
        if match := re.fullmatch(r"/(tests/[^/]+)/resolve/[^/]+/(.+)", path):
            self.server.requested.add(match[2])
            return self.server.repos[match[1]].get(match[2])
        if not (match := re.match(r"/api/models/(tests/[^/]+)(/tree/)?", path)):
            return None
        files = self.server.repos[match[1]].items()
        tree = [{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files]
        info = {"id": match[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name, _ in files]}
        return json.dumps(tree if match[2] else info).encode()


def _oid(data):
    return hashlib.sha256(data).hexdigest()[:40]


@contextlib.contextmanager
def mock_hub(cache):
    with MockHub(cache) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
