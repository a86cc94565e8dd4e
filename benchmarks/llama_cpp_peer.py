"""Times llama.cpp's library alone: no HTTP, tokenizing or sampling.

It runs in any Python that has llama-cpp-python, and so imports nothing of Tokenray:
`python llama_cpp_peer.py MODEL.gguf THREADS STREAMS PROMPT_TOKENS NEW_TOKENS ROUNDS`.
"""

import importlib
import json
import math
import random
import statistics
import sys
import time


def main(path: str, threads: int, streams: int, prompt: int, new: int, rounds: int) -> None:
    llama = importlib.import_module("llama_cpp")
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_seq_max, settings.n_batch = streams, streams * prompt
    settings.n_ctx = streams * math.ceil((prompt + new) / 256) * 256
    context = llama.llama_init_from_model(model, settings)
    batch = llama.llama_batch_init(streams * prompt, 0, 1)

    def seconds_for(positions: range) -> float:
        batch.n_tokens = streams * len(positions)
        for row in range(batch.n_tokens):
            stream, index = divmod(row, len(positions))
            batch.token[row], batch.pos[row] = random.randrange(1000), positions[index]
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
            batch.logits[row] = index == len(positions) - 1
        start = time.perf_counter()
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama.cpp refused a batch")
        return time.perf_counter() - start

    prefill, decode = [], []
    for length in (1, *[prompt] * rounds):  # the first only brings the weights in
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        prefill.append(seconds_for(range(length)))
        later = range(length, length + new - 1) if length > 1 else ()
        decode.append(sum(seconds_for(range(at, at + 1)) for at in later))
    times = {"prefill_s": statistics.median(prefill[1:]), "decode_s": statistics.median(decode[1:])}
    print(json.dumps(times | {"version": llama.__version__}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
