"""Both sides of a request's way from the proxy to the ingress, in one process."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentID, EndpointInfo
from ray.serve._private.http_util import ASGIReceiveProxy, RequestIdMiddleware
from ray.serve._private.proxy_router import ProxyRouter
from starlette.responses import PlainTextResponse

from serve_app.deployments import forwarding
from serve_app.deployments.forwarded import ForwardedByProxy
from serve_app.deployments.forwarding import ForwardToIngress
from tests.support.loops import on_a_loop, settle

FIRST = {"type": "http.request", "body": b"ab", "more_body": True}
LAST = {"type": "http.request", "body": b"c"}
START = {"type": "http.response.start", "status": 200, "headers": []}


class FakeProxy:
    """Ray's proxy, with its real table of routes. Ours is at /llm."""

    def __init__(self, app):
        self.proxy_router = ProxyRouter(lambda id, _: SimpleNamespace(deployment_name=id.name))
        routes = {DeploymentID("ingress", "a"): "/llm", DeploymentID("Other", "b"): "/"}
        self.proxy_router.update_routes({id: EndpointInfo(path) for id, path in routes.items()})
        self.requests = []
        self.direct_messages = 0
        self._app = app

    async def __call__(self, scope, receive, send):
        async def counted(message):
            self.direct_messages += 1
            await send(message)

        self.requests.append(scope)
        await self._app(dict(scope), lambda: receive(), counted)


class Connection:
    def __init__(self, messages):
        self.is_closed = False
        self.transport = SimpleNamespace(is_closing=lambda: self.is_closed)
        self.sent = []
        self._messages = asyncio.Queue()
        for message in messages:
            self._messages.put_nowait(message)
        self.receive = self._messages.get

    async def send(self, message):
        self.sent.append(message)

    @property
    def reply(self):
        return self.sent[0]["status"], b"".join(part.get("body", b"") for part in self.sent)


class Harness:
    def __init__(self, app):
        self.proxy = FakeProxy(app)
        self._front = ForwardToIngress(RequestIdMiddleware(self.proxy))

    def ask(self, path="/llm/v1/completions", headers=(), messages=(LAST,)):
        connection = Connection(messages)
        scope = {"type": "http", "path": path, "headers": list(headers)}
        asking = self._front(scope, connection.receive, connection.send)
        connection.done = asyncio.create_task(asking)
        return connection

    async def reply(self, *args, **options):
        connection = self.ask(*args, **options)
        await connection.done
        return connection.reply


async def silent(scope, receive, send):
    await asyncio.Event().wait()


async def echo(scope, receive, send):
    await send(dict(START))
    while True:
        message = await receive()
        await send(message | {"type": "http.response.body"})
        if not message.get("more_body"):
            return


@pytest.mark.parametrize(
    ("header", "travels"),
    [
        ((b"content-length", b"3"), True),
        ((b"content-length", b"3000000"), False),
        ((b"transfer-encoding", b"chunked"), False),
    ],
)
@pytest.mark.parametrize("ingress", [ForwardedByProxy(echo), echo], ids=["today's", "earlier"])
@on_a_loop
async def test_any_body_reaches_the_ingress_and_a_small_one_with_its_request(
    ingress, header, travels
):
    harness = Harness(ingress)
    assert await harness.reply(headers=[header], messages=[FIRST, LAST]) == (200, b"abc")
    assert (forwarding.BODY_KEY in harness.proxy.requests[0]) == travels


@on_a_loop
async def test_the_ingress_does_not_call_back_for_a_body_that_it_has():
    scope = {"type": "http", forwarding.BODY_KEY: b"abc"}
    receive = ASGIReceiveProxy(scope, None, lambda _: pytest.fail("it called the proxy"))
    fetching = asyncio.create_task(receive.fetch_until_disconnect())
    connection = Connection([])
    await ForwardedByProxy(echo)(scope, receive, connection.send)
    await fetching
    assert connection.reply == (200, b"abc")


@on_a_loop
async def test_the_middle_of_many_streams_goes_in_bundles(bundles):
    steps = asyncio.Barrier(20)

    async def count(scope, receive, send):
        await send(dict(START))
        for number in range(10):
            await steps.wait()
            await send({"type": "http.response.body", "body": b"%d" % number, "more_body": True})
            await settle()
        await send({"type": "http.response.body"})

    harness = Harness(ForwardedByProxy(count))
    replies = await asyncio.gather(*(harness.reply() for _ in range(20)))
    assert replies == [(200, b"0123456789")] * 20
    assert harness.proxy.direct_messages < 5 * 20
    assert 0 < len(bundles) < 20


@pytest.mark.parametrize(
    ("route", "read_message"),
    [
        ("/v1/completions", lambda error: error["message"]),
        ("/v1/messages", lambda error: error["type"] == "api_error" and error["message"]),
        ("/api/chat", lambda error: error),
    ],
)
@on_a_loop
async def test_rays_own_error_gets_the_apis_shape(route, read_message):
    status, body = await Harness(PlainTextResponse("Internal", 500)).reply(f"/llm{route}")
    message = read_message(json.loads(body)["error"])
    assert (status, message) == (503, "The server's ingress was lost; try again.")


@pytest.mark.parametrize("path", ["/other", "/llmx", "/-/healthz"])
@on_a_loop
async def test_another_applications_request_is_left_alone(path):
    assert await Harness(PlainTextResponse("Internal", 500)).reply(path) == (500, b"Internal")


@on_a_loop
async def test_health_fails_if_no_ingress_answers(monkeypatch):
    monkeypatch.setattr(forwarding, "_HEALTH_S", 0.01)
    status, body = await Harness(silent).reply("/llm/health")
    assert (status, b"ingress does not answer" in body) == (503, True)


@on_a_loop
async def test_a_client_cannot_have_its_work_outlive_it():
    harness = Harness(echo)
    await harness.reply(headers=[(b"x-request-disconnect-disabled", b"?1")])
    assert [name for name, _ in harness.proxy.requests[0]["headers"]] == [b"x-request-id"]


@on_a_loop
async def test_clients_that_leave_during_a_burst_never_reach_the_ingress():
    harness = Harness(silent)
    leaving = [harness.ask() for _ in range(1000)]
    harness.ask("/llm/patient")
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    for connection in leaving:
        connection.is_closed = True
    await asyncio.wait([connection.done for connection in leaving[32:]], timeout=60)
    await settle()
    paths = [scope["path"] for scope in harness.proxy.requests]
    assert paths == ["/llm/v1/completions"] * 32 + ["/llm/patient"]


@on_a_loop
async def test_too_large_a_burst_is_refused_but_health_answers(monkeypatch):
    monkeypatch.setattr(forwarding, "_TURN_S", 3600)
    monkeypatch.setattr(forwarding, "_MAX_WAITING", 8)

    async def only_health(scope, *rest):
        await (echo if scope["path"].endswith("health") else silent)(scope, *rest)

    harness = Harness(only_health)
    for _ in range(32 + 8):
        harness.ask()
    assert (await harness.reply())[0] == 429
    assert (await harness.reply("/llm/health"))[0] == 200
