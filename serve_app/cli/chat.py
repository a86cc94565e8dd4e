"""`tokenray chat`: a conversation in the terminal, or one answer in a pipe."""

import sys
from contextlib import closing, suppress
from typing import Any

import typer

from serve_app.cli.client import Client, ClientError, printable

_KEYS_HELP = "Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves."


class ChatSession:
    """A conversation with a server: its settings, and the messages so far."""

    def __init__(self, client: Client, system: str | None, **settings: Any) -> None:
        self._client = client
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._history: list[dict[str, str]] = []

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` its editing keys and history)
        names = self._client.generating_models()
        model = self._settings.setdefault("model", next(iter(names), ""))
        if model not in names:
            raise ClientError(f"{self._client.url} has no model {model!r}, only {', '.join(names)}")
        _print_dim(f"Chatting with {model}. {_KEYS_HELP}")
        while True:
            try:
                question = input("> ").strip()
                if question == "/clear":
                    self._history.clear()
                elif question == "/exit":
                    return
                elif question:
                    last_chunk = self.ask(question)
                    _print_dim(f"{_speed(last_chunk)}\n")
            except KeyboardInterrupt:
                print()
            except EOFError:
                print()
                return
            except ClientError as error:
                _print_dim(f"tokenray: {error}\n")

    def ask(self, question: str) -> dict[str, Any]:
        """Print the answer as it comes, and return its last chunk."""
        message = {"role": "user", "content": question}
        messages = [*self._system_messages, *self._history, message]
        body = {**self._settings, "messages": messages, "stream": True}
        answer = ""
        chunk: dict[str, Any] = {}
        try:
            with closing(self._client.events("/v1/chat/completions", body)) as chunks:
                for chunk in chunks:
                    for choice in chunk["choices"]:
                        delta = choice["delta"]
                        if reasoning := delta.get("reasoning_content"):
                            _print_dim(reasoning, newline=False)
                        content = delta.get("content") or ""
                        answer += content
                        print(printable(content), end="", flush=True)
        finally:
            if answer:  # one that was stopped halfway is part of the conversation too
                self._history += [message, {"role": "assistant", "content": answer}]
                print()
        return chunk


def piped_question(prompt: str | None) -> str:
    """The prompt, and then what stdin holds unless it is a terminal."""
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read()
    piped = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    question = "\n\n".join(filter(None, [(prompt or "").strip(), piped.strip()]))
    if not question:
        raise ClientError("there is nothing to ask: give a prompt, or pipe text in")
    return question


def _speed(chunk: dict[str, Any]) -> str:
    tokens = chunk.get("output_token", 0)
    seconds = chunk.get("finish_time", 0) - chunk.get("response_time", 0)
    if tokens <= 1 or not seconds:
        return ""
    return f"{tokens} tokens, {(tokens - 1) / seconds:.0f} tokens/s"


def _print_dim(text: str, newline: bool = True) -> None:
    typer.secho(printable(text), dim=True, err=True, nl=newline)
