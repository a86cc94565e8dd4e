"""The commands that talk to a server."""

import asyncio
import json
import os
import pty
import re
import select
import signal
import subprocess

import pytest

from serve_app.types import Progress
from tests.support.cli import refusal, rows, run
from tests.support.local import Scripted, serving
from tests.support.models import spec_for
from tests.support.server import BIN, free_port, wait_for


class Model(Scripted):
    talking = False

    async def generate(self, *arguments, **options):
        if self.script[0] is not ...:
            async for progress in super().generate(*arguments, **options):
                yield progress
            return
        self.talking = self.script.pop(0)
        try:
            while True:
                yield Progress(self.tokenizer.encode(" more"))
                await asyncio.sleep(0.05)
        finally:
            self.talking = False

    async def status(self):
        place = {"id": "r1", "node": "0123456789", "device": "cuda", "gpu_ids": ["0", "1"]}
        load = {"running": 3, "waiting": 1, "kv_blocks_held": 5, "kv_blocks": 20}
        replicas = [place | load | {"runner": "paged"}]
        return {"state": "ready", "error": "bad\x1b[2J\nnews", "queued": 2, "replicas": replicas}


@pytest.fixture(scope="module")
def running_server(smollm, tmp_path_factory):
    keys = tmp_path_factory.mktemp("cli") / "keys"
    keys.write_text("sesame")
    spec = spec_for(smollm, name="small")
    with serving(spec, Model(spec), api_keys_file=str(keys)) as server:
        yield server


@pytest.fixture
def model(running_server, monkeypatch):
    monkeypatch.setenv("TOKENRAY_URL", f"127.0.0.1:{running_server.port}/v1/")
    monkeypatch.setenv("TOKENRAY_API_KEY", "sesame\r\n")
    return running_server.model


@pytest.mark.parametrize("command", [["chat", "a"], ["status"], ["bench"], ["bench", "--model=a"]])
def test_no_server_and_no_key(command, model):
    url = f"http://127.0.0.1:{free_port()}"
    assert url in refusal(*command, "--url", url)
    assert "is not an address" in refusal(*command, "--url", "ftp://127.0.0.1")
    assert "needs an API key" in refusal(*command, env={"TOKENRAY_API_KEY": None})
    assert "refused the API key" in refusal(*command, "--api-key", "wrong")


def test_chat_in_a_pipe(model):
    model.script = ["[red]One\x1b[2J\n\ttwo"]
    flags = "--system", "Be brief.", "--temperature", 0.5
    result = run("chat", "Sum up:", *flags, input=b"\xef\xbb\xbfa\r\nb\r\n")
    assert (result.stdout, result.stderr) == ("[red]One[2J\n\ttwo\n", "")
    assert re.search(r"Be brief.*user\nSum up:\n\na\nb<", model.prompt, re.S)
    assert model.jobs[-1].sampling.temperature == 0.5


def test_chat_that_fails(model):
    assert "nothing to ask" in refusal("chat", input=" ")
    assert "answered 404" in refusal("chat", "a", "--model", "absent")
    model.script = ["Half", RuntimeError()]
    assert "The server failed" in refusal("chat", "a")


def test_chat_on_a_terminal(model):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        [BIN / "tokenray", "chat"],
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        # Tests that run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def after(text, keys=""):
        seen = b""
        while not re.search(text.encode(), seen, re.S):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        os.write(ours, keys.encode())

    try:
        model.script = [..., "Second answer", "Third answer"]
        after("Chatting with small.*> ", "First question\n")
        after("more more")
        chat.send_signal(signal.SIGINT)
        wait_for(lambda: not model.talking)
        after("> ", "Second question\n")
        after("Second answer.*> ", "/clear\n")
        assert re.search("First question.* more more.*Second question", model.prompt, re.S)
        after("> ", "Third question\n")
        after("Third answer.*> ", "\x04")
        assert "Second" not in model.prompt
        assert chat.wait(60) == 0
    finally:
        chat.kill()


def test_status(model):
    assert rows(run("status")) == [
        ["small", "ready", "2", "r1", "01234567", "cuda (GPU 0,1)", "paged", "3", "1", "25%"],
        ["small: bad[2J news"],
    ]
    assert json.loads(run("status", "--json").stdout)["models"]["small"]["queued"] == 2


def test_bench(model):
    model.script, model.jobs = ["a b c"] * 7, []  # one to warm up, and two rounds of 1 + 2
    results = json.loads(run("bench", "--streams", "1, 2", "--new-tokens", 9, "--json").stdout)
    assert [result["streams"] for result in results] == [1, 2]
    assert all(result["tokens_per_s"] > 0 for result in results)
    assert [job.sampling.max_tokens for job in model.jobs[1:]] == [9] * 6
    model.script = ["a", RuntimeError()]
    assert "The server failed" in refusal("bench")
    assert "must be counts" in refusal("bench", "--streams", "0,x")
