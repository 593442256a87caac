"""A Hugging Face hub on loopback. Like the real one, it serves small files through a relative redirect and
large ones through a redirect to a file server at another origin. The file server's addresses are signed and
can expire, and it refuses to send a very large file whole. The hub limits the rate of requests, and refuses a token
that it does not know even for a public model. Tests make it misbehave with `fail`."""

import hashlib
import json
import math
import os
import ssl
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "owner/model"
PAGE_SIZE = 4
# The real file server's limit is 50 GB: see MAX_HTTP_DOWNLOAD_SIZE in huggingface_hub.
MAX_ANSWER_BYTES = 64 << 20
THROTTLE_STEP_BYTES = 64 << 10


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def blob_id(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    client_port: int


@dataclass
class Fault:
    """What happens to the next `times` requests whose "METHOD path Range" contains `match`."""

    match: str
    times: int = 1
    status: int = 0
    headers: dict | None = None
    delay: float = 0  # before the first byte
    cut_after: int | None = None  # bytes of the body; then the connection is dropped,
    hang: float = 0  # after this long
    corrupt: bool = False
    ignore_range: bool = False
    action: object = None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.hub = self.server.hub
        url = urlsplit(self.path)
        path = unquote(url.path)
        self.fault = self.hub.take_request(Request(self.command, self.path, dict(self.headers), self.client_address[1]))
        if self.fault.action:
            self.fault.action()
        time.sleep(self.fault.delay)
        at_file_server = path.startswith("/files/")
        allowed, self.rate_headers = (True, {}) if at_file_server else self.hub.count_request(path)
        if self.fault.status:
            self.reply(self.fault.status, b"refused", self.fault.headers)
        elif not allowed:
            self.reply(429)
        elif at_file_server:
            signature, commit, name = path.split("/", 4)[2:]
            if int(signature) == self.hub.signature:
                self.send_file(commit, name)
            else:
                self.reply(403, b"Request has expired")
        elif self.headers["Authorization"] not in (None, f"Bearer {self.hub.token}"):
            self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        elif path.startswith("/api/resolve-cache/"):
            self.send_file(*path.split("/", 4)[3:])
        elif path.startswith(f"/api/models/{REPOSITORY}") and self.is_allowed(listing=True):
            self.send_listing(path, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif path.startswith(f"/{REPOSITORY}/resolve/") and self.is_allowed(listing=False):
            self.redirect_to_file(*path.split("/", 5)[4:])
        else:
            self.reply(401, headers={"X-Error-Code": "GatedRepo" if self.hub.access == "gated" else "RepoNotFound"})

    do_HEAD = do_GET

    def is_allowed(self, listing):
        has_token = self.headers["Authorization"] == f"Bearer {self.hub.token}"
        return has_token or self.hub.access == "public" or (listing and self.hub.access == "gated")

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **self.rate_headers, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.write_body(body[: self.fault.cut_after])
        if self.fault.cut_after is not None:
            time.sleep(self.fault.hang)
            self.close_connection = True

    def write_body(self, body):
        rate = self.hub.bytes_per_second
        if rate is None:
            return self.wfile.write(body)
        for start in range(0, len(body), THROTTLE_STEP_BYTES):
            step = body[start : start + THROTTLE_STEP_BYTES]
            time.sleep(len(step) / rate)
            self.wfile.write(step)

    def send_listing(self, path, cursor):
        if "/tree/" not in path:
            siblings = [{"rfilename": name} for name in self.hub.commits[self.hub.main]]
            return self.reply(200, json.dumps({"id": REPOSITORY, "sha": self.hub.main, "siblings": siblings}).encode())
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": "folder"}]
        for name, data in self.hub.commits[path.split("/")[-1]].items():
            entry = {"type": "file", "oid": blob_id("", data), "size": len(data), "path": name}
            if is_large(name):
                oid = blob_id(name, data) if self.is_allowed(listing=False) else "*" * 64
                entry["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 134}
            entries.append(entry | self.hub.listing_overrides.get(name, {}))
        end = cursor + PAGE_SIZE
        link = {"Link": f'<{self.hub.url}{path}?recursive=true&cursor={end}>; rel="next"'}
        self.reply(200, json.dumps(entries[cursor:end]).encode(), link if end < len(entries) else {})

    def redirect_to_file(self, revision, name):
        commit = self.hub.main if revision == "main" else revision
        headers = {"X-Repo-Commit": commit}
        data = self.hub.commits[commit].get(name)
        if data is None:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["X-Linked-ETag"] = f'"{blob_id(name, data)}"'
        if is_large(name):
            location = f"{self.hub.files_url}/files/{self.hub.signature}/{commit}/{quote(name)}"
            headers |= {"X-Linked-Size": len(data), "Location": location}
        else:
            headers["Location"] = f"/api/resolve-cache/{commit}/{quote(name)}"
        self.reply(302 if is_large(name) else 307, b"moved", headers)

    def send_file(self, commit, name):
        data = self.hub.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{"f" * 64 if is_large(name) else blob_id(name, data)}"'}
        if self.fault.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if self.fault.ignore_range:
            return self.reply(200, data, headers)
        first, last = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(data) - 1)
        if self.command == "GET" and last + 1 - first > self.hub.max_answer_bytes:
            return self.reply(400, b"too large")
        if not self.headers["Range"]:
            return self.reply(200, data, headers)
        self.reply(206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"})


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """Clients hang up in the middle of an answer when they refuse it."""


class MockHub:
    def __init__(self, certificate=None):
        self.commits = {}
        self.main = None
        self.access = "public"  # or "private" or "gated"
        self.token = "hf_mock"
        self.listing_overrides = {}
        self.signature = 0  # raising it makes every address of the file server expire
        self.max_answer_bytes = MAX_ANSWER_BYTES
        self.bytes_per_second = None  # of each connection
        self.request_quota = 100_000  # in one window, for listings and for files apart
        self.window_seconds = 300
        self.requests = []
        self.rate_limited = []  # the paths that got 429
        self._windows = {}
        self._faults = []
        self._lock = threading.Lock()
        self._servers = []
        self.url = self._start(certificate)
        self.files_url = self._start(certificate)

    def _start(self, certificate):
        server = Server(("127.0.0.1", 0), Handler)
        server.hub = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"

    def close(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def environment(self, home):
        """For a client whose cache is under `home`, with none of this machine's hub, proxy or CA settings."""
        kept = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
        return kept | {"HOME": str(home), "HF_HOME": str(home), "HF_ENDPOINT": self.url}

    def publish(self, files):
        """Makes `files`, a dictionary from name to bytes, the main branch. Returns the commit."""
        self.main = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[self.main] = files
        return self.main

    def fail(self, match, **how):
        self._faults.append(Fault(match, **how))

    def take_request(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.times > 0 and fault.match in f"{request.method} {request.path} {request.headers.get('Range')}":
                    fault.times -= 1
                    return fault
        return Fault("")

    def count_request(self, path):
        """Returns whether the rate limit allows one more request, and the headers that describe the limit."""
        kind = "api" if path.startswith("/api/models/") else "resolvers"
        with self._lock:
            now = time.monotonic()
            end, used = self._windows.get(kind, (now, 0))
            if now >= end:
                end, used = now + self.window_seconds, 0
            self._windows[kind] = (end, used + 1)
            allowed = used < self.request_quota
            if not allowed:
                self.rate_limited.append(path)
        return allowed, {
            "RateLimit": f'"{kind}";r={max(0, self.request_quota - used - 1)};t={math.floor(end - now)}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={self.request_quota};w={self.window_seconds}',
        }

    def file_requests(self, name=""):
        """The GET requests that the file server saw for names that end in `name`."""
        return [r for r in self.requests if r.method == "GET" and "/files/" in r.path and r.path.endswith(name)]
