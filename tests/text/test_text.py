import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from serve_app.errors import ContextOverflowError, RequestError, TooLargeError
from serve_app.text.answer import Answer
from serve_app.text.answer.decoder import IncrementalDecoder
from serve_app.text.answer.stops import StopFilter
from serve_app.text.encoder import Encoder
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import Chat, Markup, Progress, Request, Score, Text
from tests.support.models import job, llama_style_tokenizer, spec_for


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def folder(request, smollm, tmp_path_factory):
    if request.param == "byte-level":
        return smollm
    folder = tmp_path_factory.mktemp("tokenizer")
    llama_style_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def encoder(smollm, folder):
    return Encoder(spec_for(smollm, tokenizer=str(folder), max_context=100))


@pytest.fixture(scope="module")
def vocabulary(encoder):
    return Vocabulary(encoder.vocabulary_data())


texts = st.text("ab is.P\n 你好，世界🙂é", max_size=40)


@given(texts, texts)
def test_prompt_plus_pieces_is_the_decoding_of_all_tokens(tokenizer, vocabulary, start, rest):
    prompt, tokens = tokenizer.encode(start), tokenizer.encode(start + rest)
    if tokens[: len(prompt)] != prompt:
        prompt = tokens[:0]
    decoder = IncrementalDecoder(vocabulary, prompt, skip_special=True)
    pieces = [decoder.push(token) for token in tokens[len(prompt) :]]
    whole, before = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (tokens, prompt))
    assert (before + "".join(pieces), decoder.flush()) == (whole, "")


@given(st.lists(st.integers(0, 290) | st.integers(0, 50_000), max_size=30))
def test_any_ids_are_decoded_with_nothing_lost(tokenizer, vocabulary, tokens):
    """A model may write bytes that are no text, and ids that its tokenizer does not have."""
    decoder = IncrementalDecoder(vocabulary, [], skip_special=True)
    text = "".join(map(decoder.push, tokens)) + decoder.flush()
    whole = tokenizer.decode(tokens, skip_special_tokens=True)
    if "ByteLevel" in str(tokenizer.backend_tokenizer.decoder):
        assert text == whole
    else:  # one bad byte makes this tokenizer drop the good ones before it, which were sent
        letters = iter(text)
        assert all(letter in letters for letter in whole.replace("\ufffd", ""))


@given(texts, st.lists(st.lists(st.integers(0, 290) | st.integers(0, 50_000), max_size=8)), texts)
def test_tokens_in_groups_give_the_text_of_one_at_a_time(tokenizer, vocabulary, start, ids, end):
    prompt = tokenizer.encode(start)[:-1]
    ending = tokenizer.encode(end)
    groups = [*ids, ending[:3], ending[3:]]
    one, other = (IncrementalDecoder(vocabulary, prompt, skip_special=True) for _ in range(2))
    for group in groups:
        assert one.push_all(group) == "".join(map(other.push, group))
    assert one.flush() == other.flush()


def test_a_character_that_the_prompt_began_is_completed(tokenizer, vocabulary):
    tokens = tokenizer.encode("a🙂b")
    decoder = IncrementalDecoder(vocabulary, tokens[:-2], skip_special=True)
    assert [decoder.push(token) for token in tokens[-2:]] == ["🙂", "b"]


def test_an_unfinished_character_is_flushed_as_the_tokenizer_decodes_it(tokenizer, vocabulary):
    tokens = tokenizer.encode("a🙂", add_special_tokens=False)[:-1]
    decoder = IncrementalDecoder(vocabulary, [], skip_special=True)
    assert "".join(map(decoder.push, tokens)) == "a"
    assert "a" + decoder.flush() == tokenizer.decode(tokens)


def test_endless_broken_bytes_are_not_held_for_ever(tokenizer, vocabulary):
    broken = tokenizer.encode("🙂")[-1]
    decoder = IncrementalDecoder(vocabulary, [], skip_special=True)
    pushed = "".join(decoder.push(broken) for _ in range(500))
    assert len(pushed) > 400
    assert pushed + decoder.flush() == tokenizer.decode([broken] * 500)


def test_pieces_join_to_the_texts_bytes(tokenizer, vocabulary):
    tokens = tokenizer.encode("a is 你好\n", add_special_tokens=False)
    assert b"".join(map(vocabulary.piece, tokens)).lstrip() == "a is 你好\n".encode()


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stop_filter_shows_exactly_the_text_before_the_first_match(pieces, stops):
    stream, shown, text = StopFilter(stops), "", ""
    for piece in pieces:
        text += piece
        shown += stream.push(piece)
        if starts := [text.find(stop) for stop in stops if stop in text]:
            assert (shown, stream.matched in stops) == (text[: min(starts)], True)
            return
        held = text[len(shown) :]
        assert not held or any(stop.startswith(held) for stop in stops)
    assert (shown + stream.flush(), stream.matched) == (text, None)


@given(
    st.lists(st.tuples(st.text("ab", max_size=3), st.booleans())),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_only_a_match_that_ends_where_stopping_is_allowed_stops(pieces, stops):
    stream, shown, text = StopFilter(stops), "", ""
    for piece, may_stop in pieces:
        old, text = len(text), text + piece
        shown += stream.push(piece, may_stop)
        ends = range(old + 1, len(text) + 1) if may_stop else ()
        if starts := [end - len(s) for end in ends for s in stops if text[:end].endswith(s)]:
            assert (shown, text.startswith(shown + stream.matched)) == (text[: min(starts)], True)
            return
    assert (shown + stream.flush(), stream.matched) == (text, None)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_usage_ends_at_the_stop_however_reports_fall(size, tokenizer, vocabulary):
    tokens = tokenizer.encode("a b c d e f", add_special_tokens=False)
    work = job([5], stop=["c d"])
    answer, text = Answer(Request("m", Chat([]), work.sampling), work, vocabulary, Markup()), ""
    for start in range(0, len(tokens), size):
        delta = answer.advance(Progress(tokens[start : start + size]))
        text += delta.text
        if delta.finish_reason:
            break
    count = len(tokenizer.encode("a b c d", add_special_tokens=False))
    assert (text, delta.finish_reason, answer.usage.completion_tokens) == ("a b ", "stop", count)


def test_chat_has_the_templates_ids_and_one_bos(tokenizer, encoder):
    messages = [{"role": "user", "content": "is"}]
    want = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encoder.encode(Chat(messages)).tokens == want
    assert want[0] == tokenizer.bos_token_id != want[1]


def test_control_tokens_in_a_message_stay_text(tokenizer, encoder):
    plain, forged = (
        encoder.encode(Chat([{"role": "user", "content": text}])).tokens.count(
            tokenizer.eos_token_id
        )
        for text in ("a", f"a{tokenizer.eos_token}")
    )
    assert forged == plain


def test_text_that_cannot_fit_is_refused_untokenized(encoder):
    with pytest.raises(ContextOverflowError, match="at least"):
        encoder.encode(Text("a" * 10**7))


def test_no_text_above_the_limit_is_tokenized_even_if_it_might_fit(smollm):
    encoder = Encoder(spec_for(smollm))
    encoder._longest_token = 1000  # as in a vocabulary with long runs of spaces
    text = "a" * (2**21 + 1)
    chat = Chat([{"role": "user", "content": text}])
    for work, prompt in [
        (encoder.tokenize, Text(text)),
        (encoder.encode, Text(text)),
        (encoder.encode, Text("a", suffix=text)),
        (encoder.encode, chat),
    ]:
        with pytest.raises(TooLargeError, match="characters, and the limit is 2097152"):
            work(prompt)


def test_what_a_template_may_leave_out_counts_only_if_it_is_written(smollm):
    template = "{{ messages[0].content }}{{ messages[0].name }}{{ extra }}"
    encoder, long = Encoder(spec_for(smollm, chat_template=template, max_context=100)), "a" * 10**6
    turn = {"role": "user", "content": "a"}
    assert len(encoder.encode(Chat([turn | {"reasoning_content": long}])).tokens) == 1
    for chat in (Chat([turn | {"name": long}]), Chat([turn], template_options={"extra": long})):
        with pytest.raises(ContextOverflowError, match="at least"):
            encoder.encode(chat)


def test_a_templates_refusal_is_the_requests_error(smollm):
    template = "{% if 'x' in messages[0].content %}{{ raise_exception('no x here') }}{% endif %}"
    with pytest.raises(RequestError, match="no x here"):
        Encoder(spec_for(smollm, chat_template=template)).encode(
            Chat([{"role": "user", "content": "x"}])
        )


def test_a_chat_template_from_the_config_or_a_file(smollm, tmp_path):
    template = "Q: {{ messages[0].content }}"
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig")
    want = transformers.AutoTokenizer.from_pretrained(smollm).encode("Q: a")
    for setting in (template, str(tmp_path / "chat.jinja")):
        encoder = Encoder(spec_for(smollm, chat_template=setting))
        assert encoder.encode(Chat([{"role": "user", "content": "a"}])).tokens == want


def test_a_tokenizer_written_in_python(smollm, tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    encoder = Encoder(spec_for(smollm, tokenizer=str(tmp_path)))
    decoder = IncrementalDecoder(Vocabulary(encoder.vocabulary_data()), [], skip_special=True)
    assert "".join(map(decoder.push, encoder.encode(Text("é 你")).tokens)) == "é 你"


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize("text", ["red green blue yellow", "a 京🙂 green"])
def test_each_deltas_scored_tokens_spell_its_text(size, text, tokenizer, vocabulary):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    work = job(tokenizer.encode("a"), stop=["een blue sky"], logprobs=0)
    answer = Answer(Request("m", Text("a"), work.sampling), work, vocabulary, Markup())
    groups = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    reports = [Progress(group, [Score(0.0, [])] * len(group)) for group in groups]
    deltas = [answer.advance(report) for report in (*reports, Progress(finish_reason="length"))]
    spelt = [b"".join(token.piece for token in delta.tokens).decode() for delta in deltas]
    assert spelt == [delta.text for delta in deltas]
    assert "".join(spelt).strip() == text
    assert spelt[0] or size < 100  # what is safe does not wait for the end
