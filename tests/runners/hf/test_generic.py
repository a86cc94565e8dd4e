from dataclasses import replace

import pytest

from serve_app.text.encoder import Encoder
from serve_app.types import Chat
from tests.support.models import engine_for, finish, job, spec_for, tiny_model
from tests.support.vision import data_url, encoded, picture, tiny_vision_model, vision_reference


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_interleaved_vision_chats_match_transformers(family, tmp_path):
    model, processor = tiny_vision_model(tmp_path, family)
    encoder, engine = Encoder(spec_for(tmp_path)), engine_for(tmp_path, runner="generic")
    engine.runner.max_step_tokens = 10  # so that steps end inside an image
    jobs, want = [], []
    for images in ([picture(0)], [picture(1)], [], [picture(0), picture(1)]):
        parts = [{"type": "image", "url": data_url(encoded(image))} for image in images]
        content = [*parts, {"type": "text", "text": "is"}] if parts else "is"
        prompt = encoder.encode(Chat([{"role": "user", "content": content}]))
        jobs.append(replace(job(prompt.tokens, max_tokens=10), media=prompt.media))
        want.append(vision_reference(model, processor, images, 10)[1])
    assert want[0] != want[1]
    assert [answer.tokens for answer in finish(engine, *jobs)] == want


def test_a_sequences_own_cache_goes_when_it_ends_or_is_cancelled(tmp_path):
    tiny_model(tmp_path, "bloom")
    engine = engine_for(tmp_path)
    engine.add(job([5, 6], max_tokens=2))
    endless = engine.add(job([7, 8]))
    caches = []
    for action in (engine.step, engine.step, lambda: engine.cancel(endless)):
        action()
        caches.append(len(engine.runner._states))
    assert caches == [2, 1, 0]
