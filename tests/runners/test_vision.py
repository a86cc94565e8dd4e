"""A vision tower in front of our own decoder, against transformers' whole model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from serve_app.engine.core import Engine
from serve_app.errors import RequestError
from serve_app.models.vision import TOWERS
from serve_app.text.encoder import Encoder
from serve_app.types import Chat
from serve_app.weights.files import ModelFiles
from serve_app.weights.lora import read_adapter
from tests.support.local import LocalEngine, serving
from tests.support.models import adapt, engine_for, finish, job, spec_for
from tests.support.vision import ByHand, data_url, encoded, picture, tiny_vision_model

FIRST, SECOND, TALL = picture(0), picture(1), picture(2, (8, 4))
RUNNERS = ["fused", "fused-gpu"]


class Seeing:
    """A tiny vision model, and its jobs."""

    def __init__(self, folder, family):
        self.folder = folder
        self.model, self.processor = tiny_vision_model(folder, family)
        self.encoder = None if isinstance(self.processor, ByHand) else Encoder(spec_for(folder))

    def encode(self, parts):
        if self.encoder is None:
            return self.processor.encode(parts)
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "url": data_url(encoded(part))}
            for part in parts
        ]
        return self.encoder.encode(Chat([{"role": "user", "content": content}]))

    def job(self, *parts, **settings):
        prompt = self.encode(parts)
        settings = {"max_tokens": 6, "logprobs": 0} | settings
        return replace(job(prompt.tokens, **settings), media=prompt.media)

    def check(self, job, answer, model=None):
        """Each token's log probability is transformers', and none is likelier."""
        ids = torch.tensor([[*job.prompt, *answer.tokens]])
        inputs = {name: torch.tensor(array) for name, array in job.media.items()}
        for name in (name for name in inputs if name.endswith("token_type_ids")):
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer.tokens)))
        with torch.no_grad():
            logits = (model or self.model)(input_ids=ids, **inputs, use_cache=False).logits
        best = logits[0, len(job.prompt) - 1 : -1].log_softmax(1).max(1)
        assert (answer.finish_reason, answer.tokens) == ("length", best.indices.tolist())
        got = [score.logprob for score in answer.scores]
        np.testing.assert_allclose(got, best.values, atol=2e-4)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def get(family):
        if family not in made:
            made[family] = Seeing(tmp_path_factory.mktemp(family), family)
        return made[family]

    return get


def count_encodings(engine, monkeypatch):
    calls, encode = [], engine.runner.tower._encode
    monkeypatch.setattr(engine.runner.tower, "_encode", lambda *a: calls.append(a) or encode(*a))
    return calls


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("family", TOWERS)
def test_chats_with_and_without_images_share_steps(family, runner, models):
    seeing = models(family)
    engine = engine_for(seeing.folder, runner=runner)
    engine.runner.max_step_tokens = 10  # so that steps end inside an image
    chats = [(FIRST, "is"), (SECOND, "is"), ("is",), ("a", FIRST, TALL, "is")]
    jobs = [seeing.job(*parts) for parts in chats]
    answers = finish(engine, *jobs)
    for one, answer in zip(jobs, answers, strict=True):
        seeing.check(one, answer)
    assert answers[0].scores != answers[1].scores
    assert not engine.runner.tower._unfinished


@pytest.mark.parametrize("family", [name for name in TOWERS if not name.startswith("qwen3_5")])
def test_a_prefix_is_reused_up_to_the_first_image_that_differs(family, models, monkeypatch):
    seeing = models(family)
    engine = engine_for(seeing.folder)
    first = seeing.job("a" * 20, FIRST, "b" * 40, SECOND, "c" * 20)
    other = seeing.job("a" * 20, FIRST, "b" * 40, FIRST, "c" * 20)
    assert (engine.runner.name, first.prompt) == ("fused", other.prompt)
    calls = count_encodings(engine, monkeypatch)
    [alone] = finish(engine, first)
    pictures = len(calls)
    [again] = finish(engine, first)
    assert (again.scores, len(calls)) == (alone.scores, pictures)
    [changed] = finish(engine, other)
    seeing.check(other, changed)
    second_image = calls[pictures // 2][0].start
    assert (changed.cached_tokens, len(calls)) == (second_image // 16 * 16, pictures * 3 // 2)


@pytest.mark.parametrize("runner", RUNNERS)
def test_after_preemption_from_a_prefix_that_ends_inside_an_image(runner, models):
    seeing = models("gemma3")
    runner = engine_for(seeing.folder, runner=runner).runner
    runner.block_count = 6  # either answer alone fills them
    jobs = [seeing.job(image, "is", max_tokens=50) for image in (FIRST, SECOND)]
    for one, answer in zip(jobs, finish(Engine(runner, 4), *jobs), strict=True):
        seeing.check(one, answer)


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_adapter_for_both_the_tower_and_the_decoder(runner, models, tmp_path):
    seeing = models("llava")
    adapted = adapt(seeing.model, tmp_path, target_modules=["q_proj", "v_proj"])
    engine = engine_for(seeing.folder, runner=runner, adapters={"tuned": str(tmp_path)})
    plain, tuned = seeing.job(FIRST, "is"), seeing.job(FIRST, "is", adapter="tuned")
    answers = finish(engine, plain, tuned)
    seeing.check(plain, answers[0])
    seeing.check(tuned, answers[1], adapted)
    # A replica that gets it while it runs, in the place of another.
    adapt(seeing.model, tmp_path / "old", target_modules=["k_proj"])
    engine = engine_for(seeing.folder, runner=runner, adapters={"old": str(tmp_path / "old")})
    engine.runner.change_adapters([], {"tuned": read_adapter(tmp_path)})
    seeing.check(tuned, *finish(engine, tuned), adapted)


def test_images_that_the_prompt_has_no_room_for_cost_only_their_request(models):
    seeing = models("llava")
    good = seeing.job(FIRST, "is")
    two = seeing.job(FIRST, SECOND).media
    jobs = [replace(good, prompt=[5, 6, 7]), replace(good, media=two), good]
    unplaced, crowded, answer = finish(engine_for(seeing.folder), *jobs)
    assert "one place for each image" in str(unplaced.error)
    assert "failed on this request" in str(crowded.error)
    seeing.check(good, answer)


def test_a_picture_that_no_step_has_room_for_is_refused(models):
    seeing = models("gemma3")
    one = seeing.job(FIRST, "is")
    [refused] = finish(engine_for(seeing.folder), replace(one, prompt=one.prompt * 2))
    assert "more than 16 tokens" in str(refused.error)


def test_an_image_too_large_for_memory_fails_alone(models, monkeypatch):
    seeing = models("gemma3")
    engine = engine_for(seeing.folder)

    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(engine.runner.tower, "_encode", out_of_memory)
    text = seeing.job("is")
    answer, failed = finish(engine, text, seeing.job(FIRST, "is"))
    assert "ran out of memory" in str(failed.error)
    seeing.check(text, answer)


def test_a_users_text_never_becomes_an_image_token(models):
    llava = models("llava")
    token = llava.processor.tokenizer.image_token_id
    assert llava.job(FIRST, "<image>").prompt.count(token) == 16
    with pytest.raises(RequestError, match="cannot take '<image>' as text"):
        models("idefics3").job(FIRST, "<image>")


@pytest.mark.slow
def test_smolvlm_names_the_colours_of_two_pictures_that_differ_in_nothing_else(tmp_path):
    for file in ModelFiles.locate("HuggingFaceTB/SmolVLM-256M-Instruct").weights_folder().iterdir():
        (tmp_path / file.name).symlink_to(file)
    settings = tmp_path / "preprocessor_config.json"
    one_tile = json.loads(settings.read_text()) | {"do_image_splitting": False}  # of 17, for speed
    settings.unlink()
    settings.write_text(json.dumps(one_tile))
    spec = spec_for(tmp_path, name="vlm")
    engine = LocalEngine(spec)
    with serving(spec, engine) as server:
        for colour in ("red", "blue"):
            image = Image.new("RGB", (256, 256), "white")
            ImageDraw.Draw(image).ellipse((32, 32, 224, 224), fill=colour)
            parts = [
                {"type": "image_url", "image_url": {"url": data_url(encoded(image))}},
                {"type": "text", "text": "What colour is the circle?"},
            ]
            reply = server.client.chat.completions.create(
                model="vlm",
                messages=[{"role": "user", "content": parts}],
                temperature=0,
                max_tokens=12,
            )
            assert colour in reply.choices[0].message.content.lower()
