"""What a request of any protocol passes: its key is checked, and its end is logged and counted."""

import contextvars
import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from serve_app.config import Config
from serve_app.errors import RequestError, for_client
from serve_app.keys import ApiKeys
from serve_app.service import Service
from serve_app.types import RequestRecord

OnFinished = Callable[[RequestRecord, int], None]

CLIENT_LEFT = 499
_log = logging.getLogger("ray.serve")


class RequestContext:
    """One request as its handler sees it: its record, its limits and its outcome."""

    def __init__(self, gate: "Gate", request_id: str) -> None:
        # The id may be the client's own text.
        self.record = RequestRecord(re.sub(r"[^\w.:/+=@-]", "?", request_id[:160], flags=re.ASCII))
        self.service = gate.service.for_request(self.record)
        self.limits = gate.config.limits
        self.status: int | None = None  # the first outcome stands; with none, the client left
        self.quiet = False  # not worth a line, if it succeeds
        self.keys = gate.keys

    def admit(self, offered_keys: Iterable[str]) -> None:
        self.record.key = self.keys.identify(offered_keys)

    def end(self, status: int = 200) -> None:
        self.status = self.status or status

    def fail(self, error: Exception) -> RequestError:
        """What the client is to be told."""
        problem = for_client(error)
        self.end(problem.status)
        return problem


class Gate:
    """Opens a context for each request, and reports its end to the log and the metrics."""

    def __init__(
        self, service: Service, config: Config, on_finished: OnFinished | None = None
    ) -> None:
        self.service = service
        self.config = config
        self.keys = ApiKeys(config)
        self._on_finished = on_finished

    @contextmanager
    def request(self, request_id: str, route: str) -> Iterator[RequestContext]:
        context = RequestContext(self, request_id)
        try:
            yield context
        finally:
            status = context.status or CLIENT_LEFT
            if status >= 400 or not context.quiet:
                # Outside the request's context, where Ray would print the client's id as it came.
                contextvars.Context().run(_log.info, _line(context.record, route, status))
                if self._on_finished:
                    self._on_finished(context.record, status)


def new_id() -> str:
    return str(uuid.uuid4())


def keys_in(headers: Mapping[str, str]) -> list[str]:
    """From HTTP's headers or gRPC's metadata. Some clients fill one of the two with a dummy."""
    bearer = re.sub(r"(?i)^bearer(\s+|$)", "", headers.get("authorization", ""))
    return [bearer, headers.get("x-api-key", "")]


def _line(record: RequestRecord, route: str, status: int) -> str:
    """With no error message, since one may quote the request."""
    first = record.first_token_at
    fields = {
        "id": record.id,
        "route": route[:200],
        "status": status,
        "key": record.key,
        "model": record.model,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "completion_tokens": record.completion_tokens,
        "failovers": record.failovers,
        "first_token_s": first and round(first - record.arrived_at, 3),
        "total_s": round(time.monotonic() - record.arrived_at, 3),
    }
    return f"request {json.dumps(fields)}"
