"""Embedding through the whole server, beside bare libraries: `python -m benchmarks.embeddings`.

It needs `pip install onnxruntime`.
"""

import argparse
import base64
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import requests
from huggingface_hub import hf_hub_download

from benchmarks.isolation import in_new_process
from benchmarks.targets import serving
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.planning.machine import usable_cores
from serve_app.text.encoder import Encoder
from serve_app.types import Inputs, Job, SamplingParams

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
_BATCH = 32
_QUERY = "how many people live in berlin"
_QUERIES = 200


def make_texts(count: int) -> list[str]:
    """Of 10 to 200 tokens. Each word is one token, and the tokenizer adds two."""
    vocabulary = describe(ModelConfig(source=MODEL)).files.folder() / "vocab.txt"
    words = [word for word in vocabulary.read_text().split() if word.isascii() and word.isalpha()]
    rng = np.random.default_rng(0)
    choices = np.array(words)
    return [" ".join(rng.choice(choices, length - 2)) for length in rng.integers(10, 201, count)]


def onnx_runtime(texts: list[str]) -> float:
    """Texts/s with dynamic int8 weights, in batches sorted by length. Tokenizing is not counted."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX_MODEL), options)
    lengths = np.sort([len(text.split()) + 2 for text in texts])
    feeds = []
    for batch in np.split(lengths, range(_BATCH, len(lengths), _BATCH)):
        mask = (np.arange(batch.max()) < batch[:, None]).astype(np.int64)
        ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask})
    session.run(None, feeds[0])
    return len(texts) / _seconds(lambda: [session.run(None, feed) for feed in feeds])


def sentence_transformers(texts: list[str]) -> float:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL)
    model.encode(texts[:_BATCH])
    return len(texts) / _seconds(lambda: model.encode(texts, batch_size=_BATCH))


def engine_query_ms(config: ModelConfig) -> float:
    spec = describe(config)
    engine = load_engine(spec)
    encoder = Encoder(spec).inputs
    assert encoder
    encoded = encoder.encode(Inputs([_QUERY], "input"))

    def query() -> None:
        engine.add(Job(encoded.tokens, SamplingParams(), task="embed", inputs=encoded.spans))
        while not engine.idle:
            engine.step()

    return _median_ms(query)


def compare(quantize: str, peer: Callable[[list[str]], float], texts: list[str], runs: int) -> None:
    config = ModelConfig.model_validate({"source": MODEL, "quantize": quantize})
    with serving(config) as server, requests.Session() as session:

        def embed(inputs: list[str]) -> list[Any]:
            body = {"input": inputs, "encoding_format": "base64"}  # as OpenAI's SDK asks
            reply = session.post(f"{server.address}/v1/embeddings", json=body, timeout=600)
            reply.raise_for_status()
            data = reply.json()["data"]
            return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data]

        embed(texts[:_BATCH])
        for _ in range(runs):
            ours = len(texts) / _seconds(lambda: embed(texts))
            theirs = in_new_process(peer, texts)
            served = _median_ms(lambda: embed([_QUERY]))
            bare = in_new_process(engine_query_ms, config)
            rates = f"{ours:.0f}|{peer.__name__}|{theirs:.0f}|{ours / theirs:.2f}"
            print(f"|{quantize}|{rates}|{served:.1f}|{bare:.1f}|", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _median_ms(work: Callable[[], object]) -> float:
    return 1000 * statistics.median(_seconds(work) for _ in range(_QUERIES))


def main() -> None:
    peers = {"int8": onnx_runtime, "none": sentence_transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--quantize", nargs="+", choices=list(peers), default=list(peers))
    args = parser.parse_args()
    texts = make_texts(args.texts)
    print(f"|quantize|texts/s|peer|its texts/s|ratio|query ms|in the engine|\n{'|---' * 7}|")
    for quantize in args.quantize:
        compare(quantize, peers[quantize], texts, args.runs)


if __name__ == "__main__":
    main()
