import base64
import http.server
import threading

import pytest
from PIL import Image

from serve_app.config import Limits
from serve_app.errors import RequestError
from serve_app.text.prompt import images
from tests.support.vision import data_url, encoded, picture

PNG = encoded(picture(0))


def load_image(url, hosts):
    return images.load_image(url, hosts, Limits().image_pixels)


@pytest.mark.parametrize(
    "text",
    [
        base64.encodebytes(PNG),
        base64.urlsafe_b64encode(PNG).rstrip(b"="),
        base64.b64encode(PNG).replace(b"+", b"%2B"),
    ],
)
def test_base64_as_people_write_it(text):
    image = load_image(f"data:image/jpeg;base64,{text.decode()}", [])
    assert image.tobytes() == picture(0).tobytes()


def test_transparency_becomes_white():
    clear = Image.new("RGBA", (1, 1), (0, 0, 0, 0))
    assert load_image(data_url(encoded(clear)), []).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(PNG[:60]), "is damaged"),
        (data_url(encoded(picture(0), "TIFF")), "is not PNG"),
        (data_url(encoded(Image.new("1", (7000, 7000)))), "has more than 40000000 pixels"),
        ("data:image/png;base64,A", "not valid base64"),
        (__file__, "must be a data URL"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_image_is_the_requests_error(url, message):
    with pytest.raises(RequestError, match=message):
        load_image(url, [])


@pytest.fixture
def host():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(PNG)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}", server.paths
        server.shutdown()


def test_only_listed_hosts_are_fetched_and_no_redirect_is_followed(host):
    name, paths = host
    for url, hosts in ((f"http://{name}/a", []), (f"http://listed@{name}/a", ["listed"])):
        with pytest.raises(RequestError, match="image_hosts"):
            load_image(url, hosts)
    assert load_image(f"http://{name}/picture", [name]).size == (5, 4)
    with pytest.raises(RequestError, match="answered 302"):
        load_image(f"http://{name}/moved", [name])
    assert paths == ["/picture", "/moved"]
