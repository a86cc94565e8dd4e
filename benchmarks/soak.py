"""Twice the server's capacity, with rude clients, kills and changes of models: `make soak`."""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice, pairwise, product
from typing import Any

import aiohttp
import grpc
import psutil

from benchmarks.soak_clients import Clients, Refused
from benchmarks.targets import Server, serving
from serve_app.config import ModelConfig
from serve_app.load import memory_mb

_REPLICAS = 2
_MAX_BATCH = 4
_MAX_QUEUE = 4
_KILL_EVERY_S = 30
_GUEST = "guest"  # a model that comes and goes
_WARM_UP_S = 45
_TIMEOUT_S = 120
_PROMPTS = ["Why is the sky blue?", "Describe a harbour at night.", "How is paper made?"]


class Soak:
    """One run against one server: its load, its kills, and the faults that it has found."""

    def __init__(
        self, server: Server, source: str, http: aiohttp.ClientSession, clients: Clients
    ) -> None:
        self._server = server
        self._source = source
        self._http = http
        self._clients = clients
        self._expected: dict[tuple[str, str], str] = {}
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []

    async def load(self, seconds: float) -> None:
        for name, prompt in product(self._clients.protocols, _PROMPTS):
            self._expected[name, prompt] = await self._clients.protocols[name](prompt)
        stop = asyncio.Event()
        capacity = _REPLICAS * _MAX_BATCH + _MAX_QUEUE
        clients = asyncio.gather(*(self._client(stop) for _ in range(2 * capacity)))
        await asyncio.sleep(_WARM_UP_S)  # the KV caches fill
        before = await asyncio.to_thread(memory_mb, self._server.pid)
        others = cycle(
            [self._kill_tokenizer, self._add_model, self._change_model, self._remove_model]
        )
        for disturb in islice(others, int(seconds // _KILL_EVERY_S)):
            psutil.Process(random.choice(await self._replicas())["pid"]).kill()
            self.outcomes["replicas killed"] += 1
            await asyncio.sleep(_KILL_EVERY_S / 2)
            await asyncio.gather(disturb(), asyncio.sleep(_KILL_EVERY_S / 2))
        stop.set()
        await clients
        await asyncio.sleep(2)
        after = await asyncio.to_thread(memory_mb, self._server.pid)
        self._expect(after <= 1.1 * before, f"Memory: {before} MB, then {after} MB")
        keys = "running", "waiting", "kv_blocks_held"
        held = [replica[key] for replica in await self._replicas() for key in keys]
        held.append((await self._status())["queued"])
        self._expect(not any(held), f"Sequences, blocks and places held at the end: {sum(held)}")

    async def pause_of_a_kill(self) -> None:
        started = time.perf_counter()
        prefill_s = (await self._arrivals(500, 1, kill=False))[0] - started
        pause_s = max(b - a for a, b in pairwise(await self._arrivals(500, 100, kill=True)))
        report = f"A kill paused a stream for {pause_s:.2f} s; its prompt takes {prefill_s:.2f} s"
        self._expect(pause_s <= prefill_s + 0.5, report)

    async def _kill_tokenizer(self) -> None:
        family = psutil.Process(self._server.pid).children(recursive=True)
        [tokenizer] = [process for process in family if ":tokenizer" in _title(process)]
        tokenizer.kill()
        self.outcomes["tokenizers killed"] += 1

    async def _add_model(self, max_context: int = 512) -> None:
        entry = {"source": self._source, "quantize": "int8", "threads": 1, "kv_cache_gb": 0.02}
        await self._change_models("PUT", json=entry | {"max_context": max_context})
        body = {"model": _GUEST, "prompt": "Once", "max_tokens": 4}
        async with self._http.post("/v1/completions", json=body) as reply:
            if reply.status != 200:
                self.faults.append(f"an added model answered {await reply.text()}")

    async def _change_model(self) -> None:
        await self._add_model(max_context=256)

    async def _remove_model(self) -> None:
        await self._change_models("DELETE")

    async def _change_models(self, method: str, **options: Any) -> None:
        async with self._http.request(method, f"/admin/models/{_GUEST}", **options) as reply:
            if not reply.ok:
                self.faults.append(f"{method} of a model: {await reply.text()}")
        self.outcomes["changes of models"] += 1

    async def _arrivals(self, prompt_tokens: int, length: int, kill: bool) -> list[float]:
        prompt = random.choices(range(1000, 20_000), k=prompt_tokens)
        times = []
        body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "stream": True}
        async with self._http.post("/v1/completions", json=body, raise_for_status=True) as reply:
            async for _ in reply.content.iter_any():
                times.append(time.perf_counter())
                if kill and len(times) == 1:
                    [busy] = [replica for replica in await self._replicas() if replica["running"]]
                    psutil.Process(busy["pid"]).kill()
        return times

    async def _client(self, stop: asyncio.Event) -> None:
        clients = self._clients
        rude = [clients.hang_up, clients.read_slowly, clients.bad_request]
        while not stop.is_set():
            [act] = random.choices([self._known_answer, clients.new_prompt, *rude], [5, 2, 1, 1, 1])
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    await act()
                self.outcomes[act.__name__.strip("_")] += 1
            except Refused:
                self.outcomes["refused"] += 1
                await asyncio.sleep(1)
            except Exception as error:
                self.faults.append(f"{act.__name__}: {error!r}")

    async def _known_answer(self) -> None:
        (name, prompt), expected = random.choice([*self._expected.items()])
        answer = await self._clients.protocols[name](prompt)
        assert answer == expected, (name, answer, expected)

    async def _status(self) -> Any:
        async with self._http.get("/status") as reply:
            return (await reply.json())["models"][self._source]

    async def _replicas(self) -> Any:
        async with asyncio.timeout(_TIMEOUT_S):
            while len(replicas := (await self._status())["replicas"]) < _REPLICAS:  # noqa: ASYNC110
                await asyncio.sleep(0.5)
        return replicas

    def _expect(self, holds: bool, report: str) -> None:
        print(report, flush=True)
        if not holds:
            self.faults.append(report)


def _title(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()[:1])
    return ""


async def _run(server: Server, source: str, seconds: float) -> Soak:
    http = aiohttp.ClientSession(server.address, connector=aiohttp.TCPConnector(force_close=True))
    async with http, grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        soak = Soak(server, source, http, Clients(http, channel))
        await soak.load(seconds)
        await soak.pause_of_a_kill()
    return soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=int, default=10, help="an even number")
    args = parser.parse_args()
    model = ModelConfig(
        source=args.model,
        quantize="int8",
        threads=1,
        kv_cache_gb=0.05,
        max_batch=_MAX_BATCH,
        max_queue=_MAX_QUEUE,
        autoscaling={"min_replicas": _REPLICAS},
    )
    with serving(model, config_file="examples/jina.yaml") as server:
        soak = asyncio.run(_run(server, args.model, 60 * args.minutes))
    print(*(f"{count} {outcome}" for outcome, count in soak.outcomes.most_common()), sep=", ")
    print(f"{len(soak.faults)} faults", *soak.faults[:20], sep="\n")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
