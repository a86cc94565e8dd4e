"""Times llama.cpp's library or OpenVINO GenAI alone, with no HTTP and no tokenizing.

It runs in any Python that has them, and so imports nothing of Tokenray:
`python peer.py ENGINE MODEL.gguf THREADS`. Each line of its input is three numbers: streams, and
the tokens of each prompt and answer. For each it prints the seconds that those took.
"""

import importlib
import math
import random
import sys
import time


class LlamaCpp:
    """It does not even sample."""

    def __init__(self, path: str, threads: int) -> None:
        self._llama = llama = importlib.import_module("llama_cpp")
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        self._model = llama.llama_model_load_from_file(path.encode(), settings)
        self._threads = threads

    def seconds(self, streams: int, prompt: int, new: int) -> float:
        llama = self._llama
        settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.n_seq_max = streams
        settings.n_batch = streams * prompt
        settings.n_ctx = streams * math.ceil((prompt + new) / 256) * 256
        context = llama.llama_init_from_model(self._model, settings)
        batch = llama.llama_batch_init(streams * prompt, 0, 1)
        total = 0.0
        for positions in [
            range(prompt),
            *(range(at, at + 1) for at in range(prompt, prompt + new - 1)),
        ]:
            batch.n_tokens = streams * len(positions)
            for row in range(batch.n_tokens):
                stream, index = divmod(row, len(positions))
                batch.token[row], batch.pos[row] = random.randrange(1000), positions[index]
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                batch.logits[row] = index == len(positions) - 1
            start = time.perf_counter()
            if llama.llama_decode(context, batch):
                raise RuntimeError("llama.cpp refused a batch")
            total += time.perf_counter() - start
        llama.llama_batch_free(batch)
        llama.llama_free(context)
        return total


class OpenVino:
    """Its continuous batching, which reads the same files. It takes the likeliest token."""

    def __init__(self, path: str, threads: int) -> None:
        self._genai = genai = importlib.import_module("openvino_genai")
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 1
        properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        self._pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def seconds(self, streams: int, prompt: int, new: int) -> float:
        tensor = importlib.import_module("openvino").Tensor
        numbers = importlib.import_module("numpy").random
        prompts = [tensor(numbers.randint(100, 40000, (1, prompt))) for _ in range(streams)]
        settings = self._genai.GenerationConfig(max_new_tokens=new, ignore_eos=True)
        start = time.perf_counter()
        self._pipeline.generate(prompts, [settings] * streams)
        return time.perf_counter() - start


def main(name: str, path: str, threads: int) -> None:
    engine = LlamaCpp(path, threads) if name == "llama.cpp" else OpenVino(path, threads)
    for line in sys.stdin:
        print("seconds", engine.seconds(*map(int, line.split())), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
