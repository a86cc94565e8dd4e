"""The tokenizer deployment, and the ingress's handle on it."""

import asyncio
import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, cast

from cachetools import LRUCache
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.config import Limits
from serve_app.deployments import ray_internals
from serve_app.errors import RequestError, SetupError, UnavailableError, first_line
from serve_app.text.grammars import STACK_BYTES
from serve_app.text.inputs import InputEncoder
from serve_app.text.vocabulary import Vocabulary, VocabularyData
from serve_app.types import Chat, Constraint, Encoded, EncodedInputs, Inputs, Prompt, Text

if TYPE_CHECKING:
    from serve_app.text.encoder import Encoder

_CACHE_BYTES = 32 << 20
_MAX_ENTRY_BYTES = _CACHE_BYTES // 16
_ENTRY_OVERHEAD_BYTES = 400
_LONG_BYTES = 16 << 10
_QUERY_BYTES = 1 << 10  # tokenizing these takes a tenth of the time of a call to the tokenizer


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


class TokenizerReplica:
    """A replica that holds every model's tokenizer, and a cache of the prompts it has encoded."""

    def __init__(self, specs: Sequence[ModelSpec]) -> None:
        threading.stack_size(STACK_BYTES)
        self._encoders: dict[str, Encoder] = {}
        self._faults: dict[str, str] = {}  # one broken tokenizer holds up no other model
        may_need_torch = any(spec.sees_images or spec.config.trust_remote_code for spec in specs)
        with nullcontext() if may_need_torch else _hiding_torch():
            from serve_app.text import encoder  # here, so that the ingress loads no transformers

            for spec in specs:
                try:
                    self._encoders[spec.card.name] = encoder.Encoder(spec)
                except SetupError as error:
                    self._faults[spec.card.name] = str(error)
        self._cache: LRUCache[bytes, bytes] = LRUCache(
            _CACHE_BYTES, lambda pickled: len(pickled) + _ENTRY_OVERHEAD_BYTES
        )
        # Long texts have a thread of their own, and so have images and grammars, whose cost is
        # unknown. A short text never waits for them.
        self._short_executor = ThreadPoolExecutor(1)
        self._long_executor = ThreadPoolExecutor(1)
        self._unknown_cost_executor = ThreadPoolExecutor(2)

    async def fault(self, model: str) -> str | None:
        return self._faults.get(model)

    async def encode(
        self, model: str, prompt: Prompt, constraint: Constraint | None
    ) -> Encoded | RequestError:
        """A refusal is returned: Ray would log a raised one as a failure, with a traceback."""
        serialized = pickle.dumps((model, prompt, constraint))
        key = hashlib.sha256(serialized).digest()
        if cached := self._cache.get(key):
            return cast(Encoded, pickle.loads(cached))
        executor = self._executor_for(len(serialized))
        if constraint or (isinstance(prompt, Chat) and _has_images_or_tools(prompt)):
            executor = self._unknown_cost_executor
        try:
            encoded = await asyncio.wrap_future(
                executor.submit(self._encoder(model).encode, prompt, constraint)
            )
        except RequestError as error:
            return error
        if not encoded.media:
            pickled = pickle.dumps(encoded)
            if len(pickled) < _MAX_ENTRY_BYTES:
                self._cache[key] = pickled
        return encoded

    async def encode_inputs(self, model: str, inputs: Inputs) -> EncodedInputs | RequestError:
        executor = self._executor_for(inputs.size)
        if not isinstance(inputs.items[0], str):  # these may need a download
            executor = self._unknown_cost_executor
        try:
            encode = self._input_encoder(model).encode
            return await asyncio.wrap_future(executor.submit(encode, inputs))
        except RequestError as error:
            return error

    async def tokenize(self, model: str, text: Text) -> list[int]:
        executor = self._executor_for(len(text.text))
        return await asyncio.wrap_future(executor.submit(self._encoder(model).tokenize, text))

    async def info(self, model: str) -> dict[str, Any]:
        return self._encoder(model).info()

    async def vocabulary_data(self, model: str) -> VocabularyData:
        return await asyncio.to_thread(self._encoder(model).vocabulary_data)

    async def pickled_input_encoder(self, model: str) -> bytes:
        return await asyncio.to_thread(pickle.dumps, self._input_encoder(model))

    def _input_encoder(self, model: str) -> InputEncoder:
        encoder = self._encoder(model).inputs
        assert encoder  # the service has checked the model's task
        return encoder

    def _encoder(self, model: str) -> "Encoder":
        if model not in self._encoders:
            fault = self._faults.get(model, "it has been removed from the config")
            raise UnavailableError(f"The model {model!r} cannot be served: {fault}")
        return self._encoders[model]

    def _executor_for(self, size: int) -> ThreadPoolExecutor:
        return self._long_executor if size > _LONG_BYTES else self._short_executor


def _has_images_or_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(
        isinstance(message["content"], list) for message in chat.messages
    )


class RemoteTokenizers:
    """A client of the tokenizer deployment, which outlasts the death of one of its replicas."""

    def __init__(self, handle: DeploymentHandle[Any], limits: Limits) -> None:
        self._handle = ray_internals.with_large_messages(handle)
        self._vocabularies: dict[str, Vocabulary] = {}
        self._input_encoders: dict[str, InputEncoder] = {}
        self._fetch_lock = asyncio.Lock()
        self._retry_lock = asyncio.Lock()
        self._timeout_s = limits.queue_s

    async def check(self, model: str) -> None:
        if fault := await self._handle.fault.remote(model):
            raise SetupError(fault)

    async def encode(self, model: str, prompt: Prompt, constraint: Constraint | None) -> Encoded:
        return cast(Encoded, await self._call("encode", model, prompt, constraint))

    async def encode_inputs(self, model: str, inputs: Inputs) -> EncodedInputs:
        if inputs.size > _QUERY_BYTES or not isinstance(inputs.items[0], str):
            return cast(EncodedInputs, await self._call("encode_inputs", model, inputs))
        if model not in self._input_encoders:
            async with self._fetch_lock:
                if model not in self._input_encoders:
                    pickled = await self._call("pickled_input_encoder", model)
                    self._input_encoders[model] = await asyncio.to_thread(pickle.loads, pickled)
        return self._input_encoders[model].encode(inputs)

    async def tokenize(self, model: str, text: Text) -> list[int]:
        return cast(list[int], await self._call("tokenize", model, text))

    async def info(self, model: str) -> dict[str, Any]:
        return cast(dict[str, Any], await self._call("info", model))

    async def vocabulary(self, model: str) -> Vocabulary:
        if model not in self._vocabularies:
            async with self._fetch_lock:
                if model not in self._vocabularies:
                    data = await self.vocabulary_data(model)
                    self._vocabularies[model] = await asyncio.to_thread(Vocabulary, data)
        return self._vocabularies[model]

    async def vocabulary_data(self, model: str) -> VocabularyData:
        return cast(VocabularyData, await self._call("vocabulary_data", model))

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(self._timeout_s):
                result = await self._call_with_retry(getattr(self._handle, method), args)
        except (RayError, RayServeException, TimeoutError) as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, RequestError):
                raise cause from None
            raise UnavailableError(f"The tokenizer is unavailable: {first_line(error)}") from error
        if isinstance(result, RequestError):
            raise result
        return result

    async def _call_with_retry(self, method: Any, args: tuple[Any, ...]) -> Any:
        with suppress(RayActorError):
            return await method.remote(*args)
        # One at a time, so that a text which kills tokenizers takes no other down with it.
        async with self._retry_lock:
            return await method.remote(*args)
