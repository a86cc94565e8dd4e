"""The one count of a request's tokens. Its reply, its log line and the metrics all read this."""

import time

from serve_app.types import RequestRecord, Usage


class UsageCounter:
    """Adds one prompt, and all the answers to it, to a request's record."""

    def __init__(self, record: RequestRecord) -> None:
        self.record = record
        self._cached_tokens: int | None = None  # None until the prompt has been counted

    def add(self, before: Usage, now: Usage) -> None:
        """Count what one answer has grown by."""
        record = self.record
        record.completion_tokens += now.completion_tokens - before.completion_tokens
        record.reasoning_tokens += now.reasoning_tokens - before.reasoning_tokens
        if self._cached_tokens is None:
            record.prompt_tokens += now.prompt_tokens
            record.cached_tokens += now.cached_tokens
            record.first_token_at = record.first_token_at or time.monotonic()
            self._cached_tokens = now.cached_tokens
        elif now.cached_tokens < self._cached_tokens:
            # The other answers found in the cache what this one had just computed.
            record.cached_tokens -= self._cached_tokens - now.cached_tokens
            self._cached_tokens = now.cached_tokens
