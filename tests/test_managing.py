"""Models come and go on a real Ray, with two ingresses and one logical GPU.

The tests share one server, and each leaves it for the next.
"""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml

from tests.support.cli import refusal, rows, run
from tests.support.models import adapt, greedy_reference, llama_style_tokenizer, tiny_model
from tests.support.server import running, wait_for, write_config
from tests.support.spelling import token_bytes

pytestmark = pytest.mark.slow

PROMPT = "a is a"
SMALL = {"threads": 1, "gpu": 0}
ASLEEP = {"autoscaling": {"min_replicas": 0}}
ROOM_FOR_THREE_GIB = 1.6  # a tiny model counts as the 0.5 GiB of its process


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def answers(folder):
    """Saves two models and an adapter. For each, what transformers and PEFT make of PROMPT."""
    tokenizer = llama_style_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2**16}
    models = {
        "one": tiny_model(folder / "one", **sizes),
        "two": tiny_model(folder / "two", num_hidden_layers=3, **sizes),
    }
    for name in models:
        tokenizer.save_pretrained(folder / name)
        (folder / name / "chat_template.jinja").write_text("{{ messages[0].content }}")
    models["tuned"] = adapt(models["two"], folder / "tuned", r=4, lora_alpha=64)
    shutil.copytree(folder / "one", folder / "broken")
    (folder / "broken/model.safetensors").write_bytes(b"cut short")
    prompt = tokenizer.encode(PROMPT, add_special_tokens=False)
    tokens = {name: greedy_reference(model, prompt, 6) for name, model in models.items()}
    spelled = {name: tuple(map(bytes, token_bytes(tokenizer, ids))) for name, ids in tokens.items()}
    assert len(set(spelled.values())) == 3
    return spelled


@pytest.fixture(scope="module")
def server(folder, answers, faults):
    steady = {"source": str(folder / "one"), "name": "steady"}
    config = write_config(
        folder,
        [steady | SMALL | {"runner": "tests.support.faulty:Braked"}],
        model_folders=[str(folder)],
        memory_gb=ROOM_FOR_THREE_GIB,
        state_file=str(folder / "state.json"),
    )
    content = yaml.safe_load(config.read_text())
    two = {"name": "ingress", "autoscaling_config": {"min_replicas": 2, "max_replicas": 2}}
    content["applications"][0]["deployments"] = [two]
    config.write_text(yaml.safe_dump(content))
    gpu = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "0"}
    with running(config, **gpu, **faults.environment) as server:
        wait_for(lambda: "is serving at" in server.log or server.process.poll() is not None, 300)
        assert "is serving at" in server.log, server.log
        server.config = config
        server.tokenray = lambda *arguments: run(*arguments, "--url", server.url)
        yield server


def answer(server, model):
    """The bytes of each token."""
    reply = server.client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": PROMPT}],
        max_tokens=6,
        temperature=0,
        logprobs=True,
        extra_body={"ignore_eos": True},
    )
    return tuple(bytes(token.bytes) for token in reply.choices[0].logprobs.content)


def replica_ids(server, model):
    return [replica["id"] for replica in server.status(model)["replicas"]]


def processes(server, deployment):
    found = []
    for process in server.process.children(recursive=True):
        with suppress(psutil.Error):
            if f":{deployment}" in "".join(process.cmdline()):
                found.append(process)
    return found


def names_at_both_ingresses(server):
    """The proxy picks one at random."""
    lists = [server.get("/v1/models").json()["data"] for _ in range(12)]
    [names] = {tuple(model["id"] for model in models) for models in lists}
    return names


@contextmanager
def undisturbed(server, faults):
    """`steady` streams all the while, and /health is probed."""
    done = threading.Event()

    def probe():
        statuses = set()
        while not done.wait(0.2):
            statuses.add(server.get("/health").status_code)
        return statuses

    before = replica_ids(server, "steady"), processes(server, "ingress")
    with ThreadPoolExecutor(1) as pool:
        with faults.brake("steady"):
            stream = server.client.completions.create(
                model="steady",
                prompt="a",
                max_tokens=3000,
                stream=True,
                extra_body={"ignore_eos": True},
            )
            probes = pool.submit(probe)
            try:
                yield
            finally:
                done.set()
            assert server.status("steady")["replicas"][0]["running"] == 1
        assert list(stream)[-1].usage.completion_tokens == 3000
    assert probes.result() == {200}
    assert (replica_ids(server, "steady"), processes(server, "ingress")) == before


def test_a_model_is_added_changed_adapted_and_removed_while_another_streams(
    server, folder, answers, faults
):
    add = "add", "--name", "m", "--set", "threads=1", "--set", "gpu=0"
    with undisturbed(server, faults):
        assert server.tokenray(*add, folder / "one").stdout == "m is ready, on cpu\n"
        assert names_at_both_ingresses(server) == ("steady", "m")
        assert answer(server, "m") == answers["one"]

        with ThreadPoolExecutor(1) as pool:
            change = pool.submit(server.put_model, "m", source=str(folder / "two"), **SMALL)
            meanwhile = set()
            while not change.done():
                meanwhile.add(answer(server, "m"))
        assert change.result().ok
        assert meanwhile - {answers["two"]} == {answers["one"]}
        assert answer(server, "m") == answers["two"]

        replicas = replica_ids(server, "m")
        server.tokenray("add", folder / "tuned", "--name", "tuned", "--adapter-of", "m")
        assert [answer(server, name) for name in ("tuned", "m")] == [
            answers["tuned"],
            answers["two"],
        ]
        assert "model.safetensors is damaged" in refusal(
            *add, folder / "broken", "--url", server.url
        )
        assert answer(server, "tuned") == answers["tuned"]
        assert replica_ids(server, "m") == replicas
        assert [row[0] for row in rows(server.tokenray("list"))] == ["steady", "m", "tuned"]

        assert server.tokenray("remove", "m", "--files").exit_code == 0
        assert names_at_both_ingresses(server) == ("steady",)
        wait_for(lambda: not processes(server, "model-m"), 60)
    assert (folder / "two/model.safetensors").exists()


def take_turns(server, answers, names):
    """Each is asked twice, all at once. Returns the most replicas that there were at a time."""
    most = 0
    with ThreadPoolExecutor(2 * len(names)) as pool:
        replies = [pool.submit(answer, server, name) for name in names * 2]
        while not all(reply.done() for reply in replies):
            most = max(most, len(processes(server, "model-turn")))
            threading.Event().wait(0.2)
    assert [reply.result() for reply in replies] == [answers["one"]] * len(replies)
    return most


def set_models(server, models):
    content = yaml.safe_load(server.config.read_text())
    content["applications"][0]["args"]["models"] = models(
        content["applications"][0]["args"]["models"]
    )
    server.config.write_text(yaml.safe_dump(content))
    return server.tokenray("reload").stdout.splitlines()


def test_five_models_take_turns_in_memory_for_two(server, folder, answers):
    names = [f"turn{number}" for number in range(5)]
    sleepers = [{"source": str(folder / "one"), "name": name} | SMALL | ASLEEP for name in names]
    replicas = replica_ids(server, "steady")
    assert set_models(server, lambda old: old + sleepers) == [f"{name} is added" for name in names]
    assert take_turns(server, answers, names) == 2
    assert replica_ids(server, "steady") == replicas


def test_five_models_take_turns_on_a_gpu_for_two(server, folder, answers):
    names = [f"turn-gpu{number}" for number in range(5)]
    half = {"source": str(folder / "one"), "threads": 1, "gpu": 0.5, "device": "cpu"} | ASLEEP
    assert "steady is removed" in set_models(server, lambda _: [half | {"name": names[0]}])
    for name in names[1:]:
        assert server.put_model(name, **half).json()["state"] == "asleep"
    wait_for(lambda: not processes(server, "model-"), 60)  # now there is memory for three
    assert take_turns(server, answers, names) == 2


def test_the_models_outlive_the_manager_and_the_ingresses(server, folder, answers):
    names = names_at_both_ingresses(server)
    replicas = {name: replica_ids(server, name) for name in names}
    for process in processes(server, "manager") + processes(server, "ingress"):
        process.kill()

    def is_back():
        return server.get("/admin/models").ok

    wait_for(is_back, 120)
    assert names_at_both_ingresses(server) == names
    assert {name: replica_ids(server, name) for name in names} == replicas
    assert answer(server, next(name for name in names if not replicas[name])) == answers["one"]
    stored = json.loads((folder / "state.json").read_text())
    assert [model["entry"]["name"] for model in stored["models"]] == list(names[1:])
