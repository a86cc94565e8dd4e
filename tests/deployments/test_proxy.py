import asyncio

import pytest

from serve_app.deployments.proxy import SendSmallBodies
from serve_app.types import BODY_KEY

FIRST = {"type": "http.request", "body": b"ab", "more_body": True}
LAST = {"type": "http.request", "body": b"c"}
GONE = {"type": "http.disconnect"}


@pytest.mark.parametrize(
    ("length", "messages", "body"),
    [
        (b"3", [FIRST, LAST, GONE], b"abc"),
        (b"3", [FIRST, GONE], None),
        (b"3000000", [FIRST, LAST, GONE], None),
        (None, [FIRST, LAST, GONE], None),
    ],
    ids=["small", "cut short", "large", "chunked"],
)
def test_a_small_body_travels_in_the_scope_and_can_still_be_received(length, messages, body):
    scope = {"type": "http", "headers": [(b"content-length", length)] if length else []}
    unsent = list(messages)
    seen = []

    async def receive():
        return unsent.pop(0)

    async def app(scope, receive, send):
        seen.append(scope.get(BODY_KEY))
        seen.extend([await receive() for _ in messages])

    asyncio.run(SendSmallBodies(app)(scope, receive, None))
    assert seen == [body, *messages]
