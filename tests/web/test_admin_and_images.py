"""The page adds and removes models, and sends images to one that takes them."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import ask, button, finished
from tests.support.local import Scripted, serving
from tests.support.models import llama_style_tokenizer, spec_for, tiny_model
from tests.support.vision import tiny_vision_model

pytestmark = pytest.mark.slow

SEND_FILE = """(node, [kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
    const init = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
    node.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, init));
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_vision_model(folder / "sees", "llava")
    tiny_model(folder / "reads")
    llama_style_tokenizer().save_pretrained(folder / "reads")
    (folder / "keys").write_text("sesame admin")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    spec = spec_for(folder / "sees", name="sees")
    settings = {"api_keys_file": str(folder / "keys"), "model_folders": [str(folder)]}
    with serving(spec, Scripted(spec), **settings) as server:
        yield server


@pytest.fixture
def chat(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(button(page, "Attach images")).to_be_visible()
    return page


def as_file(image, format="PNG", **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return {"name": "a", "mimeType": f"image/{format.lower()}", "buffer": data.getvalue()}


def choose(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach images").click()
    chooser.value.set_files(list(files))


def images_sent(page, text):
    with page.expect_request("**/v1/chat/completions") as request:
        answer = ask(page, text)
    finished(answer)
    parts = request.value.post_data_json["messages"][0]["content"]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def test_images_are_chosen_pasted_and_dropped_and_arrive_as_they_look(chat, server):
    attached = chat.get_by_role("list", name="Attached images").get_by_role("img")
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6  # the orientation that a phone writes
    photo = as_file(Image.new("RGB", (4000, 2000), "red"), "JPEG", exif=on_its_side)
    choose(chat, photo, {"name": "notes.png", "mimeType": "image/png", "buffer": b"text"})
    expect(chat.get_by_role("alert")).to_contain_text("notes.png is not an image")
    for count, (kind, colour) in enumerate([("paste", "blue"), ("drop", (0, 0, 0, 0))], 2):
        data = as_file(Image.new("RGBA", (8, 8), colour))["buffer"]
        chat.get_by_label("Message").evaluate(SEND_FILE, [kind, list(data)])
        expect(attached).to_have_count(count)
    button(chat, "Remove image").nth(1).click()

    server.model.script = ["a", "b"]
    photo, clear = images_sent(chat, "Look")
    assert photo.size == (768, 1536) and not photo.getexif()
    assert photo.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)
    assert clear.getpixel((0, 0)) == (255, 255, 255)
    assert server.model.jobs[-1].media
    chat.reload()
    expect(button(chat, "Attach images")).to_be_visible()
    assert images_sent(chat, "Again") == [photo, clear]


def test_a_chat_whose_images_are_too_large_to_keep_keeps_its_text(chat, server):
    chat.evaluate(
        "sessionStorage.ballast = 'a'.repeat(5 * 2 ** 20 - 20_000)"
    )  # nearly all it holds
    choose(chat, as_file(Image.effect_noise((256, 256), 100)))
    expect(button(chat, "Remove image")).to_be_visible()
    server.model.script = ["Noise"]
    assert len(images_sent(chat, "Look")) == 1
    chat.reload()
    expect(chat.locator(".user")).to_have_text("(image not kept) Look")
    expect(chat.locator(".markdown")).to_have_text("Noise")


def test_an_admin_adds_a_model_chats_with_it_and_removes_it(chat, server, folder, monkeypatch):
    def scripted(spec):
        model = Scripted(spec)
        model.script = ["From the new model"]
        return model

    monkeypatch.setattr("tests.support.local.LocalEngine", scripted)
    name = "my/new model?#<b>"

    def add(source, name):
        chat.get_by_label("Source").fill(f" {source} ")
        chat.get_by_label("Name").fill(name)
        button(chat, "Add").click()

    button(chat, "Add model").click()
    add(folder.parent, name)
    expect(chat.get_by_role("alert")).to_contain_text("model_folders")
    add(folder / "reads", "sees")
    expect(chat.get_by_role("alert")).to_contain_text("There is a model named sees already")
    chat.get_by_label("Weights").select_option("int8")
    add(folder / "reads", name)
    chat.get_by_label("Model", exact=True).select_option(name)
    config = server.manager.service.spec(name).config
    assert (config.quantize, config.autoscaling["min_replicas"]) == ("int8", 0)

    expect(button(chat, "Attach images")).to_be_hidden()
    data = as_file(Image.new("RGB", (8, 8)))["buffer"]
    chat.get_by_label("Message").evaluate(SEND_FILE, ["paste", list(data)])
    expect(chat.get_by_role("alert")).to_contain_text("does not take images")
    expect(finished(ask(chat, "a"))).to_contain_text("From the new model")

    card = chat.get_by_role("article", name=name)
    button(card, "Remove").click()
    button(chat, "Cancel").click()
    assert name in server.manager.service.cards
    button(card, "Remove").click()
    button(chat.get_by_role("dialog"), "Remove").click()
    expect(card).to_be_hidden()
    expect(chat.get_by_label("Model", exact=True)).to_have_value("sees")
    assert list(server.manager.service.cards) == ["sees"]
