"""The page, where exact words matter: a script stands in for the model."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, figure, finished, headless_chromium, strict_page
from tests.support.local import Scripted, serving
from tests.support.models import spec_for

MARKDOWN = """## Steps
Some **bold**, *slanted* and `a*b*c`, in snake_case_names, 2 * 3 * 4.

3. one
   - inner
4. two

| a | b |
|---|---|
| 1 | [link](https://example.com/x) |

> quoted ![picture](https://example.com/p.png)

```python
if a < b:

    print("**")
```
after"""


@pytest.fixture(scope="module")
def browser():
    with headless_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with strict_page(browser) as page:
        yield page


class Watched(Scripted):
    def __init__(self, spec):
        super().__init__(spec)
        self.replicas = []

    async def status(self):
        return {"state": "ready", "error": "<b>", "queued": 2, "replicas": self.replicas}


@pytest.fixture(scope="module")
def scripted(smollm, tmp_path_factory):
    keys = tmp_path_factory.mktemp("page") / "keys"
    keys.write_text("sesame")
    spec = spec_for(smollm, name="<i>small</i>")
    with serving(spec, Watched(spec), api_keys_file=str(keys)) as server:
        yield server


def unlock(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill(" sesame ")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model", exact=True)).to_have_value("<i>small</i>")


def test_a_key_is_asked_for_and_outlasts_a_reload(page, scripted):
    page.goto(scripted.url)
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    unlock(page, scripted)
    page.reload()
    expect(page.get_by_role("article")).to_contain_text("<i>small</i>ready<b>")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_markdown(page, scripted):
    unlock(page, scripted)
    scripted.model.script = [MARKDOWN, "> " * 2000 + "*a " * 500]
    answer = finished(ask(page, "a")).locator(".markdown")
    for selector, texts in {
        "h4": ["Steps"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p > code": ["a*b*c"],
        "ol[start='3'] > li > p": ["one", "two"],
        "ol ul > li": ["inner"],
        "th": ["a", "b"],
        "td > a[href='https://example.com/x']": ["link"],
        "blockquote a": ["picture"],
        "pre": ['if a < b:\n\n    print("**")'],
        "figure + p": ["after"],
    }.items():
        assert answer.locator(selector).all_text_contents() == texts, selector
    expect(finished(ask(page, "b"))).to_contain_text("*a *a")


def test_settings_and_history_are_sent_and_an_error_is_shown(page, scripted):
    unlock(page, scripted)
    page.get_by_role("button", name="Settings").click()
    for label, value in {"System prompt": "Be brief.", "Top p": "0.5", "Seed": "7"}.items():
        page.get_by_label(label).fill(value)
    scripted.model.script = ["First answer", "Half", RuntimeError(), "Third"]
    finished(ask(page, "First question"))
    expect(finished(ask(page, "Second question"))).to_contain_text("The server failed")
    assert re.search("Be brief.*First question.*First answer.*Second", scripted.model.prompt, re.S)
    sampling = scripted.model.jobs[-1].sampling
    assert (sampling.top_p, sampling.seed) == (0.5, 7)
    page.get_by_role("button", name="New chat").click()
    finished(ask(page, "Third question"))
    assert "First" not in scripted.model.prompt


def test_figures_sum_over_replicas_that_come_and_go_on_a_phone(page, scripted):
    def replica(name, tokens):
        place = {"id": name, "node": "n", "device": "cpu", "gpu_ids": [], "runner": "fused"}
        load = {"running": 3, "waiting": 1, "kv_blocks_held": 5, "kv_blocks": 20}
        return place | load | {"generated_tokens": tokens}

    page.set_viewport_size({"width": 320, "height": 600})
    scripted.model.replicas = [replica("a", 5000)]
    unlock(page, scripted)
    scripted.model.script = [f"{'w' * 200}\n```\n{'w' * 200}"]
    finished(ask(page, "w" * 200))
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#turns").evaluate("node => node.scrollWidth") == 320
    page.get_by_role("button", name="Live").click()
    scripted.model.replicas = [replica("b", 70), replica("c", 90000)]
    figures = {"Replicas": "2", "Running": "6", "Queued": "4", "KV use": "25%", "Tokens/s": "0"}
    for name, text in figures.items():
        expect(figure(page, "<i>small</i>", name)).to_have_text(text)
    expect(page.get_by_role("figure", name="Tokens/s")).not_to_contain_text("peak")
