"""`tokenray serve` with two teams' keys, watched by a real Prometheus."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from datetime import date

import pytest
import requests

from serve_app.accounts.usage import UsageStore
from tests.launcher.test_serving import launched, wait_until_serving
from tests.support.models import llama_style_tokenizer, tiny_model
from tests.support.server import BIN, ROOT, free_port, wait_for, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("prometheus") or os.environ.get("CI")), reason="needs Prometheus"
    ),
]

MANY = {"prompt": "Once upon a time", "n": 4, "max_tokens": 150, "seed": 1, "ignore_eos": True}


def test_teams_share_a_model_and_all_is_accounted_for(tmp_path, faults):
    tiny_model(tmp_path, vocab_size=len(llama_style_tokenizer()), max_position_embeddings=512)
    llama_style_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "keys.txt").write_text("a name=team-a\nb name=team-b rpm=600\nwatcher\n")
    model = {"source": str(tmp_path), "name": "m", "max_batch": 4, "threads": 1}
    model["runner"] = "tests.support.faulty:Braked"
    config = write_config(tmp_path, [model], api_keys_file="keys.txt", state_file="state.json")
    with launched(BIN, tmp_path, config, PYTHONPATH=str(ROOT), **faults.environment) as server:
        wait_until_serving(server)
        assert server.get("/metrics").status_code == 401
        with prometheus(tmp_path / "monitoring", server.port) as query:
            wait_for(lambda: query("ray_tokenray_replicas == 1"), 120)
            check_that_a_full_replica_gives_way(server, faults)
            check_that_every_panel_has_data(server, query)
        reply = ask(server, "b", prompt="the last", max_tokens=3)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) == 0
    log = (tmp_path / f"tokenray/serve-{server.port}.log").read_text()
    lines = [json.loads(line) for line in re.findall(r"request (\{.*\})", log)]
    answered = [line for line in lines if line["model"]]
    assert all(line["replica"] and line["prefill_s"] < line["total_s"] for line in answered)
    usage = UsageStore(f"{tmp_path}/state.json.usage").totals(date.min, date.max)
    assert [(row["name"], row["completion_tokens"]) for row in usage] == [
        ("team-a", 2 * 4 * 150),
        ("team-b", server.tokens_of_b + reply.usage.completion_tokens),
    ]


def ask(server, key, **settings):
    extra = {"ignore_eos": settings.pop("ignore_eos", True)}
    client = server.client.with_options(api_key=key)
    return client.completions.create(model="m", extra_body=extra, **settings)


def check_that_a_full_replica_gives_way(server, faults):
    undisturbed = [choice.text for choice in ask(server, "a", **MANY).choices]
    with faults.brake("m"):
        stream = ask(server, "a", stream=True, **MANY)
        wait_for(lambda: running(server) == 4)
        server.tokens_of_b = ask(server, "b", prompt="me too", max_tokens=2).usage.completion_tokens
        assert running(server) >= 3  # so none of the four had to end for it
    texts = [""] * 4
    for chunk in stream:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == undisturbed


def running(server):
    status = requests.get(f"{server.url}/status", headers={"x-api-key": "watcher"}, timeout=60)
    return sum(replica["running"] for replica in status.json()["models"]["m"]["replicas"])


def check_that_every_panel_has_data(server, query):
    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
    empty = [
        target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m")
        for panel in panels
        for target in panel["targets"]
    ]

    def all_have_data():
        server.tokens_of_b += ask(server, "b", prompt="a", max_tokens=9).usage.completion_tokens
        empty[:] = [it for it in empty if {"NaN"} >= set(query(it))]
        return not empty

    with suppress(TimeoutError):
        wait_for(all_have_data, 30)
    assert not empty
    assert query("count(ALERTS{alertstate='firing'}) or vector(0)") == ["0"]


@contextmanager
def prometheus(folder, server_port):
    """By the manual's recipe, but on other ports and with quicker scrapes. Yields a query."""
    shutil.copytree(ROOT / "monitoring", folder)
    config = folder / "prometheus.yaml"
    text = config.read_text().replace(":8000", f":{server_port}")
    config.write_text(text.replace("scrape_interval: 10s", "scrape_interval: 2s"))
    port = free_port()
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)[1]
    *preparation, command = recipe.replace("\\\n", "").replace(":9090", f":{port}").splitlines()
    environment = os.environ | {"TOKENRAY_API_KEY": "watcher"}
    subprocess.run(
        "\n".join(preparation), shell=True, cwd=folder.parent, env=environment, check=True
    )

    def query(expression):
        with suppress(requests.ConnectionError, requests.JSONDecodeError):  # it is starting
            url = f"http://127.0.0.1:{port}/api/v1/query"
            results = requests.get(url, {"query": expression}, timeout=60).json()["data"]["result"]
            return [result["value"][1] for result in results]
        return []

    with subprocess.Popen(shlex.split(command), cwd=folder.parent) as process:
        try:
            yield query
        finally:
            process.kill()
