"""The tokenizer deployment."""

import asyncio
import gc
import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from cachetools import LRUCache

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError, SetupError, UnavailableError, for_client
from serve_app.heap import return_free_memory
from serve_app.text.grammars import STACK_BYTES
from serve_app.text.vocabulary import VocabularyData
from serve_app.types import Chat, Constraint, Encoded, EncodedInputs, Inputs, Prompt, Text

if TYPE_CHECKING:
    from serve_app.text.encoder import Encoder

_CACHE_BYTES = 32 << 20
_MAX_ENTRY_BYTES = _CACHE_BYTES // 16
_ENTRY_OVERHEAD_BYTES = 400
_QUICK_BYTES = 4 << 10  # a thread would add a third to the time of such a prompt
_LONG_BYTES = 16 << 10
_HUGE_BYTES = 512 << 10


@contextmanager
def _hiding_torch() -> Iterator[None]:
    """transformers imports torch if it finds it, which triples a tokenizer's start and memory."""
    if "torch" in sys.modules:
        yield
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # it would report torch as missing
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


def needs_torch(spec: ModelSpec) -> bool:
    return spec.sees_images or spec.config.trust_remote_code


def is_quick(prompt: Prompt) -> bool:
    """Whether it is sure to take a few milliseconds at most."""
    if isinstance(prompt, Chat) and _has_images_or_tools(prompt):
        return False
    return len(pickle.dumps(prompt)) <= _QUICK_BYTES


class NotLoaded:
    """A replica's answer to a call for a revision that it does not know: send the spec too."""


class _Loaded(NamedTuple):
    key: str
    encoder: "Encoder"


class TokenizerReplica:
    """A replica that holds tokenizers by their revisions' keys, and the prompts it has encoded."""

    def __init__(self, specs: Mapping[str, ModelSpec], has_torch: bool) -> None:
        threading.stack_size(STACK_BYTES)
        self._has_torch = has_torch
        # A text says why there is none: one broken tokenizer holds up no other model.
        self._encoders = {key: self._load(spec) for key, spec in specs.items()}
        self._load_lock = asyncio.Lock()
        self._cache: LRUCache[bytes, bytes] = LRUCache(
            _CACHE_BYTES, lambda pickled: len(pickled) + _ENTRY_OVERHEAD_BYTES
        )
        # Long texts have a thread of their own. So have huge ones, and images and grammars, whose
        # cost is unknown. A text never waits for those of another kind.
        self._short_executor = ThreadPoolExecutor(1)
        self._long_executor = ThreadPoolExecutor(1)
        self._huge_executor = ThreadPoolExecutor(1)
        self._unknown_cost_executor = ThreadPoolExecutor(2)
        gc.freeze()  # or each collection would walk all of transformers, while prompts wait

    async def ping(self) -> None:
        pass

    async def fault(self, key: str, spec: ModelSpec) -> str | None:
        encoder = await self._loaded(key, spec)
        return encoder if isinstance(encoder, str) else None

    async def forget(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._encoders.pop(key, None)

    async def call(self, key: str, spec: ModelSpec | None, method: str, *args: Any) -> Any:
        """A refusal is returned: Ray would log a raised one as a failure, with a traceback."""
        encoder = await self._loaded(key, spec) if spec else self._encoders.get(key)
        if encoder is None:
            return NotLoaded()
        if isinstance(encoder, str):
            return UnavailableError(f"The model cannot be served: {encoder}")
        try:
            return await getattr(self, f"_{method}")(_Loaded(key, encoder), *args)
        except RequestError as error:
            return error

    async def _encode(
        self, model: _Loaded, prompt: Prompt, constraint: Constraint | None
    ) -> Encoded:
        serialized = pickle.dumps((model.key, prompt, constraint))
        digest = hashlib.sha256(serialized).digest()
        if cached := self._cache.get(digest):
            return cast(Encoded, pickle.loads(cached))
        executor = self._executor_for(len(serialized))
        if constraint or (isinstance(prompt, Chat) and _has_images_or_tools(prompt)):
            executor = self._unknown_cost_executor
        encoded = await asyncio.wrap_future(
            executor.submit(model.encoder.encode, prompt, constraint)
        )
        if not encoded.media:
            pickled = pickle.dumps(encoded)
            if len(pickled) < _MAX_ENTRY_BYTES:
                self._cache[digest] = pickled
        return encoded

    async def _encode_quick(
        self, model: _Loaded, prompts: Sequence[Prompt]
    ) -> list[Encoded | RequestError]:
        """The prompts are of several requests, so each fails alone."""
        results: list[Encoded | RequestError] = []
        for prompt in prompts:
            try:
                results.append(model.encoder.encode(prompt))
            except Exception as error:
                results.append(for_client(error))
        return results

    async def _encode_inputs(self, model: _Loaded, inputs: Inputs) -> EncodedInputs:
        executor = self._executor_for(inputs.size)
        if not isinstance(inputs.items[0], str):  # these may need a download
            executor = self._unknown_cost_executor
        assert model.encoder.inputs  # the service has checked the model's task
        return await asyncio.wrap_future(executor.submit(model.encoder.inputs.encode, inputs))

    async def _tokenize(self, model: _Loaded, text: Text) -> list[int]:
        executor = self._executor_for(len(text.text))
        return await asyncio.wrap_future(executor.submit(model.encoder.tokenize, text))

    async def _info(self, model: _Loaded) -> dict[str, Any]:
        return model.encoder.info()

    async def _vocabulary_data(self, model: _Loaded) -> VocabularyData:
        return await asyncio.to_thread(model.encoder.vocabulary_data)

    async def _pickled_input_encoder(self, model: _Loaded) -> bytes:
        return await asyncio.to_thread(pickle.dumps, model.encoder.inputs)

    async def _loaded(self, key: str, spec: ModelSpec) -> "Encoder | str":
        if key not in self._encoders:
            async with self._load_lock:
                if key not in self._encoders:
                    self._encoders[key] = await asyncio.to_thread(self._load, spec)
        return self._encoders[key]

    def _load(self, spec: ModelSpec) -> "Encoder | str":
        with nullcontext() if self._has_torch else _hiding_torch():
            from serve_app.text import encoder  # here, so that the ingress loads no transformers

            try:
                return encoder.Encoder(spec)
            except SetupError as error:
                return str(error)
            finally:
                return_free_memory()

    def _executor_for(self, size: int) -> ThreadPoolExecutor:
        if size > _HUGE_BYTES:
            return self._huge_executor
        return self._long_executor if size > _LONG_BYTES else self._short_executor


def _has_images_or_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(
        isinstance(message["content"], list) for message in chat.messages
    )
