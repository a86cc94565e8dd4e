"""The real routes, service and tokenizer without Ray, before a real engine or a scripted model."""

import asyncio
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import transformers
import uvicorn

from serve_app.assemble import load_engine
from serve_app.config import Config
from serve_app.engine.grammar import Grammar
from serve_app.errors import RequestError, SetupError
from serve_app.protocols.api import create_api
from serve_app.protocols.gate import Gate
from serve_app.protocols.jina import endpoints, wire
from serve_app.registry.listing import list_models
from serve_app.registry.models import Registry, State
from serve_app.registry.revision import make_revision
from serve_app.service import Service
from serve_app.text.encoder import Encoder
from serve_app.text.vocabulary import Vocabulary, grammar_tokenizer
from serve_app.types import Progress
from tests.support.revisions import ONE_MACHINE
from tests.support.server import Clients, free_port, wait_for


class LocalTokenizers:
    def __init__(self, *specs):
        self._encoders = {spec.card.name: Encoder(spec) for spec in specs}
        self._vocabularies = {
            name: Vocabulary(encoder.vocabulary_data()) for name, encoder in self._encoders.items()
        }

    async def encode(self, model, prompt, constraint):
        return self._encoders[model].encode(prompt, constraint)

    async def encode_inputs(self, model, inputs):
        return self._encoders[model].inputs.encode(inputs)

    async def tokenize(self, model, text):
        return self._encoders[model].tokenize(text)

    async def info(self, model):
        return self._encoders[model].info()

    async def vocabulary(self, model):
        return self._vocabularies[model]


class AlwaysReady:
    max_batch = 8

    async def status(self):
        return {"state": "ready", "error": None, "queued": 0, "replicas": []}

    async def wake(self):
        pass


class Scripted(AlwaysReady):
    """Answers with the texts in `script`, a token at a time. An exception there is raised.

    After an answer, `...` keeps the client waiting for its end.
    """

    def __init__(self, spec):
        self.spec, self.card, self.script, self.jobs = spec, spec.card, [], []
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(spec.tokenizer.folder())

    @property
    def prompt(self):
        return self.tokenizer.decode(self.jobs[-1].prompt)

    async def generate(self, job, again):
        self.jobs.append(job)
        text, ending = self.script.pop(0), None
        # Taken now, or a client that leaves early would hand it on to the next request.
        if self.script and not isinstance(self.script[0], str):
            ending = self.script.pop(0)
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            yield Progress([token])
        if ending is ...:
            await asyncio.Event().wait()
        if ending:
            raise ending
        yield Progress([self.tokenizer.eos_token_id], finish_reason="stop")


class LocalEngine(AlwaysReady):
    def __init__(self, spec):
        self.spec, self.card, self._engine = spec, spec.card, load_engine(spec)
        self._tokenizer = grammar_tokenizer(Encoder(spec).vocabulary_data(), spec.card.vocabulary)
        self.jobs = []

    async def generate(self, job, again):
        self.jobs.append(job)
        sequence = self._engine.add(job, job.grammar and Grammar(self._tokenizer, job))
        while not self._engine.idle:
            self._engine.step()
        yield sequence.report()


class LocalManager:
    """The real registry, with engines in this process. `slept` lists those that were let go."""

    is_on_loopback = True

    def __init__(self, config, models, folder):
        self._config = config
        self._models = {model.card.name: model for model in models}
        self._on_trial = {}
        self.slept = []
        self.service = Service(models, self._tokenizers(), self)
        served = {
            name: make_revision(model.spec.config, model.spec, ONE_MACHINE.room)
            for name, model in self._models.items()
        }
        state = State({name: revision.entry for name, revision in served.items()}, served)
        self._registry = Registry(state, config, ONE_MACHINE, Path(folder, "state.json"), self)

    async def describe(self):
        return [model | {"state": "ready"} for model in await list_models(self._registry.state)]

    async def put(self, entry, on_progress):
        revision = await _refusing(self._registry.put(entry, on_progress))
        return next(model for model in await self.describe() if model["name"] == revision.name)

    async def remove(self, name, files):
        await _refusing(self._registry.remove(name, files))

    async def sleep(self, name):
        self.slept.append(name)

    @asynccontextmanager
    async def trial(self, revision, predecessor):
        self._on_trial[revision.name] = LocalEngine(revision.spec)
        yield

    async def publish(self, state):
        known = self._models | self._on_trial
        self._models = {name: known[name] for name in state.served}
        self.service.update(list(self._models.values()), self._tokenizers())

    def _tokenizers(self):
        return LocalTokenizers(*(model.spec for model in self._models.values()))


async def _refusing(change):
    try:
        return await change
    except SetupError as error:
        raise RequestError(str(error)) from None


def _jina(gate, document, **metadata):
    """The last frame's bytes."""

    async def frames():
        request = wire.write({"endpoint": "/chat"}, document)
        return [frame async for frame in endpoints.stream_doc(gate, request, metadata)]

    with ThreadPoolExecutor(1) as thread:  # the test's own thread may have a loop already
        return thread.submit(asyncio.run, frames()).result()[-1].data


class RecordingGate(Gate):
    def __init__(self, service, config):
        self._endings, self._open = [], []
        super().__init__(service, config, lambda *ending: self._endings.append(ending))

    @contextmanager
    def request(self, request_id, *arguments):
        self._open.append(request_id)
        try:
            with super().request(request_id, *arguments) as context:
                yield context
        finally:
            self._open.remove(request_id)

    def take_finished(self):
        """The (record, status) of each request since the last call.

        It waits for those that are open, since a request ends after its client has the reply.
        """
        wait_for(lambda: not self._open)
        taken, self._endings = self._endings, []
        return taken


@contextmanager
def serving(spec, model, *others, **settings):
    """The clients have the gate's `take_finished`, and `jina`, to call stream_doc.

    `others` are the specs of more models, which get real engines.
    """
    config, clients = Config(models=[spec.config], **settings), Clients(free_port())
    clients.others = {other.card.name: LocalEngine(other) for other in others}
    folder = tempfile.TemporaryDirectory()
    clients.manager = LocalManager(config, [model, *clients.others.values()], folder.name)
    gate = RecordingGate(clients.manager.service, config)
    clients.take_finished = gate.take_finished
    api, clients.jina = create_api(gate), partial(_jina, gate)
    server = uvicorn.Server(uvicorn.Config(api, "127.0.0.1", clients.port, log_level="error"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        clients.model = model
        yield clients
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
        folder.cleanup()
