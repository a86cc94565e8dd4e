"""What the server costs around its engine: `python -m benchmarks.front_end [CHECKOUT ...]`.

Each checkout serves a model that only waits. Ratios are to the first. It needs Linux.
"""

import argparse
import asyncio
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import uvloop
import yaml
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROLES = ("proxy", "ingress", "tokenizer", "replica")
_TITLES = ("ProxyActor", ":ingress", ":tokenizer", ":model-")  # of their processes
_WIDTH = 32
_VOCABULARY = 49152
_SHORT_TOKENS = 8
_numbers = itertools.count()  # no two prompts are the same, so that no cache helps


class Server(NamedTuple):
    port: int
    process: psutil.Process
    engine_thread_file: Path

    def cpu_s(self) -> dict[str, float]:
        """By role, without the engine's thread."""
        engine_thread = int(self.engine_thread_file.read_text())
        seconds = dict.fromkeys(_ROLES, 0.0)
        for process in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                command = "".join(process.cmdline()[:1])
                for role, title in zip(_ROLES, _TITLES, strict=True):
                    if title in command:
                        engine = [t for t in process.threads() if t.id == engine_thread]
                        seconds[role] += sum(process.cpu_times()[:2])
                        seconds[role] -= sum(t.user_time + t.system_time for t in engine)
        return seconds


def write_model(folder: Path) -> None:
    """A Llama of one small layer, with a real tokenizer and chat template."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(_TOKENIZER, name), folder / name)
    config = json.loads(Path(hf_hub_download(_TOKENIZER, "config.json")).read_text())
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], _WIDTH)
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    (folder / "config.json").write_text(json.dumps(config))
    linears = [f"self_attn.{x}_proj" for x in "qkvo"]
    linears += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (_VOCABULARY, _WIDTH)}
    shapes |= {f"layers.0.{name}": (_WIDTH, _WIDTH) for name in linears}
    shapes |= dict.fromkeys(norms, (_WIDTH,))
    weights = {f"model.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")


@contextmanager
def serving(checkout: Path, streams: int) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as spare:
        folder = Path(name)
        port = spare.getsockname()[1]
        spare.close()
        write_model(folder)
        shutil.copy(Path(__file__).with_name("waiting_runner.py"), folder)
        model = {"source": name, "name": "m", "runner": "waiting_runner:WaitingRunner", "gpu": 0}
        sizes = {"threads": 1, "max_batch": streams, "kv_cache_gb": 0.5, "speculate": False}
        config = yaml.safe_load((checkout / "serve_config.yaml").read_text())
        config["http_options"]["port"] = port
        config["applications"][0]["args"]["models"] = [model | sizes]
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        environment = os.environ | {
            "PYTHONPATH": f"{checkout}:{folder}",
            "XDG_STATE_HOME": name,
            "ENGINE_THREAD_FILE": str(folder / "thread"),
        }
        command = [str(Path(sys.executable).with_name("tokenray")), "serve", f"{name}/config.yaml"]
        with (folder / "log").open("w") as log:
            process = psutil.Popen(
                command, cwd=checkout, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            while "is serving at" not in (folder / "log").read_text():
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.5)
            yield Server(port, process, folder / "thread")
        finally:
            process.terminate()
            process.wait()


async def chat(port: int, rounds: int, tokens: int) -> list[float]:
    """Stream answers on one connection, and return when each chunk of the last arrived.

    An HTTP library would take more of the cores than the server does.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        for _ in range(rounds):
            question = {"role": "user", "content": f"{next(_numbers)}. Why is the sky blue?"}
            settings = {"max_tokens": tokens, "temperature": 0, "stream": True}
            body = json.dumps({"model": "m", "messages": [question], **settings})
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: b\r\nContent-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())
            reply = bytearray()
            arrivals = []
            while not reply.endswith(b"\r\n0\r\n\r\n"):
                part = await reader.read(1 << 16)
                reply += part
                arrivals.append(time.perf_counter())
                if not (part and reply.startswith(b"HTTP/1.1 200")):
                    raise RuntimeError(f"a request failed: {reply[-500:]!r}")
            if b'"completion_tokens":%d,' % tokens not in reply:
                raise RuntimeError(f"an answer was cut: {reply[-500:]!r}")
    return arrivals


def run(
    server: Server, clients: int, rounds: int, tokens: int
) -> tuple[dict[str, float], list[list[float]]]:
    """The CPU seconds that it took, and each client's times of arrival."""

    async def all_clients() -> list[list[float]]:
        return await asyncio.gather(*(chat(server.port, rounds, tokens) for _ in range(clients)))

    before = server.cpu_s()
    arrivals = uvloop.run(all_clients())
    taken = {role: seconds - before[role] for role, seconds in server.cpu_s().items()}
    return taken, arrivals


def measure(server: Server, requests: int, streams: int, tokens: int) -> dict[str, float]:
    figures = {}
    run(server, 16, 2, _SHORT_TOKENS)  # warm-up
    for clients in (1, 16):
        rounds = requests // clients
        cpu_s, _ = run(server, clients, rounds, _SHORT_TOKENS)
        for role, seconds in [("all", sum(cpu_s.values())), *cpu_s.items()]:
            milliseconds = 1000 * seconds / (clients * rounds)
            figures[f"CPU ms a request, {clients} at once: {role}"] = milliseconds
    start = time.perf_counter()
    cpu_s, arrivals = run(server, streams, 1, tokens)
    pauses = np.concatenate([np.diff(times) for times in arrivals])
    began = np.concatenate([times[:-1] for times in arrivals])
    all_stream = began > max(times[0] for times in arrivals)
    many = {
        "tokens/s": streams * tokens / (time.perf_counter() - start),
        "median pause ms": 1000 * float(np.median(pauses)),
        "longest pause while they arrive, ms": 1000 * pauses[~all_stream].max(),
        "longest pause after that, ms": 1000 * pauses[all_stream].max(),
        **{f"CPU µs a token: {role}": 1e6 * cpu_s[role] / (streams * tokens) for role in _ROLES},
    }
    return figures | {f"{streams} streams, {name}": value for name, value in many.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[1]])
    parser.add_argument("--requests", type=int, default=480, help="short chats, in each run")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1500, help="of each of those streams")
    args = parser.parse_args()
    results = []
    for checkout in args.checkouts:
        with serving(checkout.resolve(), args.streams) as server:
            results.append(measure(server, args.requests, args.streams, args.tokens))
    print(f"||{'|'.join(map(str, args.checkouts))}|ratio|\n{'|---' * (len(results) + 2)}|")
    for name, first in results[0].items():
        cells = "|".join(f"{result[name]:.1f}" for result in results)
        print(f"|{name}|{cells}|{f'{results[-1][name] / first:.2f}' if first else ''}|")


if __name__ == "__main__":
    main()
