"""Real chat templates on a small stand-in tokenizer, and answers read without a model."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from serve_app.engine.grammar import Grammar
from serve_app.text.answer import Answer
from serve_app.text.encoder import Encoder
from serve_app.text.vocabulary import Vocabulary, grammar_tokenizer
from serve_app.types import Delta, Job, Progress, Request, SamplingParams
from tests.support.models import spec_for

# Other people's files, which are kept beside the project and not in it.
_FOLDER = Path(__file__).parents[3] / "shared/models/templates"
REAL_TEMPLATES = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.jinja"))}
needs_real_templates = pytest.mark.skipif(not REAL_TEMPLATES, reason=f"there is no {_FOLDER}")

VOCABULARY = 512
_SPECIAL = r"<\|[\w/\"]+\|?>|<\w+\|>|<｜\S+?｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"
_ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
# So that some tokens lie across the edges of marks, names and values.
_SAMPLE = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "a"}}\n</tool_call>[{"name": "now"}]'
    "<function=now>\n<parameter=city>\na\n</parameter>\n</function></think>\n\nAction Input: {"
)


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_SAMPLE], trainer)
    return tokenizer.to_str()


def save_stand_in(folder, template, marks="", **tokenizer_settings):
    """A checkpoint without weights. What looks like a control token in `marks` becomes one."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        **tokenizer_settings,
    )
    for pattern, special in ((_SPECIAL, True), (_ADDED, False)):
        texts = sorted(set(re.findall(pattern, marks)))
        tokenizer.add_tokens([AddedToken(t, special=special, normalized=False) for t in texts])
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=1 << 19)
    config.eos_token_id = tokenizer.eos_token_id
    config.save_pretrained(folder)
    return tokenizer


class StandIn:
    """The real encoder, grammar and reader of a model that has only a tokenizer."""

    def __init__(self, folder, template, marks="", tokenizer_settings=None, **settings):
        self.tokenizer = save_stand_in(folder, template, marks, **tokenizer_settings or {})
        self.spec = spec_for(folder, name="m", **settings)
        self.encoder = Encoder(self.spec)
        data = self.encoder.vocabulary_data()
        self._vocabulary = Vocabulary(data)
        self._grammar_tokenizer = grammar_tokenizer(data, VOCABULARY)
        self.end = self.tokenizer.eos_token_id

    def prompt(self, chat):
        return self.tokenizer.decode(self.encoder.encode(chat).tokens)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def job(self, encoded, **sampling):
        sampling = SamplingParams(stop_token_ids=[self.end], **sampling)
        return Job(encoded.tokens, sampling, grammar=encoded.grammar)

    def grammar(self, encoded):
        return Grammar(self._grammar_tokenizer, self.job(encoded))

    def allows(self, encoded, text):
        """Whether the grammar lets the model write `text`, and end there."""
        grammar = self.grammar(encoded)
        for token in self.tokens(text):
            if grammar.complete or not grammar.allowed(VOCABULARY)[token]:
                return False
            grammar.advance(token)
        return grammar.complete or bool(grammar.allowed(VOCABULARY)[self.end])

    def answer(self, chat, encoded, **sampling):
        job = self.job(encoded, **sampling)
        return Answer(Request("m", chat, job.sampling), job, self._vocabulary, encoded.markup)

    def read(self, chat, encoded, tokens, reason="stop", **sampling):
        answer = self.answer(chat, encoded, **sampling)
        whole = Delta()
        for progress in [*(Progress([token]) for token in tokens), Progress(finish_reason=reason)]:
            whole.extend(answer.advance(progress))
            if whole.finish_reason:
                break
        return whole


def calls_in(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.calls]
