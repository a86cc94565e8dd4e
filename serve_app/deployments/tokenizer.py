"""The tokenizer deployment, and the ingress's handle on it."""

import asyncio
import hashlib
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from cachetools import LRUCache
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError, UnavailableError, first_line, naming_model
from serve_app.text.vocabulary import Vocabulary, VocabularyData
from serve_app.types import Chat, Encoded

_CACHE_BYTES, _ENTRY_OVERHEAD_BYTES = 32 << 20, 400
_LONG_BYTES = 16 << 10


class TokenizerReplica:
    def __init__(self, specs: Sequence[ModelSpec]) -> None:
        # Imported here, so that the ingress never loads transformers and torch.
        from serve_app.text.encoder import Encoder

        self._encoders = {}
        for spec in specs:
            with naming_model(spec.card.name):
                self._encoders[spec.card.name] = Encoder(spec)
        self._cache: LRUCache[bytes, bytes] = LRUCache(
            _CACHE_BYTES, lambda pickled: len(pickled) + _ENTRY_OVERHEAD_BYTES
        )
        # Long texts and images have lanes of their own, so that a short text never waits for them.
        self._short_lane, self._long_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._image_lane = ThreadPoolExecutor(2)

    async def encode(self, model: str, prompt: str | Chat) -> Encoded | RequestError:
        """A refusal is returned: Ray would log a raised one as a failure, with a traceback."""
        serialized = pickle.dumps((model, prompt))
        key = hashlib.sha256(serialized).digest()
        if cached := self._cache.get(key):
            return cast(Encoded, pickle.loads(cached))
        lane = self._long_lane if len(serialized) > _LONG_BYTES else self._short_lane
        if isinstance(prompt, Chat) and any(
            isinstance(m["content"], list) for m in prompt.messages
        ):
            lane = self._image_lane
        try:
            encoded = await asyncio.wrap_future(lane.submit(self._encoders[model].encode, prompt))
        except RequestError as error:
            return error
        if not encoded.media:
            self._cache[key] = pickle.dumps(encoded)
        return encoded

    async def vocabulary_data(self, model: str) -> VocabularyData:
        return await asyncio.to_thread(self._encoders[model].vocabulary_data)


class RemoteTokenizers:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        # As actor calls: Serve's gRPC path refuses messages above 4 MiB.
        self._handle = handle.options(_by_reference=True)
        self._vocabularies: dict[str, Vocabulary] = {}
        self._fetching = asyncio.Lock()

    async def encode(self, model: str, prompt: str | Chat) -> Encoded:
        return cast(Encoded, await self._call("encode", model, prompt))

    async def vocabulary(self, model: str) -> Vocabulary:
        if model not in self._vocabularies:
            async with self._fetching:
                if model not in self._vocabularies:
                    data = await self.vocabulary_data(model)
                    self._vocabularies[model] = await asyncio.to_thread(Vocabulary, data)
        return self._vocabularies[model]

    async def vocabulary_data(self, model: str) -> VocabularyData:
        return cast(VocabularyData, await self._call("vocabulary_data", model))

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            result = await getattr(self._handle, method).remote(*args)
        except (RayError, RayServeException) as error:
            raise UnavailableError(f"The tokenizer is unavailable: {first_line(error)}") from error
        if isinstance(result, RequestError):
            raise result
        return result
