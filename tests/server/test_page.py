"""The page, on the real server."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, figure, finished, headless_chromium, strict_page

HTML = (
    '<script>document.title = "ran"</script><img src=x onerror="document.title = \'ran\'"> '
    "[a](javascript:alert(1)) **<b>b</b>** `<i>`"
)


@pytest.fixture(scope="module")
def browser():
    with headless_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with strict_page(browser) as page:
        yield page


def also_send(page, **fields):
    def extend(route):
        route.continue_(post_data=route.request.post_data_json | fields)

    page.route("**/v1/chat/completions", extend)


def test_a_chat(page, server):
    page.goto(server.url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("20")
    answer = finished(ask(page, "What is the capital of France?"))
    expect(answer).to_contain_text("Paris")
    expect(answer).to_contain_text(re.compile(r"\d+ tokens · .*first in \d+ ms"))


def test_a_message_that_is_sent_before_the_models_are_listed_is_answered(page, server):
    held = []
    page.route("**/v1/models", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/models"):
        page.goto(server.url)
    also_send(page, max_tokens=3)
    answer = ask(page, "Hello")
    held[0].continue_()
    expect(finished(answer)).to_contain_text("tokens")


@pytest.mark.parametrize("stop", ["button", "key"])
def test_an_answer_streams_shows_in_the_live_view_and_stops(page, server, braked, stop):
    page.goto(server.url)
    page.get_by_label("Model", exact=True).select_option("narrow")
    also_send(page, ignore_eos=True)
    expect(figure(page, "narrow", "Running")).to_have_text("0")
    answer = ask(page, "Count upwards.")
    expect(answer).to_contain_text("tokens/s")
    expect(figure(page, "narrow", "Running")).to_have_text("1")
    expect(figure(page, "narrow", "Tokens/s")).not_to_have_text("0")
    if stop == "button":
        page.get_by_role("button", name="Stop").click()
    else:
        page.keyboard.press("Escape")
    expect(finished(answer)).to_contain_text("stopped")
    expect(figure(page, "narrow", "Running")).to_have_text("0")
    expect(figure(page, "narrow", "Tokens/s")).to_have_text("0")
    expect(figure(page, "narrow", "Running").locator("..")).to_contain_text("peak 1")


def test_html_stays_text(page, server):
    policy = page.goto(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    also_send(page, guided_choice=[HTML])
    answer = finished(ask(page, HTML))
    expect(answer.locator(".markdown")).to_have_text(re.sub("[*`]", "", HTML))
    expect(page.locator(".user")).to_have_text(HTML)
    assert page.locator("#turns").locator("script, img, a, b, i").count() == 0
    assert page.title() == "Tokenray"
