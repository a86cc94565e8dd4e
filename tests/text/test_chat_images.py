from dataclasses import replace

from serve_app.config import Limits
from serve_app.text.prompt.chat_images import with_loaded_images
from tests.support.models import spec_for
from tests.support.vision import data_url, encoded, picture


def test_a_tools_images_follow_its_result_or_become_notes(smollm):
    urls = [*(data_url(encoded(picture(seed))) for seed in (0, 1)), "data:,damaged"]
    results = [{"role": "tool", "content": [{"type": "image", "url": url}]} for url in urls]
    spec = replace(spec_for(smollm), limits=Limits(images=2))
    *notes, shown = with_loaded_images(results, spec, sees_images=True)
    assert ["shown below" in note["content"] for note in notes] == [False, True, False]
    assert [part["image"].tobytes() for part in shown["content"]] == [picture(1).tobytes()]
    blind = with_loaded_images(results, spec, sees_images=False)
    assert ["cannot be shown" in note["content"] for note in blind] == [True] * 3
