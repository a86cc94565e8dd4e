"""API keys: from a file that may change at any time, and from the environment."""

import codecs
import hashlib
import hmac
import ipaddress
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from serve_app.config import KEYS_VARIABLE, Config
from serve_app.errors import RequestError, SetupError

_KEY = re.compile(r"[!-~]+")  # what a header can carry
_LINE = re.compile(rf"({_KEY.pattern})(\s+admin)?")
_FINGERPRINT_LENGTH = 12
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
        self._file_keys: list[bytes] = []
        self._admins: set[str] = set()  # fingerprints
        if self._file:
            try:
                self._parse(_read(self._file))
            except OSError as error:
                raise SetupError(self._unreadable(error)) from None
        if self.required and not (self._environment_keys or self._file_keys):
            if self._file:
                raise SetupError(f"the api_keys_file {self._file!r} holds no key")
            raise SetupError(f"{KEYS_VARIABLE} is empty, or is not set on every node")

    def identify(self, offered: Iterable[str]) -> str:
        """The fingerprint of the first offered key that is valid; "" if none is required."""
        if not self.required:
            return ""
        self._reload()
        digests = [_digest(key.strip()) for key in offered if key.strip()]
        accepted = self._environment_keys + self._file_keys
        for digest in digests:
            # Digests have one length, and every one is compared: the time tells nothing of a key.
            if sum(hmac.compare_digest(digest, known) for known in accepted):
                return _fingerprint(digest)
        raise UnauthorizedError(
            "The API key is not valid." if digests else "This server needs an API key."
        )

    def is_admin(self, fingerprint: str) -> bool:
        """Whether a key that has just been identified may change the models."""
        return fingerprint in self._admins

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
            self._file_keys = []
            self._admins = set()

    def _parse(self, content: bytes) -> None:
        if content == self._content:
            return
        self._content = content
        self._file_keys = []
        self._admins = set()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            words = re.sub(r"(^|\s)#.*", "", line).strip()
            if match := _LINE.fullmatch(words):
                key, admin_mark = match.groups()
                self._file_keys.append(_digest(key))
                if admin_mark:
                    self._admins.add(_fingerprint(_digest(key)))
            elif words:
                problem = "is skipped: a key is ASCII, with no spaces, and only 'admin' may follow"
                _log.warning("tokenray: line %d of %r %s", number, self._file, problem)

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


def _from_environment() -> list[bytes]:
    keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
    if not all(map(_KEY.fullmatch, keys)):
        raise SetupError(f"a key in {KEYS_VARIABLE} is not printable ASCII")
    return [_digest(key) for key in keys]


def _read(name: str) -> bytes:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if path.exists() and not path.is_file():  # a pipe would block every request
        raise OSError("it is not a regular file")
    return path.read_bytes()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def _fingerprint(digest: bytes) -> str:
    return digest.hex()[:_FINGERPRINT_LENGTH]
