"""A server on loopback that hands out files, and answers as much of the hub's API as its clients need."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0" * 20

# The hub's clients also call hosts beside the endpoint. Run first in a process, this keeps it on loopback.
ONLY_LOOPBACK = """
import socket
def _only_loopback(host, *rest, _resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        raise socket.gaierror(f"{host} is not loopback")
    return _resolve(host, *rest, **options)
socket.getaddrinfo = _only_loopback
"""


class Heard(NamedTuple):
    path: str
    query: str
    authorization: str | None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, root = urlsplit(self.path), self.server.root
        path = unquote(url.path)
        self.server.asked.append(path)
        self.server.heard.append(Heard(path, url.query, self.headers["Authorization"]))
        if path in self.server.moved:
            return self._send(307, b"", {"Location": self.server.moved[path]})
        if self.server.wanted not in (None, self.headers["Authorization"]):
            return self._send(401, f"no access to {self.path}".encode())
        api = re.fullmatch(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?", path)
        file = root / re.sub(r"^/(datasets/)?|/resolve/[^/]+", "", path)
        if api and (root / api[1] / (api[3] or "")).is_dir():
            self._send(200, json.dumps(self._api(root / api[1], *api.groups(), parse_qs(url.query))).encode())
        elif not api and file.is_file():
            self._file(file.read_bytes())
        else:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound" if api and not api[3] else "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def _api(self, repository, name, call, within, query):
        def entry(path):
            kind = "directory" if path.is_dir() else "file"
            return {"type": kind, "path": str(path.relative_to(repository)), "size": path.stat().st_size, "oid": COMMIT}

        if call == "tree":
            pattern = "**/*" if query.get("recursive", [""])[0].lower() == "true" else "*"
            return list(map(entry, (repository / within).glob(pattern)))
        if call == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return [entry(repository / each) for each in asked if (repository / each).exists()]
        files = [{"rfilename": entry(path)["path"]} for path in repository.rglob("*") if path.is_file()]
        return {"id": name, "sha": COMMIT, "siblings": files}

    def _file(self, content):
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted:
            content = content[int(wanted[1]) : int(wanted[2] or len(content)) + 1]
        self._send(206 if wanted else 200, content, headers)

    def _send(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # a client may have read enough
            self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(root, authorization=None, moved=()):
    """Serves `root`, in which `OWNER/NAME/` is also a repository. `moved` says where some paths are redirected to.

    The server has its `url`, the paths that it was `asked` for, and all that it `heard`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.asked, server.url = root, [], f"http://127.0.0.1:{server.server_port}"
        server.heard, server.wanted, server.moved = [], authorization, dict(moved)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
