"""Many models behind one address, on a real Ray with two logical GPUs."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.models import SMOLLM, llama_style_tokenizer, tiny_model
from tests.support.server import SERVE_RUN, running, wait_for, write_config
from tests.support.spelling import token_bytes
from tests.support.vision import (
    data_url,
    encoded,
    picture,
    tiny_vision_model,
    vision_reference,
)

ASLEEP = {"autoscaling": {"min_replicas": 0}}
QUICK = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 2, "downscale_delay_s": 3}
QUEUE_S = 45

pytestmark = pytest.mark.slow  # all of them, so that this server starts only once


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


@pytest.fixture(scope="module")
def llava(folder):
    return tiny_vision_model(folder / "llava", "llava")


@pytest.fixture(scope="module")
def server(smollm, llava, faults, folder):
    tiny_model(folder / "mute")
    llama_style_tokenizer().save_pretrained(shutil.copytree(folder / "mute", folder / "tiny"))
    shutil.copytree(folder / "tiny", folder / "broken")
    (folder / "broken/model.safetensors").write_bytes(b"cut short")
    small = {"source": str(folder / "tiny"), "threads": 1}
    quarter = {"gpu": 0.25, "device": "cpu", "autoscaling": {"min_replicas": 4, "max_replicas": 4}}
    elastic = {"source": SMOLLM, "threads": 1, "max_batch": 2, "autoscaling": QUICK}
    models = [
        elastic | {"name": "elastic", "runner": "tests.support.faulty:Braked"},
        {"source": str(folder / "llava"), "name": "llava", "threads": 1},
        small | {"name": "shallow"},
        small | quarter | {"name": "quarters"},
        small | ASLEEP | {"name": "slow", "runner": "tests.support.faulty:NeverLoads"},
        {"source": str(folder / "broken"), "name": "broken"} | ASLEEP,
        {"source": str(folder / "mute"), "name": "mute"} | ASLEEP,
    ]
    runners = {"shallow": "examples.custom_runner:ShallowRunner"}
    config = write_config(folder, models, runners=runners, limits={"queue_s": QUEUE_S})
    content = yaml.safe_load(config.read_text())
    misspelt = {
        "name": "typo",
        "route_prefix": "/typo",
        "args": {"models": [small | {"thread": 1}]},
    }
    content["applications"].append(content["applications"][0] | misspelt)
    config.write_text(yaml.safe_dump(content))
    gpus = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "5,7"}
    with running(config, SERVE_RUN, **gpus, **faults.environment) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module", autouse=True)
def hopeless(server):
    """Replies from the models that never come up. The other tests run while these wait."""
    with ThreadPoolExecutor(3) as pool:
        yield {
            name: pool.submit(server.post, "/v1/completions", {"model": name, "prompt": [1]})
            for name in ("slow", "broken", "mute")
        }


def test_four_quarters_land_on_one_of_two_logical_gpus(server):
    wait_for(lambda: len(server.status("quarters")["replicas"]) == 4, 120)
    seen = [(r["device"], r["gpu_ids"]) for r in server.status("quarters")["replicas"]]
    assert seen in ([("cpu", ["5"])] * 4, [("cpu", ["7"])] * 4)


def test_bare_serve_run_logs_the_line_that_the_launcher_would_show(server):
    wait_for(lambda: "tokenray: args.models[0]: unknown key 'thread'" in server.log, 120)


def test_the_ingress_loads_neither_torch_nor_the_kernels(server):
    """Only here, since all that the launcher forks share its copy of the kernels' compiler."""
    assert not [
        name for name in server.ingress_libraries() if "torch" in name or "llvmlite" in name
    ]


def test_a_replica_imports_a_registered_runner(server):
    assert [replica["runner"] for replica in server.status("shallow")["replicas"]] == ["shallow"]
    assert server.post("/v1/completions", {"model": "shallow", "prompt": "a", "max_tokens": 2}).ok


def test_an_image_travels_from_the_tokenizer_to_a_replica(server, llava):
    length, tokens = vision_reference(*llava, [picture(0)], 12)
    image = {"type": "image_url", "image_url": {"url": data_url(encoded(picture(0)))}}
    reply = server.client.chat.completions.create(
        model="llava",
        messages=[{"role": "user", "content": [image, {"type": "text", "text": "is"}]}],
        temperature=0,
        max_tokens=12,
        logprobs=True,
        extra_body={"ignore_eos": True},
    )
    spelled = [entry.bytes for entry in reply.choices[0].logprobs.content]
    assert spelled == token_bytes(llava[1].tokenizer, tokens)
    assert reply.usage.prompt_tokens == length


def complete(server, max_tokens, **more):
    return server.client.completions.create(
        model="elastic", prompt="1, 2,", temperature=0, max_tokens=max_tokens, **more
    )


def burst(server):
    """Eight clients, until two replicas have both done work."""
    enough = threading.Event()

    def client():
        texts = set()
        while not enough.is_set():
            texts.add(complete(server, 8).choices[0].text)
        return texts

    def working():
        return sum(r["generated_tokens"] > 0 for r in server.status("elastic")["replicas"])

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            wait_for(lambda: working() == 2, 120)
        finally:
            enough.set()
    [text] = set().union(*(client.result() for client in clients))
    assert text.startswith(" 3, 4,")


def test_bursts_take_a_model_from_none_to_two_replicas_and_back(server, faults):
    def replicas():
        return server.status("elastic")["replicas"]

    assert server.status("elastic")["state"] == "asleep"
    burst(server)
    wait_for(lambda: server.status("elastic")["state"] == "asleep", 60)

    burst(server)
    # One on each replica: few enough for one, so the other is stopped under its stream.
    endless = {"stream": True, "extra_body": {"ignore_eos": True}}
    with faults.brake("elastic"):
        streams = [complete(server, 8000, **endless) for _ in range(2)]
        assert [replica["running"] for replica in replicas()] == [1, 1]
        wait_for(lambda: len(replicas()) == 1, 60)
        made = replicas()[0]["generated_tokens"]
    texts = ["", ""]
    for index, stream in enumerate(streams):
        with stream:  # well past all that it had made when the replica was told to stop
            for chunk in stream:
                texts[index] += chunk.choices[0].text
                if len(texts[index]) > 2 * made + 100:
                    break
    assert min(map(len, texts)) > 2 * made + 100
    assert texts[0][: 2 * made + 100] == texts[1][: 2 * made + 100]
    wait_for(lambda: server.status("elastic")["state"] == "asleep", 60)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("broken", "model.safetensors is damaged"),
        ("mute", "tokenizer"),
        ("slow", f"after {QUEUE_S} s, it is still loading"),
    ],
)
def test_a_model_that_cannot_come_up_gives_the_reason(server, hopeless, model, reason):
    reply = hopeless[model].result()
    assert (reply.status_code, "Retry-After" in reply.headers) == (503, True)
    assert reason in reply.json()["error"]["message"]
    assert server.post("/v1/completions", {"model": "quarters", "prompt": "a"}).ok
