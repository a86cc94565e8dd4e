"""Images in chat messages: data URLs, and http(s) URLs on hosts that the config lists."""

import base64
import io
import time
import warnings
from collections.abc import Collection
from urllib.parse import unquote

import requests
from PIL import Image, ImageOps
from urllib3.exceptions import HTTPError

from serve_app.errors import RequestError, first_line

MAX_BYTES = 16 << 20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_FETCH_S = 10


def load_image(url: str, hosts: Collection[str], max_pixels: int) -> Image.Image:
    data = _from_data_url(url) if url[:5].lower() == "data:" else _fetch(url, hosts)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    except Image.DecompressionBombError:
        raise _refusal(f"has more than {max_pixels} pixels") from None
    except Exception:  # each of Pillow's decoders has its own errors
        raise _refusal(f"is damaged, or is not {', '.join(_FORMATS)}") from None
    # Dropping transparency would turn black text on a clear ground all black.
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _from_data_url(url: str) -> bytes:
    text = unquote(url.partition(",")[2]).replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "==")  # line breaks are skipped, and padding is optional
    except ValueError:
        raise _refusal("is not valid base64") from None


def _fetch(url: str, hosts: Collection[str]) -> bytes:
    # By its start, since URL parsers disagree about such things as backslashes and user names.
    allowed = tuple(f"{scheme}://{host}/" for host in hosts for scheme in ("http", "https"))
    if not url.lower().startswith(allowed):
        raise _refusal("must be a data URL, or on a host listed in this model's image_hosts")
    data = bytearray()
    deadline = time.monotonic() + _FETCH_S
    try:
        with requests.get(url, stream=True, allow_redirects=False, timeout=_FETCH_S) as reply:
            if reply.status_code != 200:
                raise _refusal(f"could not be fetched: its host answered {reply.status_code}")
            while part := reply.raw.read1(1 << 16, decode_content=True):
                data += part
                if len(data) > MAX_BYTES or time.monotonic() > deadline:
                    raise _refusal(
                        f"is above {MAX_BYTES} bytes, or took over {_FETCH_S} s to fetch"
                    )
    except (OSError, HTTPError) as error:
        raise _refusal(f"could not be fetched: {first_line(error)}") from None
    return bytes(data)


def _refusal(problem: str) -> RequestError:
    return RequestError(f"An image in 'messages' {problem}.", "messages")
