"""API keys: from a file that may change at any time, and from the environment."""

import ipaddress
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from serve_app.config import KEYS_VARIABLE, Config
from serve_app.errors import RequestError, SetupError
from serve_app.key_file import KEY, Key, by_digest, digest_of, parse_key_file

_log = logging.getLogger("ray.serve")


class UnauthorizedError(RequestError):
    """The request has no valid API key."""

    status = 401
    code = "invalid_api_key"


class ApiKeys:
    """The keys that the server accepts, held as digests.

    Whether keys are required is settled at the start, so that nothing later can open the server.
    """

    def __init__(self, config: Config) -> None:
        self.required = config.needs_keys
        self._file = config.api_keys_file
        self._environment_keys = _from_environment()
        self._content: bytes | None = b""  # None while the file cannot be read
        self._keys = by_digest(self._environment_keys)
        self.problems: list[str] = []  # one for each line of the file that is skipped
        if self._file:
            try:
                self._parse(_read(self._file))
            except OSError as error:
                raise SetupError(self._unreadable(error)) from None
        if self.required and not self._keys:
            if self._file:
                problem = f"the api_keys_file {self._file!r} holds no key"
                raise SetupError("; ".join([problem, *self.problems[:1]]))
            raise SetupError(f"{KEYS_VARIABLE} is empty, or is not set on every node")

    def identify(self, offered: Iterable[str]) -> Key:
        """The first offered key that is valid; a blank one if none is required."""
        if not self.required:
            return Key()
        self._reload()
        # Only digests are compared, so the time that it takes tells nothing of a key.
        digests = [digest_of(key.strip()) for key in offered if key.strip()]
        for digest in digests:
            if key := self._keys.get(digest):
                return key
        raise UnauthorizedError(
            "The API key is not valid." if digests else "This server needs an API key."
        )

    def _reload(self) -> None:
        """At every request: it takes microseconds, and a file's times can miss a change."""
        if not self._file:
            return
        try:
            self._parse(_read(self._file))
        except OSError as error:
            if self._content is not None:
                _log.error("tokenray: %s; its keys are refused", self._unreadable(error))
            self._content = None
            self._keys = by_digest(self._environment_keys)

    def _parse(self, content: bytes) -> None:
        if content == self._content:
            return
        self._content = content
        file = parse_key_file(content)
        keys = [*self._environment_keys, *file.keys]
        self._keys = by_digest(key for key in keys if key.digest not in file.withdrawn)
        self.problems = [
            f"line {number} of {self._file!r} is skipped: {problem}"
            for number, problem in file.problems.items()
        ]
        for problem in self.problems:
            _log.warning("tokenray: %s", problem)

    def _unreadable(self, error: OSError) -> str:
        return f"cannot read the api_keys_file {self._file!r}: {error.strerror or error}"


def exposure_warning(host: str, config: Config) -> str | None:
    """What to tell the operator if `host` is open to others. Raises SetupError for bad keys."""
    if ApiKeys(config).required or is_loopback(host):
        return None
    return (
        f"WARNING: Tokenray listens on {host or 'every interface'} with no API keys, so anyone "
        f"who can reach it can use its models. Set api_keys_file or {KEYS_VARIABLE}."
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _from_environment() -> list[Key]:
    keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
    if not all(map(KEY.fullmatch, keys)):
        raise SetupError(f"a key in {KEYS_VARIABLE} is not printable ASCII")
    return [Key(digest_of(key)) for key in keys]


def _read(name: str) -> bytes:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if path.exists() and not path.is_file():  # a pipe would block every request
        raise OSError("it is not a regular file")
    return path.read_bytes()
