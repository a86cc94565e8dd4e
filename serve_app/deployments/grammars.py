"""Compiling grammars in a model replica."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLTokenizer

from serve_app.deployments.tokenizer import RemoteTokenizer
from serve_app.engine.grammar import Grammar
from serve_app.text.grammars import STACK_BYTES
from serve_app.text.vocabulary import grammar_tokenizer
from serve_app.types import Job, ModelCard


class GrammarCompiler:
    """A replica's threads for compiling grammars, so that the engine's thread never waits."""

    def __init__(self, card: ModelCard, remote: RemoteTokenizer) -> None:
        self._card = card
        self._remote = remote
        self._tokenizer: LLTokenizer | None = None  # made when the first grammar comes
        self._tokenizer_lock = asyncio.Lock()
        threading.stack_size(STACK_BYTES)
        self._executor = ThreadPoolExecutor(2)

    async def compile(self, job: Job) -> Grammar:
        async with self._tokenizer_lock:
            if self._tokenizer is None:
                data = await self._remote.vocabulary_data()
                self._tokenizer = await asyncio.to_thread(
                    grammar_tokenizer, data, self._card.vocabulary
                )
        return await asyncio.wrap_future(self._executor.submit(Grammar, self._tokenizer, job))
