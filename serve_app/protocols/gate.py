"""What a request of any protocol passes: its key is checked, and its end is logged and counted."""

import contextvars
import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from serve_app.accounts import Accounts
from serve_app.config import Config
from serve_app.errors import RequestError, for_client
from serve_app.key_file import Key
from serve_app.keys import ApiKeys
from serve_app.service import Service
from serve_app.service.usage import phases
from serve_app.tracing import configured_tracer
from serve_app.types import RequestRecord

OnFinished = Callable[[RequestRecord, int], None]

CLIENT_LEFT = 499
_UNMETERED = re.compile(r"(GET|HEAD) |\w+ /admin/")  # routes that count against no rate
_log = logging.getLogger("ray.serve")


class RequestContext:
    """One request as its handler sees it: its key, its record, its limits and its outcome."""

    def __init__(self, gate: "Gate", request_id: str, route: str = "") -> None:
        # The id may be the client's own text.
        self.record = RequestRecord(re.sub(r"[^\w.:/+=@-]", "?", request_id[:160], flags=re.ASCII))
        self.service = gate.service.for_request(self.record)
        self.limits = gate.config.limits
        self.status: int | None = None  # the first outcome stands; with none, the client left
        self.quiet = False  # not worth a line, if it succeeds
        self.keys = gate.keys
        self.key = Key()
        self.accounts = gate.accounts
        self._route = route

    def identify(self, offered_keys: Iterable[str]) -> None:
        self.key = self.keys.identify(offered_keys)
        self.record.key = self.key.fingerprint
        self.record.key_name = self.key.name
        self.service.allow_only(self.key.models)

    def admit(self, offered_keys: Iterable[str]) -> None:
        """Identify the request's key, and count the request against its rates."""
        self.identify(offered_keys)
        if not _UNMETERED.match(self._route):
            self.accounts.rates.admit(self.key)
            if self.key.tpm:
                self.record.charge = self._charge

    def rate_headers(self) -> list[tuple[bytes, bytes]]:
        headers = self.accounts.rates.headers(self.key)
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def end(self, status: int = 200) -> None:
        self.status = self.status or status

    def fail(self, error: Exception) -> RequestError:
        """What the client is to be told."""
        problem = for_client(error)
        self.end(problem.status)
        return problem

    def _charge(self, tokens: int) -> None:
        rates = self.accounts.rates
        if self.record.sent_at is None:  # a burst is admitted before any of its prompts is charged
            rates.check_tokens(self.key)
        rates.charge_tokens(self.key, tokens)


class Gate:
    """Opens a context for each request, and reports its end to all that count requests."""

    def __init__(
        self,
        service: Service,
        config: Config,
        on_finished: OnFinished | None = None,
        accounts: Accounts | None = None,
    ) -> None:
        self.service = service
        self.config = config
        self.keys = ApiKeys(config)
        self.accounts = accounts or Accounts()
        self._on_finished = on_finished
        self._tracer = configured_tracer()

    @contextmanager
    def request(
        self, request_id: str, route: str, headers: Mapping[str, str] | None = None
    ) -> Iterator[RequestContext]:
        """`headers` may name the trace that the request belongs to."""
        context = RequestContext(self, request_id, route)
        try:
            yield context
        finally:
            status = context.status or CLIENT_LEFT
            if status >= 400 or not context.quiet:
                self._report(context.record, route[:200], status, headers or {})

    def _report(
        self, record: RequestRecord, route: str, status: int, headers: Mapping[str, str]
    ) -> None:
        times = phases(record, time.monotonic())
        # Outside the request's context, where Ray would print the client's id as it came.
        contextvars.Context().run(_log.info, _line(record, route, status, times))
        self.accounts.count(record)
        if self._tracer:
            self._tracer.export(record, route, status, times, headers)
        if self._on_finished:
            self._on_finished(record, status)


def new_id() -> str:
    return str(uuid.uuid4())


def keys_in(headers: Mapping[str, str]) -> list[str]:
    """From HTTP's headers or gRPC's metadata. Some clients fill one of the two with a dummy."""
    bearer = re.sub(r"(?i)^bearer(\s+|$)", "", headers.get("authorization", ""))
    return [bearer, headers.get("x-api-key", "")]


def _line(record: RequestRecord, route: str, status: int, times: Mapping[str, float]) -> str:
    """With no error message, since one may quote the request."""
    first = record.first_token_at
    fields = {
        "id": record.id,
        "route": route,
        "status": status,
        "key": record.key,
        "key_name": record.key_name,
        "model": record.model,
        "replica": record.replica,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "completion_tokens": record.completion_tokens,
        "failovers": record.failovers,
        **{f"{phase}_s": round(seconds, 3) for phase, seconds in times.items()},
        "first_token_s": first and round(first - record.arrived_at, 3),
        "total_s": round(sum(times.values()), 3),
    }
    return f"request {json.dumps(fields)}"
