"""The page, where exact words matter: a script stands in for the model."""

import asyncio
import itertools
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, button, figure, finished
from tests.support.local import Scripted, serving
from tests.support.models import spec_for
from tests.support.server import wait_for

pytestmark = pytest.mark.slow

NAME = "<i>small</i>"
LONG_NAMES = [f"an-owner-of-models/A-Model-3.1-8B-Instruct-GGUF:{kind}" for kind in ("Q4", "Q8")]


class Watched(Scripted):
    """A scripted model whose status and pauses are the test's to set."""

    def __init__(self, spec):
        super().__init__(spec)
        self._pauses = {}
        self.reset()

    def reset(self):
        for pause in self._pauses.values():
            pause.set()
        self.script, self.jobs, self._pauses = [], [], {}
        self.report = {"state": "ready", "error": "<b>", "queued": 0, "replicas": []}

    def pause_at(self, token):
        """Answers wait before this token, counted from 0, until the result is set."""
        return self._pauses.setdefault(token, threading.Event())

    async def status(self):
        return dict(self.report)

    async def generate(self, job, again):
        tokens = itertools.count()
        async for progress in super().generate(job, again):
            if pause := self._pauses.get(next(tokens)):
                await asyncio.to_thread(pause.wait)
            yield progress


def replica(name, tokens=0):
    place = {"id": name, "node": "n", "device": "cpu", "gpu_ids": [], "runner": "fused"}
    load = {"running": 3, "waiting": 1, "kv_blocks_held": 5, "kv_blocks": 20}
    return place | load | {"generated_tokens": tokens}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    keys = tmp_path_factory.mktemp("page") / "keys"
    keys.write_text("sesame")
    spec = spec_for(smollm, name=NAME, max_context=200)
    with serving(spec, Watched(spec), api_keys_file=str(keys)) as server:
        yield server


@pytest.fixture(autouse=True)
def model(server):
    yield server.model
    server.model.reset()


@pytest.fixture
def chat(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill(" sesame ")
    page.keyboard.press("Enter")
    expect(picker(page)).to_have_value(NAME)
    return page


def picker(page):
    return page.get_by_label("Model", exact=True)


def message(page):
    return page.get_by_label("Message")


def also_list(page, names):
    """The picker gets more names, from the next reload on."""

    def extend(route):
        listed = route.fetch().json()["data"]
        route.fulfill(json={"data": [*listed, *(listed[0] | {"id": name} for name in names)]})

    page.route("**/v1/models", extend)


def test_a_wrong_key_takes_no_focus_and_a_right_one_outlasts_a_reload(page, server):
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    page.keyboard.type("Hello")
    expect(message(page)).to_have_value("Hello")
    expect(page.get_by_label("API key")).to_have_value("wrong")
    page.get_by_label("API key").click()
    page.keyboard.type("sesame\n")
    page.reload()
    expect(page.get_by_role("article")).to_have_text(re.compile(f"^{NAME}.*ready<b>"))
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(button(page, "Add model")).to_be_hidden()
    expect(button(page, "Remove")).to_be_hidden()


def test_settings_and_history_are_sent_and_an_error_is_shown(chat, model):
    button(chat, "Settings").click()
    for label, value in {"System prompt": "Be brief.", "Top p": "0.5", "Seed": "7"}.items():
        chat.get_by_label(label).fill(value)
    model.script = ["First __answer__", "Half", RuntimeError(), "Whole", "Third"]
    expect(finished(ask(chat, "First question")).locator("strong")).to_have_text("answer")
    expect(finished(ask(chat, "Second question"))).to_contain_text("The server failed")
    assert re.search("Be brief.*First question.*First __answer__.*Second", model.prompt, re.S)
    sampling = model.jobs[-1].sampling
    assert (sampling.top_p, sampling.seed) == (0.5, 7)

    button(chat, "Settings").click()
    button(chat, "Retry").click()
    expect(chat.locator(".markdown")).to_have_text(["First answer", "Whole"])
    assert model.jobs[-1].prompt == model.jobs[-2].prompt

    button(chat, "New chat").click()
    finished(ask(chat, "Third question"))
    assert "First" not in model.prompt


def test_an_overflow_is_in_view_says_what_to_do_and_keeps_the_message(chat, model):
    model.script = ["line\n\n" * 40, "Now it fits"]
    finished(ask(chat, "First"))
    long = "a few words on a line\n" * 12 + "end"
    ask(chat, long)
    notice = chat.get_by_role("alert")
    expect(notice).to_contain_text("200 tokens at most. Shorten the message, or start a new chat.")
    expect(notice).to_be_in_viewport(ratio=1)
    expect(chat.locator(".facts")).to_be_in_viewport(ratio=1)
    expect(chat.locator(".user")).to_have_text(["First"])
    button(chat, "New chat").click()
    chat.keyboard.press("Enter")
    expect(chat.locator(".markdown")).to_have_text(["Now it fits"])
    assert long in model.prompt


def test_the_model_is_sent_what_is_on_screen_whatever_is_clicked_twice(chat, model):
    model.script = ["One", "Never", "Three"]
    start = model.pause_at(0)
    message(chat).fill("Kept")
    button(chat, "Send").dblclick()
    wait_for(lambda: model.jobs)
    start.set()
    expect(finished(chat.locator(".assistant"))).to_contain_text("One")

    start.clear()
    ask(chat, "Withdrawn")
    wait_for(lambda: len(model.jobs) == 2)
    message(chat).fill("Begun since")
    button(chat, "Stop").dblclick()
    expect(message(chat)).to_have_value("Withdrawn\n\nBegun since")

    start.set()
    finished(ask(chat, "Last"))
    expect(chat.locator(".user")).to_have_text(["Kept", "Last"])
    assert re.findall(r"user\n(\w+)", model.prompt) == ["Kept", "Last"]


def test_all_outlasts_a_reload_and_going_back(chat, model):
    also_list(chat, ["other"])
    button(chat, "Settings").click()
    chat.get_by_label("System prompt").fill("Be brief.")
    chat.get_by_label("Seed").fill("7")
    model.script = ["First answer", "Cut off", ..., "Third answer"]
    finished(ask(chat, "First question"))
    expect(ask(chat, "Second question")).to_contain_text("Cut off")
    message(chat).fill("A draft")
    chat.reload()
    picker(chat).select_option("other")
    chat.goto("about:blank")
    chat.go_back()
    expect(picker(chat)).to_have_value("other")
    expect(chat.locator(".markdown")).to_have_text(["First answer", "Cut off"])
    picker(chat).select_option(NAME)
    button(chat, "Send").click()
    expect(chat.locator(".markdown").last).to_have_text("Third answer")
    assert re.search("Be brief.*First answer.*Second.*Cut off.*A draft", model.prompt, re.S)
    assert model.jobs[-1].sampling.seed == 7


def test_a_wait_is_explained(chat, model):
    model.script = ["Before after"]
    start, middle = model.pause_at(0), model.pause_at(1)
    answer = ask(chat, "Hello")
    for report, words in [
        ({"state": "asleep"}, "waking up"),
        ({"state": "loading", "wait_reason": "no node has had room"}, "no node has had room"),
        ({"state": "ready", "replicas": [replica("a"), replica("b")]}, "busy with 6 requests"),
    ]:
        model.report |= report
        expect(answer.get_by_role("status")).to_contain_text(words)
    start.set()
    expect(answer).to_contain_text("Before")
    model.report["replicas"] = [replica("b")]
    expect(answer.get_by_role("status")).to_contain_text("lost a replica")
    middle.set()
    expect(finished(answer)).to_contain_text("Before after")
    expect(answer.get_by_role("status")).to_be_hidden()


def test_nothing_is_called_ready_while_the_server_is_away(chat, model):
    state = chat.locator(".state")
    model.report["replicas"] = [replica("a")]
    expect(figure(chat, NAME, "Running")).to_have_text("3")
    chat.context.set_offline(True)
    expect(state).to_have_text("unknown")
    expect(figure(chat, NAME, "Running")).not_to_have_text("3")
    ask(chat, "Anyone there?")
    expect(chat.locator("#notice")).to_contain_text("The server does not answer. Try again")
    expect(message(chat)).to_have_value("Anyone there?")
    chat.context.set_offline(False)
    expect(state).to_have_text("ready")


def test_send_and_the_whole_name_stay_on_any_screen(chat, model):
    also_list(chat, LONG_NAMES)
    chat.reload()
    ask(chat, "too many words\n" * 100)
    expect(chat.get_by_role("alert")).to_contain_text("too long")
    picker(chat).select_option(LONG_NAMES[1])
    button(chat, "Settings").click()
    button(chat, "API key").click()
    name = chat.locator("#chosen")
    for width, height in [(320, 568), (568, 320), (667, 300), (844, 390), (1024, 500)]:
        chat.set_viewport_size({"width": width, "height": height})
        for part in button(chat, "Send"), name:
            expect(part).to_be_in_viewport(ratio=1)
        expect(chat.get_by_role("alert")).to_be_in_viewport(ratio=0.9)
        expect(name).to_have_text(LONG_NAMES[1])
        assert name.evaluate("node => node.scrollWidth <= node.clientWidth")
        assert chat.evaluate("document.documentElement.scrollWidth") == width
        chat.get_by_label("Seed").click()

    chat.set_viewport_size({"width": 667, "height": 320})
    model.script = ["In view"]
    picker(chat).select_option(NAME)
    expect(finished(ask(chat, "Hello")).locator(".markdown")).to_be_in_viewport(ratio=1)


def test_figures_sum_over_replicas_that_come_and_go_on_a_phone(chat, model):
    chat.set_viewport_size({"width": 320, "height": 600})
    model.report |= {"queued": 2, "replicas": [replica("a", 5000)]}
    model.script = [f"{'w' * 200}\n```\n{'w' * 200}"]
    finished(ask(chat, "w" * 200))
    assert chat.evaluate("document.documentElement.scrollWidth") == 320
    assert chat.get_by_role("log").evaluate("node => node.scrollWidth") == 320
    button(chat, "Models").click()
    expect(figure(chat, NAME, "Replicas")).to_have_text("1")
    model.report["replicas"] = [replica("b", 70), replica("c", 90000)]
    figures = {"Replicas": "2", "Running": "6", "Queued": "4", "KV use": "25%", "Tokens/s": "0"}
    for name, text in figures.items():
        expect(figure(chat, NAME, name)).to_have_text(text)
    expect(chat.get_by_role("figure", name="Tokens/s")).not_to_contain_text("peak")
