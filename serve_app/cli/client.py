"""Talking to a running server, with one-line errors."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests

from serve_app.errors import first_line

_CONNECT_TIMEOUT_S = 10
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class ClientError(Exception):
    """The server cannot be reached, or has refused."""


class Client:
    """An HTTP client of one server. Whatever goes wrong is a ClientError."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url = _base_url(url)
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ClientError("the API key has characters that cannot go in a header")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._session = requests.Session()
        self._session.auth = lambda request: request  # or a .netrc would replace the key
        # A proxy named in the environment cannot reach this machine's loopback.
        self._session.trust_env = urlsplit(self.url).hostname not in _LOOPBACK_HOSTS

    def generating_models(self) -> list[str]:
        models = self.get("/v1/models", "data")  # those of other servers have no task
        return [model["id"] for model in models if model.get("task", "generate") == "generate"]

    def get(self, path: str, field: str) -> Any:
        """One field of a route's JSON object."""
        with self._request("GET", path, timeout=(_CONNECT_TIMEOUT_S, 30)) as reply:
            return reply.json()[field]

    def change(self, method: str, path: str) -> Any:
        """A route's JSON, however long that takes."""
        with self._request(method, path, timeout=(_CONNECT_TIMEOUT_S, None)) as reply:
            return reply.json()

    def events(self, path: str, body: dict[str, Any], method: str = "POST") -> Generator[Any]:
        """The data of a stream's events. Closing the iterator hangs up, which ends the answer."""
        options = {"json": body, "stream": True, "timeout": (_CONNECT_TIMEOUT_S, None)}
        with self._request(method, path, "text/event-stream", **options) as reply:
            for line in reply.iter_lines():
                if line == b"data: [DONE]":
                    return
                if event := read_event(line):
                    yield event
        raise self.hung_up()

    def hung_up(self) -> ClientError:
        return ClientError(f"{self.url} hung up before its answer was complete")

    def refusal(self, status: int, body: bytes) -> ClientError:
        if status == 401:
            problem = "refused the API key" if self.headers else "needs an API key"
            return ClientError(f"{self.url} {problem}; give one with --api-key or TOKENRAY_API_KEY")
        try:
            message = json.loads(body)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = body[:200].decode(errors="replace")
        return ClientError(f"{self.url} answered {status}: {message}")

    @contextmanager
    def _request(
        self, method: str, path: str, accept: str = "*/*", **options: Any
    ) -> Iterator[requests.Response]:
        url = self.url + path
        headers = self.headers | {"Accept": accept}
        try:
            with self._session.request(method, url, headers=headers, **options) as reply:
                if not reply.ok:
                    raise self.refusal(reply.status_code, reply.content)
                yield reply
        except (json.JSONDecodeError, LookupError, TypeError):
            raise ClientError(f"{url} does not answer as Tokenray does") from None
        except requests.exceptions.ChunkedEncodingError:
            raise self.hung_up() from None
        except requests.RequestException as error:
            cause = first_line(_root_cause(error))
            raise ClientError(f"no server answers at {self.url} ({cause})") from None


def read_event(line: bytes) -> Any:
    """The object in one line of an event stream, if it has one."""
    data = line.removeprefix(b"data:").strip()
    if not (line.startswith(b"data:") and data.startswith(b"{")):
        return None
    event = json.loads(data)
    if error := event.get("error"):
        raise ClientError(error.get("message") if isinstance(error, dict) else error)
    return event


def printable(text: str) -> str:
    """Without the control characters, by which a model or a server could command a terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def _base_url(url: str) -> str:
    full = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(full)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ClientError(f"{url!r} is not an address such as http://127.0.0.1:8000")
    return full.rstrip("/").removesuffix("/v1")


def _root_cause(error: BaseException) -> BaseException:
    cause = error.__cause__ or error.__context__
    return _root_cause(cause) if cause else error
