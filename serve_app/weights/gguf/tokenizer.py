"""tokenizer.json and tokenizer_config.json, from a GGUF header."""

from typing import Any, NamedTuple

from gguf.constants import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from serve_app.errors import SetupError, first_line
from serve_app.weights.gguf.metadata import Metadata
from serve_app.weights.gguf.vocabulary import Vocabulary

_SPACE = "\u2581"  # as SentencePiece spells it
_LONGEST_MERGED = 256  # characters; trying every cut of a token takes time by their square

# The pieces of the patterns by which byte-level tokenizers cut a text before they merge.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*")
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED[0]}{_SUFFIX}?|{_CASED[1]}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """One value of `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a piece that is a token is not merged from its bytes
    adds_bos: bool = False  # unless a key says
    composes: bool = False  # texts are brought to NFC


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        ("gpt-2",): _Splitting((_GPT2,)),
        ("smollm", "starcoder", "refact"): _Splitting((r"\p{N}", _GPT2)),
        ("llama-bpe", "llama3", "llama-v3"): _Splitting((_LLAMA3,), True, True),
        ("smaug-bpe", "dbrx"): _Splitting((_LLAMA3,)),
        ("qwen2", "deepseek-r1-qwen"): _Splitting((_QWEN2,), composes=True),
        ("qwen35",): _Splitting((_QWEN35,), composes=True),
        ("tekken",): _Splitting((_TEKKEN,), True, True),
        ("gpt-4o",): _Splitting((_GPT4O,)),
    }.items()
    for name in names
}


def build_tokenizer(vocabulary: Vocabulary, model_type: str) -> Tokenizer:
    kind = vocabulary.keys.need("model", str)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise _unknown(f"tokenizer is of the kind {kind[:60]!r}")
    try:
        tokenizer, adds_bos = (_byte_level if kind == "gpt2" else _sentencepiece)(vocabulary)
    except SetupError:
        raise
    except Exception as error:  # tokenizers raises no narrower kind
        raise SetupError(f"its GGUF tokenizer is damaged: {first_line(error)[:200]}") from None
    # Phi-3's markers swallow the spaces after them. No key says so.
    strips = kind == "llama" and model_type == "phi3"
    added = []
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN):
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            special = token_type != TokenType.USER_DEFINED
            added.append(AddedToken(token, rstrip=rstrip, normalized=False, special=special))
    tokenizer.add_tokens(added)
    stated = vocabulary.keys.get("add_bos_token", bool)
    bos = vocabulary.special("bos")
    if bos and (adds_bos if stated is None else stated):
        first = {"id": "bos", "ids": [vocabulary.ids[bos]], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="bos $A", pair="bos $A bos $B", special_tokens=[first]
        )
    return tokenizer


def tokenizer_config(metadata: Metadata, vocabulary: Vocabulary) -> dict[str, Any]:
    names = sorted(metadata.under("tokenizer.chat_template").names)
    keys = {"default": "tokenizer.chat_template"}
    keys |= {name: f"tokenizer.chat_template.{name}" for name in names}
    templates = {name: text for name, key in keys.items() if (text := metadata.get(key, str))}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": vocabulary.special("bos"),
        "eos_token": vocabulary.special("eos"),
        "unk_token": vocabulary.special("unknown"),
        "clean_up_tokenization_spaces": False,
        "chat_template": listed if names else templates.get("default"),
    }


def _byte_level(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """Also whether such a tokenizer usually adds a BOS."""
    name = vocabulary.keys.get("pre", str) or "not stated"
    if name not in _SPLITTINGS:
        raise _unknown(f"pre-tokenizer is {name[:60]!r}")
    splitting = _SPLITTINGS[name]
    merges = _stated_merges(vocabulary)
    model = models.BPE(vocabulary.ids, merges, ignore_merges=splitting.whole_words_first)
    tokenizer = Tokenizer(model)
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    is_gemma4 = vocabulary.keys.need("model", str) == "gemma4"
    merges = _stated_merges(vocabulary) if is_gemma4 else _merges_by_score(vocabulary)
    unknown = vocabulary.special("unknown")
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.keys.get("add_space_prefix", bool) is not False and not is_gemma4:
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer, True


def _stated_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.keys.need("merges", list)]


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the token of the highest score."""
    scores = vocabulary.for_each_token("scores", 0.0)
    ids = vocabulary.ids
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if vocabulary.types[ids[token]] == TokenType.NORMAL and len(token) <= _LONGEST_MERGED
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _unknown(problem: str) -> SetupError:
    return SetupError(f"its GGUF {problem}, which is not read; use the model's safetensors")
