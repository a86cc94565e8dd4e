"""Tokenray on a cluster of the tests, and its clients."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import requests
import yaml

from tests.support.models import llama_style_tokenizer, tiny_model
from tests.support.server import ROOT, free_port, wait_for

KEY = "a-key-for-the-tests"
TOKENS = 2000
TIMEOUT_S = 300


def eventually(condition, seconds=TIMEOUT_S):
    # Seldom, since asking takes processor time from the cluster.
    return wait_for(lambda: condition() or time.sleep(0.4), seconds)


class Service:
    """A cluster's Serve config, with a tiny model that takes one request at a time."""

    def __init__(self, cloud, faults, folder, config_file, **autoscaling):
        tiny_model(folder, vocab_size=len(llama_style_tokenizer()), max_position_embeddings=4096)
        llama_style_tokenizer().save_pretrained(folder)
        (cloud.home / "secrets").mkdir()
        (cloud.home / "secrets/api_keys").write_text(KEY)
        config = yaml.safe_load((ROOT / config_file).read_text())
        port = config["http_options"]["port"] = free_port()
        [model] = config["applications"][0]["args"]["models"]
        model |= {"source": str(folder), "name": "tiny", "device": "cpu", "threads": 1}
        model |= {"max_batch": 1, "speculate": False}
        if "cpus" in model:
            model["cpus"] = 1
        model["runner"] = "tests.support.faulty:Braked"
        model["autoscaling"] |= {
            "target_ongoing_requests": 1,
            "upscale_delay_s": 0,
            "downscale_delay_s": 8,
            "metrics_interval_s": 0.5,
            "look_back_period_s": 1,
            **autoscaling,
        }
        self.url = f"http://127.0.0.1:{port}"
        self._faults = faults
        self._client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=TIMEOUT_S
        )
        cloud.deploy(config)

        def deployed():
            applications = cloud.ask_ray("/api/serve/applications/")["applications"]
            assert "DEPLOY_FAILED" not in str(applications), applications
            running = applications["models-loaded"]["status"] == "RUNNING"
            return running and requests.get(f"{self.url}/health", timeout=60).ok

        eventually(deployed)

    def status(self):
        key = {"Authorization": f"Bearer {KEY}"}
        return requests.get(f"{self.url}/status", headers=key, timeout=60).json()["models"]["tiny"]

    @contextmanager
    def two_streams(self):
        """Hold a greedy and a sampled answer in mid-sentence. Afterwards the list has both."""
        answers = []
        with self._faults.brake("tiny"):
            with ThreadPoolExecutor(2) as pool:
                streams = list(pool.map(self._begin, [0, 1]))
            yield answers
        answers.extend(_finish(*stream) for stream in streams)

    def answer(self, temperature):
        return _finish(*self._begin(temperature))

    def _begin(self, temperature):
        stream = self._client.completions.create(
            model="tiny",
            prompt="a long enough prompt to be cached. " * 3,
            temperature=temperature,
            seed=3,
            max_tokens=TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        return next(stream), stream


def _finish(first, stream):
    chunks = [first, *stream]
    assert chunks[-1].usage.completion_tokens == TOKENS
    return "".join(choice.text for chunk in chunks for choice in chunk.choices)
