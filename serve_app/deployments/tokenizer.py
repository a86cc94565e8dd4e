"""Clients of the tokenizer deployment."""

import asyncio
import pickle
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.catalog import ModelSpec
from serve_app.deployments import ray_internals
from serve_app.deployments.tokenizer_replica import NotLoaded, is_quick, needs_torch
from serve_app.errors import RequestError, SetupError, UnavailableError, first_line
from serve_app.heap import return_free_memory
from serve_app.routing.batching import Batcher
from serve_app.text.inputs import InputEncoder
from serve_app.text.vocabulary import Vocabulary, VocabularyData
from serve_app.types import Constraint, Encoded, EncodedInputs, Inputs, Prompt, Text

_QUERY_BYTES = 1 << 10  # tokenizing these takes a tenth of the time of a call to the tokenizer
_PING_TIMEOUT_S = 2.0
_PING_PERIOD_S = 1.0  # anyone may ask for /health, as often as they like


class TokenizerHandles(NamedTuple):
    """A process that began without torch cannot get it later. If it has it, the two are one."""

    plain: DeploymentHandle[Any]
    with_torch: DeploymentHandle[Any]

    def of(self, spec: ModelSpec) -> DeploymentHandle[Any]:
        return self.with_torch if needs_torch(spec) else self.plain

    async def forget(self, keys: list[str]) -> None:
        for handle in self:
            with suppress(RayError, RayServeException):  # then it has no replica to hold them
                await handle.broadcast("forget", keys).results_async()


class TokenizerHealth:
    """Whether a tokenizer answers this ingress."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._lock = asyncio.Lock()
        self._answers = False
        self._known_until = 0.0

    async def check(self) -> None:
        async with self._lock:
            if time.monotonic() >= self._known_until:
                self._answers = await self._ping()
                self._known_until = time.monotonic() + _PING_PERIOD_S
        if not self._answers:
            raise UnavailableError("The server's tokenizer does not answer.")

    async def _ping(self) -> bool:
        try:
            await asyncio.wait_for(_result(self._handle.ping.remote()), _PING_TIMEOUT_S)
        except (RayError, RayServeException, TimeoutError):
            return False
        return True


async def _result(response: Any) -> Any:
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()  # so that work which has not begun never does
        raise


class RemoteTokenizer:
    """One revision's tokenizer. It outlasts the death of the replica that holds it."""

    def __init__(self, handle: DeploymentHandle[Any], key: str, spec: ModelSpec) -> None:
        self._handle = ray_internals.with_large_messages(handle)
        self._quick_handle = handle.options(method_name="call")  # for small messages only
        self._quick_prompts = Batcher(self._encode_quick)
        self._key = key
        self._spec = spec
        self._vocabulary: Vocabulary | None = None
        self._input_encoder: InputEncoder | None = None
        self._fetch_lock = asyncio.Lock()

    async def check(self) -> None:
        if fault := await self._handle.fault.remote(self._key, self._spec):
            raise SetupError(fault)

    async def encode(self, prompt: Prompt, constraint: Constraint | None) -> Encoded:
        if constraint or not is_quick(prompt):
            return cast(Encoded, await self.call("encode", prompt, constraint))
        result = await self._quick_prompts.submit(prompt)
        if isinstance(result, RequestError):
            raise result
        return result

    async def encode_inputs(self, inputs: Inputs) -> EncodedInputs:
        if inputs.size > _QUERY_BYTES or not isinstance(inputs.items[0], str):
            return cast(EncodedInputs, await self.call("encode_inputs", inputs))
        async with self._fetch_lock:
            if self._input_encoder is None:
                pickled = await self.call("pickled_input_encoder")
                self._input_encoder = await asyncio.to_thread(pickle.loads, pickled)
        return self._input_encoder.encode(inputs)

    async def vocabulary(self) -> Vocabulary:
        async with self._fetch_lock:
            if self._vocabulary is None:
                self._vocabulary = await asyncio.to_thread(Vocabulary, await self.vocabulary_data())
                await asyncio.to_thread(return_free_memory)
        return self._vocabulary

    async def vocabulary_data(self) -> VocabularyData:
        return cast(VocabularyData, await self.call("vocabulary_data"))

    async def call(self, method: str, *args: Any) -> Any:
        """A method of `TokenizerReplica`. The spec is sent only to a replica that lacks it."""
        try:
            async with asyncio.timeout(self._spec.limits.queue_s):
                result = await self._call_with_retry(method, args, None)
                if isinstance(result, NotLoaded):
                    result = await self._call_with_retry(method, args, self._spec)
        except (RayError, RayServeException, TimeoutError) as error:
            raise UnavailableError(f"The tokenizer is unavailable: {first_line(error)}") from error
        if isinstance(result, RequestError):
            raise result
        return result

    async def _encode_quick(self, prompts: list[Prompt]) -> list[Encoded | RequestError]:
        return cast(list[Encoded | RequestError], await self.call("encode_quick", prompts))

    async def _call_with_retry(
        self, method: str, args: tuple[Any, ...], spec: ModelSpec | None
    ) -> Any:
        is_small = method == "encode_quick" and not spec
        call = self._quick_handle if is_small else self._handle.call
        with suppress(RayActorError):
            return await _result(call.remote(self._key, spec, method, *args))
        async with _retry_lock:
            return await _result(self._handle.call.remote(self._key, self._spec, method, *args))


# One retry at a time, so that a text which kills tokenizers takes no other down with it.
_retry_lock = asyncio.Lock()


class RemoteTokenizers:
    """The tokenizers of one set of models, by the models' names."""

    def __init__(self, tokenizers: Mapping[str, RemoteTokenizer]) -> None:
        self._tokenizers = tokenizers

    async def encode(self, model: str, prompt: Prompt, constraint: Constraint | None) -> Encoded:
        return await self._tokenizers[model].encode(prompt, constraint)

    async def encode_inputs(self, model: str, inputs: Inputs) -> EncodedInputs:
        return await self._tokenizers[model].encode_inputs(inputs)

    async def tokenize(self, model: str, text: Text) -> list[int]:
        return cast(list[int], await self._tokenizers[model].call("tokenize", text))

    async def info(self, model: str) -> dict[str, Any]:
        return cast(dict[str, Any], await self._tokenizers[model].call("info"))

    async def vocabulary(self, model: str) -> Vocabulary:
        return await self._tokenizers[model].vocabulary()
