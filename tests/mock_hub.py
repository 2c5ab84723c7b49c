"""A model hub on loopback. Large files redirect to a second server, as they do to a CDN."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse
from dataclasses import dataclass

import harness

REPOSITORY = "owner/model-GGUF"
PAGE = 3


@dataclass
class Request:
    host: str
    method: str
    path: str
    token: str | None
    start: int = 0
    sent: int = 0


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def etag(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub:
    def __init__(self, files):
        self.files, self.requests = files, []
        self.claims = {}
        """By name, what the listing says in place of the truth."""
        self.refuse = lambda request: None
        """May return a status and headers."""
        self.send = lambda request, body: body
        """What is sent of a file's body before the connection closes."""
        self.honours_ranges = True
        self.servers = {host: self.serve(host) for host in ("hub", "cdn")}

    def serve(self, host):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        server.hub, server.host, server.request_queue_size = self, host, 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def close(self):
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def url(self, host="hub"):
        return f"http://127.0.0.1:{self.servers[host].server_port}"

    @property
    def commit(self):
        return hashlib.sha1(json.dumps(self.entries()).encode()).hexdigest()

    def entries(self):
        def entry(name, data):
            about = {"oid": etag(name, data), "size": len(data)} | self.claims.get(name, {})
            large = {"oid": "0" * 40, "lfs": about | {"pointerSize": 134}} if is_large(name) else {}
            return {"type": "file", "path": name} | about | large

        return [entry(*file) for file in self.files.items()]

    def sent(self):
        """The bytes of files since this was last asked."""
        requests, self.requests = self.requests, []
        return sum(request.sent for request in requests)


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server.hub, urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(url.path)
        request = Request(self.server.host, self.command, path, self.headers["Authorization"])
        hub.requests.append(request)
        api = f"/api/models/{REPOSITORY}"
        if refusal := hub.refuse(request):
            self.answer(*refusal)
        elif request.host == "cdn":
            self.file(request, hub.files[path[1:]], {})
        elif path.startswith(f"{api}/tree/"):
            at, entries = int(url.query.partition("cursor=")[2][:4] or 0), hub.entries()
            link = f'<{hub.url()}{url.path}?recursive=true&cursor={at + PAGE:04}>; rel="next"'
            more = {"Link": link} if at + PAGE < len(entries) else {}
            self.answer(200, more, json.dumps(entries[at : at + PAGE]).encode())
        elif path == api or path.startswith(f"{api}/revision/"):
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": REPOSITORY, "sha": hub.commit, "siblings": siblings}
            self.answer(200, {}, json.dumps(info).encode())
        elif found := re.fullmatch(f"/{REPOSITORY}/resolve/\\w+/(.*)", path):
            name, data = found[1], hub.files[found[1]]
            about = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": f'"{etag(name, data)}"'}
            if is_large(name):
                location = f"{hub.url('cdn')}/{urllib.parse.quote(name)}?signature=1"
                self.answer(302, about | {"X-Linked-Size": len(data), "Location": location})
            else:
                self.file(request, data, about)
        else:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def file(self, request, data, headers):
        hub, status = self.server.hub, 200
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if asked and hub.honours_ranges:
            request.start, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            headers = headers | {"Content-Range": f"bytes {request.start}-{last}/{len(data)}"}
            status, data = 206, data[request.start : last + 1]
        body = hub.send(request, data) if self.command == "GET" else b""
        request.sent = len(body)
        self.answer(status, headers | {"Content-Length": len(data)}, body)

    def answer(self, status, headers, body=b""):
        try:
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")
        except ConnectionError:
            pass


class TestCase(harness.TestCase):
    """The binary knows no hub but `self.hub`, and keeps its cache in `self.cache`."""

    def setUp(self):
        self.hub = Hub({"README.md": b"A model."})
        self.addCleanup(self.hub.close)
        self.cache = self.scratch / "cache/huggingface/hub"
        self.folder = self.cache / "models--owner--model-GGUF"

    def environment(self, env=None):
        return super().environment({"HF_ENDPOINT": self.hub.url()} | (env or {}))

    def publish(self, stem, model):
        """Puts all shards of a model on the hub, and returns their names."""
        shards = sorted(model.parent.glob("*.gguf"))
        endings = [shard.name[-20:] if len(shards) > 1 else ".gguf" for shard in shards]
        files = {stem + end: shard.read_bytes() for end, shard in zip(endings, shards, strict=True)}
        self.hub.files |= files
        return list(files)
