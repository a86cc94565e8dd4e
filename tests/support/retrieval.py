"""Tiny models that embed or rerank, and the shortest way from texts to their vectors."""

from contextlib import contextmanager

import pytest
import tiktoken
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from serve_app.text.encoder import Encoder
from serve_app.types import Inputs, Job, SamplingParams
from tests.support.models import TINY, finish, spec_for

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "how many people live in berlin"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "cats",
    "  Ünïcödé, 你好 and 🙂, with\nspaces around it ",
    "The museum opens at nine, and closes when the last visitor has left. " * 4,
]


def letter_tokenizer(single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", types=True):
    """A token for each byte, after <pad>, <s> and </s>; and some whole words."""
    special = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("y", "e"), ("ye", "s"), ("n", "o")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, [("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        extra_special_tokens=special[1:],
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * types],
    )


def tiny_encoder(folder, family="bert", auto_class=transformers.AutoModel, **overrides):
    """Save a random model with a tokenizer, and return it."""
    torch.manual_seed(0)
    settings = TINY | {"max_position_embeddings": 700} | overrides
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    letter_tokenizer(types=family in ("bert", "electra")).save_pretrained(folder)
    return model.eval()


def tiny_embedder_and_ranker(folder):
    """The specs of two models with those names."""
    tiny_encoder(folder / "embedder")
    classifier = transformers.AutoModelForSequenceClassification
    tiny_encoder(folder / "ranker", auto_class=classifier, num_labels=1)
    return [spec_for(folder / name, name=name) for name in ("embedder", "ranker")]


@contextmanager
def byte_vocabulary_for_openais():
    """tiktoken would download OpenAI's. This one has a token for each byte, and one for "at"."""
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"at": 256}
    encoding = tiktoken.Encoding(
        "bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", encoding)
        yield encoding


def embedding_job(spec, texts, **options):
    encoded = Encoder(spec).inputs.encode(Inputs(texts, "input[{}]", **options))
    return Job(encoded.tokens, SamplingParams(), task="embed", inputs=encoded.spans)


def vectors(engine, job):
    [progress] = finish(engine, job)
    assert progress.error is None
    return progress.vectors
