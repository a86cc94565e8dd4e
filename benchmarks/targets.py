"""The things that can be put under load."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from serve_app.catalog import describe
from serve_app.cli.bench import measure_server
from serve_app.cli.client import Client
from serve_app.config import ModelConfig
from serve_app.load import TEMPERATURE, TOP_P, Result, Workload, measure
from serve_app.types import Job, SamplingParams


def run(target: Callable[..., Coroutine[Any, Any, list[Result]]], *args: Any) -> list[Result]:
    return asyncio.run(target(*args))


async def engine(model: ModelConfig, workload: Workload) -> list[Result]:
    """The engine in this process: no Ray, no HTTP and no decoding."""
    from tokenizers import Tokenizer

    from serve_app.assemble import load_engine
    from serve_app.engine.loop import EngineLoop

    spec = describe(model)
    tokenizer = Tokenizer.from_file(str(spec.tokenizer.folder() / "tokenizer.json"))
    loop = EngineLoop(load_engine(spec))

    async def generate(prompt: str, length: int) -> AsyncIterator[int]:
        sampling = SamplingParams(length, temperature=TEMPERATURE, top_p=TOP_P, seed=hash(prompt))
        count = 0
        async for progress in loop.stream(Job(tokenizer.encode(prompt).ids, sampling)):
            if progress.tokens:
                count += len(progress.tokens)
                yield count

    return await measure(generate, workload, os.getpid())


async def server(model: ModelConfig, workload: Workload) -> list[Result]:
    """`tokenray serve`, over HTTP."""
    with serving(model) as (address, _, pid):
        return await measure_server(Client(address, None), model.name, workload, pid)


async def script(model: ModelConfig, workload: Workload) -> list[Result]:
    """The usual script: transformers' `generate`, in a thread for each request."""
    from concurrent.futures import ThreadPoolExecutor

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.source)
    network = AutoModelForCausalLM.from_pretrained(model.source, dtype=torch.float32)
    loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(max(workload.streams))

    class Streamer(asyncio.Queue[bool]):
        def put(self, _: Any) -> None:  # type: ignore[override]
            loop.call_soon_threadsafe(self.put_nowait, True)

        def end(self) -> None:
            pass

    async def generate(prompt: str, length: int) -> AsyncIterator[int]:
        streamer = Streamer()
        settings: Any = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
        lengths = {"max_new_tokens": length, "min_new_tokens": length}
        inputs = tokenizer(prompt, return_tensors="pt")
        done = threads.submit(network.generate, **inputs, **settings, **lengths, streamer=streamer)
        done.add_done_callback(lambda _: loop.call_soon_threadsafe(streamer.put_nowait, False))
        count = -1  # the prompt comes first
        while await streamer.get():
            if count := count + 1:
                yield count
        done.result()

    return await measure(generate, workload, os.getpid())


class Server(NamedTuple):
    address: str
    grpc_port: int  # open only if the config has gRPC
    pid: int


@contextmanager
def serving(*models: ModelConfig, config_file: str = "serve_config.yaml") -> Iterator[Server]:
    config = yaml.safe_load((Path(__file__).parent.parent / config_file).read_text())
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port, grpc_port = one.getsockname()[1], two.getsockname()[1]
    config["http_options"]["port"] = port
    config.setdefault("grpc_options", {})["port"] = grpc_port
    config["applications"][0]["args"]["models"] = [m.model_dump(exclude_unset=True) for m in models]
    with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryFile("w+") as log:
        yaml.safe_dump(config, file)
        command = [str(Path(sys.executable).with_name("tokenray")), "serve", file.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                if not any("is serving at" in line for line in process.stdout or ()):
                    log.seek(0)
                    raise RuntimeError(f"the server did not start:\n{log.read()}")
                yield Server(f"http://127.0.0.1:{port}", grpc_port, process.pid)
            finally:
                process.terminate()
                process.communicate()
