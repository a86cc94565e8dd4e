"""A server on loopback that answers as S3, Google Cloud Storage and the hub do, for reading only.

The clients are the real ones. All that they might ask for credentials is pointed here too.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from huggingface_hub import constants

BUCKET = "models"
REPOSITORY = "owner/name"


class Store(ThreadingHTTPServer):
    """Objects by key. `before_read(key)` runs for each download, and may give a status to fail."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.times = {}
        self.reads = []
        self.before_read = lambda key: None

    def put(self, objects, prefix=""):
        now = max(self.times.values(), default=1_700_000_000) + 1
        for name, content in objects.items():
            self.objects[prefix + name] = content
            self.times[prefix + name] = now

    @property
    def commit(self):
        return hashlib.sha1(repr(self.objects).encode()).hexdigest()

    def handle_error(self, request, client_address):
        """A client that stops a download hangs up."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._json({"access_token": "dummy", "token_type": "Bearer", "expires_in": 3600})

    def do_GET(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        keys = sorted(key for key in self.server.objects if key.startswith(query.get("prefix", "")))
        if match := re.fullmatch(rf"/storage/v1/b/{BUCKET}/o/?(.*)", path):
            self._google(match[1], keys, query)
        elif path.rstrip("/") == f"/{BUCKET}":
            self._amazon_listing(keys)
        elif match := re.fullmatch(rf"/(?:{BUCKET}|{REPOSITORY}/resolve/\w+)/(.*)", path):
            self._object(match[1])
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            self._json([self._hub_entry(key) for key in keys])
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            self._json({"id": REPOSITORY, "sha": self.server.commit})
        else:
            self._send(404)

    do_HEAD = do_GET

    def _amazon_listing(self, keys):
        contents = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.server.objects[key])}</Size>"
            f"<LastModified>{self._time(key)}</LastModified></Contents>"
            for key in keys
        )
        self._send(200, f"<ListBucketResult>{contents}</ListBucketResult>".encode())

    def _google(self, key, keys, query):
        def entry(key):
            size, time = str(len(self.server.objects[key])), self._time(key)
            return {"bucket": BUCKET, "name": key, "size": size, "timeCreated": time}

        if not key:
            self._json({"items": [entry(key) for key in keys]})
        elif query.get("alt") == "media" or key not in self.server.objects:
            self._object(key)
        else:
            self._json(entry(key))

    def _hub_entry(self, key):
        size = len(self.server.objects[key])
        return {"type": "file", "path": key, "size": size, "oid": self._tag(key)}

    def _object(self, key):
        if key not in self.server.objects:
            return self._send(404)
        if self.command == "GET":
            self.server.reads.append(key)
            if status := self.server.before_read(key):
                return self._send(status)
        content = self.server.objects[key]
        headers = {
            "ETag": f'"{self._tag(key)}"',
            "Last-Modified": formatdate(self.server.times[key], usegmt=True),
            "X-Repo-Commit": self.server.commit,
        }
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(content)}"
            return self._send(206, content[start : end + 1], headers)
        return self._send(200, content, headers)

    def _tag(self, key):
        return hashlib.sha1(self.server.objects[key]).hexdigest()

    def _time(self, key):
        return datetime.fromtimestamp(self.server.times[key], UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def _json(self, content):
        self._send(200, json.dumps(content).encode())

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def local_store(folder, monkeypatch):
    """An empty store, with empty caches in `folder`."""
    store = Store()
    account = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy")
    account |= {"type": "authorized_user", "token_uri": f"{store.url}/token"}
    (folder / "google.json").write_text(json.dumps(account))
    environment = {
        "XDG_CACHE_HOME": str(folder / "caches"),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": store.url,
        "AWS_ENDPOINT_URL_S3": store.url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "google.json"),
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": store.url,
        "GCE_METADATA_ROOT": store.url.removeprefix("http://"),
        "GCE_METADATA_HOST": store.url.removeprefix("http://"),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    hub = {
        "ENDPOINT": store.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": store.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in hub.items():
        monkeypatch.setattr(constants, name, value)
    with store:
        threading.Thread(target=store.serve_forever, args=[0.01]).start()
        try:
            yield store
        finally:
            store.shutdown()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
