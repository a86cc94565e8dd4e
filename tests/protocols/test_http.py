import asyncio

import pytest

from serve_app.config import Config
from serve_app.errors import UnavailableError
from serve_app.protocols import http
from serve_app.protocols.gate import Gate, RequestContext
from serve_app.service import Service


def respond(events):
    """Run an EventStream, and return the bodies that it sent."""
    sent = []

    async def send(message):
        sent.append(message)

    response = http.EventStream(events(sent), lambda error: f"error: {error}")
    gate = Gate(Service([], None), Config(models=[{"source": "unused"}]))
    scope = {"type": "http", http.CONTEXT_KEY: RequestContext(gate, "id")}
    asyncio.run(asyncio.wait_for(response(scope, asyncio.Event().wait, send), 30))
    assert [message["type"] for message in sent].count("http.response.start") == 1
    return [message.get("body", b"") for message in sent[1:]]


def test_a_silent_stream_gets_comment_lines(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_S", 0.01)

    async def events(sent):
        while len(sent) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        yield "data"

    bodies = respond(events)
    assert bodies[:2] == [b": keep-alive\n\n"] * 2
    assert b"data" in bodies


def test_an_error_is_raised_before_the_first_event_and_sent_after_it():
    def failing(*texts):
        async def events(_):
            for text in texts:
                yield text
            raise UnavailableError("gone")

        return events

    with pytest.raises(UnavailableError):
        respond(failing())
    assert respond(failing("data")) == [b"data", b"error: gone", b""]
