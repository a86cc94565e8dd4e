"""The models that are served now, and the ways to change them."""

import asyncio
import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from serve_app.config import ModelConfig
from serve_app.errors import ForbiddenError, RequestError, UnknownModelError
from serve_app.routing.failover import Failover, Replicas
from serve_app.service.tool_formats import ToolFormatNames
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import (
    Constraint,
    Encoded,
    EncodedInputs,
    Inputs,
    ModelCard,
    ModelTask,
    Prompt,
    RequestRecord,
    Text,
)
from serve_app.weights.files import ModelFiles
from serve_app.weights.transfers import OnProgress


class Tokenizers(Protocol):
    """The tokenizers of all models, wherever they run."""

    async def encode(
        self, model: str, prompt: Prompt, constraint: Constraint | None
    ) -> Encoded: ...

    async def encode_inputs(self, model: str, inputs: Inputs) -> EncodedInputs: ...

    async def tokenize(self, model: str, text: Text) -> list[int]: ...

    async def info(self, model: str) -> dict[str, Any]: ...

    async def vocabulary(self, model: str) -> Vocabulary: ...


class Spec(Protocol):
    """The part of a `ModelSpec` that the protocols may read. The rest is the engine's."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def files(self) -> ModelFiles: ...

    @property
    def config_json(self) -> Mapping[str, Any]: ...

    @property
    def adapters(self) -> Mapping[str, ModelFiles]: ...


class Model(Replicas, Protocol):
    """A model's replicas, and what they were made from."""

    @property
    def spec(self) -> Spec: ...

    async def wake(self) -> None:
        """Return once it has a replica that is ready."""
        ...


class Manager(Protocol):
    """What changes the set of models. When a change returns, the service has been updated."""

    is_on_loopback: bool  # whether the server listens nowhere else

    async def describe(self) -> list[dict[str, Any]]: ...

    async def put(self, entry: Mapping[str, Any], on_progress: OnProgress) -> dict[str, Any]: ...

    async def remove(self, name: str, files: bool) -> None: ...

    async def reload(self) -> dict[str, Any]: ...

    async def sleep(self, name: str) -> None: ...


class ServedModels:
    """The models by name.

    A request gets a copy, which keeps the models that it began with. So a prompt is never encoded
    for one version of a model and computed by the next.
    """

    def __init__(
        self, models: Sequence[Model], tokenizers: Tokenizers, manager: Manager | None = None
    ) -> None:
        self._manager = manager
        self._original = self
        self._record = RequestRecord("")
        self._failovers: dict[str, Failover] = {}
        self.allowed: frozenset[str] | None = None  # the names that a request's key may use
        self.update(models, tokenizers)

    def update(self, models: Sequence[Model], tokenizers: Tokenizers) -> None:
        """It replaces attributes and changes none, since the requests' copies share them."""
        kept = {failover.replicas: failover for failover in self._failovers.values()}
        self._models = {model.card.name: model for model in models}
        self._failovers = {model.card.name: kept.get(model) or Failover(model) for model in models}
        self._tool_formats = ToolFormatNames()
        self.tokenizers = tokenizers
        self.cards = {
            name: replace(model.card, name=name)
            for model in models
            for name in (model.card.name, *model.card.adapters)
        }
        self.allow_only(self.allowed)

    def allow_only(self, names: frozenset[str] | None) -> None:
        """For a request's copy: other models are not listed, and are refused."""
        self.allowed = names
        if names is not None:
            self.cards = {name: card for name, card in self.cards.items() if name in names}

    def for_request(self, record: RequestRecord) -> Self:
        """The service as it is now, with all that it does counted to `record`."""
        bound = copy.copy(self)
        bound._record = record
        return bound

    @property
    def manager(self) -> Manager:
        if self._manager is None:
            raise ForbiddenError("This server's models cannot be changed.")
        return self._manager

    def card(self, name: str | None, task: ModelTask | None = "generate") -> ModelCard:
        """The named model, which must have `task`. With no name, the first that has it."""
        if name and name not in self.cards:
            served = ", ".join(self.cards) or "none"
            if self.allowed is not None and name not in self.allowed:
                problem = f"This API key may not use the model {name[:200]!r}. It has: {served}."
                raise ForbiddenError(problem, "model")
            problem = f"The model {name[:200]!r} does not exist. This server has: {served}."
            raise UnknownModelError(problem, "model")
        able = {card.name: card for card in self.cards.values() if task in (None, card.task)}
        if card := able.get(name or next(iter(able), "")):
            return card
        problem = f"This server has no model that can {task or 'answer'}."
        if able:
            problem = f"These can {task}: {', '.join(able)}."
        if name:
            problem = f"The model {name!r} can only {self.cards[name].task}. {problem}"
        raise RequestError(problem, "model")

    def spec(self, name: str) -> Spec:
        """For an adapter, that of its model."""
        return self._models[self.card(name, task=None).base].spec

    async def status(self) -> dict[str, Any]:
        listed = {name: model for name, model in self._models.items() if name in self.cards}
        reports = await asyncio.gather(*(model.status() for model in listed.values()))
        models = dict(zip(listed, reports, strict=True))
        # A tokenizer that could not be loaded would log an error each time it was asked.
        working = [name for name, report in models.items() if report["state"] != "failed"]
        formats = await self._tool_formats.names(self.tokenizers.info, working)
        for name, report in models.items():
            report |= {"task": self.cards[name].task, "tool_format": formats.get(name)}
        return {"models": models}

    async def wake(self, name: str) -> None:
        """Return once the model has a replica that is ready."""
        await self._models[self.card(name, task=None).base].wake()

    async def sleep(self, name: str) -> None:
        """Let the model's replicas go, if it is idle and has `min_replicas: 0`."""
        await self.manager.sleep(self.card(name, task=None).base)

    async def add_model(
        self, entry: Mapping[str, Any], on_progress: OnProgress = lambda done, total: None
    ) -> dict[str, Any]:
        """Check an entry of `models`, download it and serve it, in place of any of its name."""
        added = await self.manager.put(entry, on_progress)
        self._catch_up()
        return added

    async def remove_model(self, name: str, files: bool = False) -> None:
        """With `files`, its downloads and packed weights are deleted too."""
        await self.manager.remove(name, files)
        self._catch_up()

    def _catch_up(self) -> None:
        """A request sees its own change."""
        self.update(list(self._original._models.values()), self._original.tokenizers)
