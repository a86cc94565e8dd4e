"""Perplexity of each weight format, beside transformers: `python -m benchmarks.quality`."""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from serve_app.engine.config import EngineConfig
from serve_app.quantizing.perplexity import perplexity
from serve_app.weights.files import ModelFiles

PASSAGE_TOKENS = 256


def passages(folder: Path, count: int) -> list[list[int]]:
    """Openings of the Python language reference's topics, which come with every Python."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = (" ".join(text[:4000].split()) for _, text in sorted(topics.items()))
    encoded = (tokenizer.encode(text)[:PASSAGE_TOKENS] for text in texts)
    return [tokens for tokens in encoded if len(tokens) == PASSAGE_TOKENS][:count]


def our_perplexity(folder: Path, quantize: str, texts: list[list[int]]) -> float:
    return perplexity(EngineConfig(str(folder), quantize=quantize), texts)


@torch.no_grad()
def reference_perplexities(folder: Path, texts: list[list[int]]) -> tuple[float, float]:
    """From transformers in float32: as stored, and with the layers' weights rounded as Q4_0."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stored = _perplexity(model, texts)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            # Q4_0: in each 32 weights, the one of largest size becomes -8 steps.
            groups = module.weight.view(-1, 32)
            step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
            levels = (groups / step + 0.5).floor().clamp(-8, 7).nan_to_num()
            groups.copy_(levels * step.half())
    return stored, _perplexity(model, texts)


def _perplexity(model: Any, texts: list[list[int]]) -> float:
    batches = (torch.tensor([tokens]) for tokens in texts)
    return math.exp(statistics.fmean(model(ids, labels=ids).loss.item() for ids in batches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--passages", type=int, default=24)
    parser.add_argument("--gptq", type=Path, help="a quantized copy of the model, to add")
    args = parser.parse_args()
    folder = ModelFiles.locate(args.model).weights_folder()
    texts = passages(folder, args.passages)
    stored, q4_0 = reference_perplexities(folder, texts)
    print(f"transformers, float32: {stored:.3f}\ntransformers, rounded as Q4_0: {q4_0:.3f}")
    for quantize, peer in (("none", stored), ("int8", stored), ("int4", q4_0)):
        ours = our_perplexity(folder, quantize, texts)
        print(f"quantize: {quantize}: {ours:.3f} ({ours / peer - 1:+.2%})", flush=True)
    if args.gptq:
        ours = our_perplexity(args.gptq, "none", texts)
        print(f"GPTQ: {ours:.3f} ({ours / q4_0 - 1:+.2%})")


if __name__ == "__main__":
    main()
