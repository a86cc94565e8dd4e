"""The one count of a request's tokens and times, for its reply, its log line and the metrics."""

import time

from serve_app.types import Progress, RequestRecord, Usage


class UsageCounter:
    """Adds one prompt, and all the answers to it, to a request's record."""

    def __init__(self, record: RequestRecord) -> None:
        self.record = record
        self._cached_tokens: int | None = None  # None until the prompt has been counted
        self._has_begun = False

    def begin(self, prompt_tokens: int) -> None:
        """Charge the prompt before it is computed. Raises if the key is over its rate."""
        if not self._has_begun:
            self.record.charge(prompt_tokens)
            self._has_begun = True
            self.record.sent_at = self.record.sent_at or time.monotonic()

    def add(self, before: Usage, now: Usage) -> None:
        """Count what one answer has grown by."""
        record = self.record
        new_tokens = now.completion_tokens - before.completion_tokens
        record.charge(new_tokens)
        record.completion_tokens += new_tokens
        record.reasoning_tokens += now.reasoning_tokens - before.reasoning_tokens
        if self._cached_tokens is None:
            record.prompt_tokens += now.prompt_tokens
            record.cached_tokens += now.cached_tokens
            self._cached_tokens = now.cached_tokens
        elif now.cached_tokens < self._cached_tokens:
            # The other answers found in the cache what this one had just computed.
            record.cached_tokens -= self._cached_tokens - now.cached_tokens
            self._cached_tokens = now.cached_tokens


def note_result(record: RequestRecord, progress: Progress) -> None:
    """For a report that has tokens, or ends its job. The first one divides the request's time."""
    record.replica = progress.replica or record.replica
    if record.first_token_at is None:
        record.first_token_at = time.monotonic()
        record.cold_start_s = progress.cold_start_s
        record.prefill_s = progress.prefill_s


def phases(record: RequestRecord, ended_at: float) -> dict[str, float]:
    """The seconds of each part of a request, in order. They add up to its whole time."""
    sent_at = record.sent_at or ended_at
    first_token_at = record.first_token_at or ended_at
    waited_s = first_token_at - sent_at
    prefill_s = min(record.prefill_s, waited_s)  # it is from another clock
    cold_start_s = min(record.cold_start_s, waited_s - prefill_s)
    return {
        "prepare": sent_at - record.arrived_at,
        "cold_start": cold_start_s,
        "queue": waited_s - prefill_s - cold_start_s,
        "prefill": prefill_s,
        "decode": ended_at - first_token_at,
    }
