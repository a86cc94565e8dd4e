"""The form of the keys file: `KEY name=team-a rpm=60 tpm=90000 models=a,b admin`."""

import codecs
import hashlib
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

KEY = re.compile(r"[!-~]+")  # what a header can carry
_SETTING = re.compile(r"(name|rpm|tpm|models)\s*=", re.IGNORECASE)
_FINGERPRINT_LENGTH = 12
_MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class Key:
    """An API key, and what it may do. None is no limit."""

    digest: bytes = b""  # empty on a server that needs no key
    name: str = ""
    rpm: int | None = None
    tpm: int | None = None
    models: frozenset[str] | None = None
    admin: bool = False

    @property
    def fingerprint(self) -> str:
        return self.digest.hex()[:_FINGERPRINT_LENGTH]


class KeyFile(NamedTuple):
    keys: list[Key]
    withdrawn: set[bytes]  # the digests of keys whose limits could not be read
    problems: dict[int, str]  # by line number. None quotes its line, which may hold a key


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def parse_key_file(content: bytes) -> KeyFile:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    file = KeyFile([], set(), {})
    for number, line in enumerate(text.splitlines(), 1):
        words = re.sub(r"(^|\s)#.*", "", line).strip()
        if not words:
            continue
        if file.keys and line[0].isspace() and _SETTING.match(words):
            file.withdrawn.add(file.keys[-1].digest)
            file.problems[number] = "settings go on their key's line, so the key above is refused"
            continue
        try:
            file.keys.append(_parse_line(words))
        except ValueError as error:
            file.problems[number] = str(error)
            if "=" in words:  # or another mention of the key would grant it without these limits
                file.withdrawn.add(digest_of(words.split()[0]))
    return file


def by_digest(keys: Iterable[Key]) -> dict[bytes, Key]:
    """A key that is given twice is held to the limits of both."""
    merged: dict[bytes, Key] = {}
    for key in keys:
        earlier = merged.get(key.digest, key)
        lists = [models for models in (earlier.models, key.models) if models is not None]
        merged[key.digest] = Key(
            key.digest,
            name=earlier.name or key.name,
            rpm=min(filter(None, [earlier.rpm, key.rpm]), default=None),
            tpm=min(filter(None, [earlier.tpm, key.tpm]), default=None),
            models=frozenset.intersection(*lists) if lists else None,
            admin=earlier.admin or key.admin,
        )
    return merged


def _parse_line(words: str) -> Key:
    key, *rest = words.split(maxsplit=1)
    if _SETTING.match(words) or (key == "admin" and "=" in words):
        raise ValueError("it must start with a key")
    if not KEY.fullmatch(key):
        raise ValueError("a key is printable ASCII")
    settings: dict[str, Any] = {}
    for word in shlex.split(re.sub(r"\s*([=,])\s*", r"\1", "".join(rest))):
        name, value = _parse_setting(word)
        if name in settings:
            raise ValueError(f"it gives '{name}' twice")
        settings[name] = value
    return Key(digest_of(key), **settings)


def _parse_setting(word: str) -> tuple[str, Any]:
    if word == "admin":
        return word, True
    if not _SETTING.match(word):
        raise ValueError("only name=, rpm=, tpm=, models= and admin may follow a key")
    name, value = word.split("=", 1)
    name = name.strip().lower()
    if "=" in value:  # it has swallowed the next setting
        raise ValueError(f"the value of '{name}' is missing, or runs into the next setting")
    if name == "models":
        if not all(value.split(",")):
            raise ValueError("'models' takes names with commas between them")
        return name, frozenset(value.split(","))
    if name == "name":
        if not (0 < len(value) <= _MAX_NAME_LENGTH and value.isprintable()):
            raise ValueError(f"a name has 1 to {_MAX_NAME_LENGTH} printable characters")
        return name, value
    if not re.fullmatch(r"0*[1-9][0-9]{0,14}", value):
        raise ValueError(f"'{name}' takes a whole number above 0; leave it out for no limit")
    return name, int(value)
