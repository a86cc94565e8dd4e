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


class Visit:
    """One request, as its handler sees it."""

    def __init__(self, gate: "Gate", request_id: str) -> None:
        # The id may be the client's own text.
        self.call = RequestRecord(re.sub(r"[^\w.:/+=@-]", "?", request_id[:160], flags=re.ASCII))
        self.service, self.limits = gate.service.for_request(self.call), gate.config.limits
        self.status: int | None = None  # the first outcome stands; with none, the client left
        self.quiet = False  # not worth a line, if it succeeds
        self._keys = gate.keys

    def admit(self, offered_keys: Iterable[str]) -> None:
        self.call.key = self._keys.identify(offered_keys)

    def end(self, status: int = 200) -> None:
        self.status = self.status or status

    def fail(self, error: Exception) -> RequestError:
        """What the client is to be told."""
        problem = for_client(error)
        self.end(problem.status)
        return problem


class Gate:
    def __init__(
        self, service: Service, config: Config, on_finished: OnFinished | None = None
    ) -> None:
        self.service, self.config, self.keys = service, config, ApiKeys(config)
        self._on_finished = on_finished

    @contextmanager
    def visit(self, request_id: str, route: str) -> Iterator[Visit]:
        visit = Visit(self, request_id)
        try:
            yield visit
        finally:
            status = visit.status or CLIENT_LEFT
            if status >= 400 or not visit.quiet:
                # Outside the request's context, where Ray would print the client's id as it came.
                contextvars.Context().run(_log.info, _line(visit.call, route, status))
                if self._on_finished:
                    self._on_finished(visit.call, status)


def new_id() -> str:
    return str(uuid.uuid4())


def keys_in(headers: Mapping[str, str]) -> list[str]:
    """From HTTP's headers or gRPC's metadata. Some clients fill one of the two with a dummy."""
    bearer = re.sub(r"(?i)^bearer(\s+|$)", "", headers.get("authorization", ""))
    return [bearer, headers.get("x-api-key", "")]


def _line(call: RequestRecord, route: str, status: int) -> str:
    """With no error message, since one may quote the request."""
    first = call.first_token_at
    fields = {
        "id": call.id,
        "route": route[:200],
        "status": status,
        "key": call.key,
        "model": call.model,
        "prompt_tokens": call.prompt_tokens,
        "cached_tokens": call.cached_tokens,
        "completion_tokens": call.completion_tokens,
        "failovers": call.failovers,
        "first_token_s": first and round(first - call.arrived_at, 3),
        "total_s": round(time.monotonic() - call.arrived_at, 3),
    }
    return f"request {json.dumps(fields)}"
