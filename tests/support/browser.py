"""The page in a headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@contextmanager
def headless_chromium():
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("the page's tests need `chromium` on PATH")
    assert chromium, "CI must install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@contextmanager
def strict_page(browser):
    """It fails the test on an uncaught error, a breach of its policy, or a request elsewhere."""
    faults, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert faults == []
        assert [url for url in urls if not url.startswith((page.url, "data:"))] == []


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def figure(page, model, name):
    card = page.get_by_role("article", name=model, exact=True)
    return card.get_by_role("figure", name=name).locator("strong")
