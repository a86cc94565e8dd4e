"""The tokenizer deployment, and the ingress's handle on it."""

import asyncio
import hashlib
import pickle
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cachetools import LRUCache
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError, UnavailableError, first_line, naming_model
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import Chat

_CACHE_BYTES, _ENTRY_OVERHEAD_BYTES = 32 << 20, 400
_LONG_BYTES = 16 << 10


class TokenizerReplica:
    def __init__(self, specs: Sequence[ModelSpec]) -> None:
        # Imported here, so that the ingress never loads transformers and torch.
        from serve_app.text.encoder import Encoder

        self._encoders = {}
        for spec in specs:
            with naming_model(spec.card.name):
                encoder = Encoder(spec.checkpoint.folder(), spec.card.max_context)
            self._encoders[spec.card.name] = encoder
        self._cache: LRUCache[bytes, array[int]] = LRUCache(
            _CACHE_BYTES, lambda tokens: 4 * len(tokens) + _ENTRY_OVERHEAD_BYTES
        )
        # Long texts have a lane of their own, so that a short one never waits behind them.
        self._short_lane, self._long_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def encode(self, model: str, prompt: str | Chat) -> list[int] | RequestError:
        """A refusal is returned: Ray would log a raised one as a failure, with a traceback."""
        serialized = pickle.dumps((model, prompt))
        key = hashlib.sha256(serialized).digest()
        if cached := self._cache.get(key):
            return cached.tolist()
        lane = self._long_lane if len(serialized) > _LONG_BYTES else self._short_lane
        try:
            tokens = await asyncio.wrap_future(lane.submit(self._encoders[model].encode, prompt))
        except RequestError as error:
            return error
        self._cache[key] = array("i", tokens)
        return tokens

    async def decoding_half(self, model: str) -> tuple[str, int | None]:
        return await asyncio.wrap_future(
            self._long_lane.submit(self._encoders[model].decoding_half)
        )


class RemoteTokenizers:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        # As actor calls: Serve's gRPC path refuses messages above 4 MiB.
        self._handle = handle.options(_by_reference=True)
        self._vocabularies: dict[str, Vocabulary] = {}
        self._fetching = asyncio.Lock()

    async def encode(self, model: str, prompt: str | Chat) -> list[int]:
        tokens: list[int] = await self._call("encode", model, prompt)
        return tokens

    async def vocabulary(self, model: str) -> Vocabulary:
        if model not in self._vocabularies:
            async with self._fetching:
                if model not in self._vocabularies:
                    parts = await self._call("decoding_half", model)
                    self._vocabularies[model] = await asyncio.to_thread(Vocabulary, *parts)
        return self._vocabularies[model]

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            result = await getattr(self._handle, method).remote(*args)
        except (RayError, RayServeException) as error:
            raise UnavailableError(f"The tokenizer is unavailable: {first_line(error)}") from error
        if isinstance(result, RequestError):
            raise result
        return result
