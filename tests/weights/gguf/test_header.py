import io
import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import SetupError
from serve_app.weights.gguf.header import read_header
from tests.support.gguf_files import random_model, write_gguf

HUGE = 1 << 40
LIES = [0, 1, 9, 255, 2**16, 2**31, 2**32 - 1, 2**32, HUGE, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = random_model(vocab_size=264, num_hidden_layers=1)
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", model, [Type.Q4_0, Type.F16])


class Zeros(io.BytesIO):
    """Some bytes, and then as many zeros as are asked for."""

    def read(self, count):
        return super().read(count).ljust(count, b"\0")


def read(content, size=None):
    return read_header(Zeros(content), len(content) if size is None else size, "m.gguf")


def text(content):
    return struct.pack("<Q", len(content)) + content


def header(*entries, tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(entries)


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def test_it_reads_what_the_gguf_package_reads(path):
    ours, theirs = read(path.read_bytes()), gguf.GGUFReader(path)
    assert {
        name: (t.shape[::-1], t.type, t.offset, t.nbytes) for name, t in ours.tensors.items()
    } == {t.name: (tuple(t.shape), t.tensor_type, t.data_offset, t.n_bytes) for t in theirs.tensors}
    assert {key: np.asarray(value).tolist() for key, value in ours.metadata.items()} == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
    }


@given(data=st.data())
def test_a_file_that_is_cut_anywhere_is_refused(path, data):
    content = path.read_bytes()
    end = data.draw(st.integers(0, 6000) | st.integers(0, len(content) - 1))
    with pytest.raises(SetupError, match=r"cut short|not a GGUF file"):
        read(content[:end])


@settings(max_examples=300)
@given(data=st.data())
def test_whatever_a_header_says_its_tensors_lie_in_the_file_or_it_is_refused(path, data):
    content = bytearray(path.read_bytes())
    length = min(info.offset for info in read(content).tensors.values())
    places = st.integers(0, 700) | st.integers(length - 700, length)  # not the tokens between
    for place, lie in data.draw(st.lists(st.tuples(places, st.sampled_from(LIES)), max_size=3)):
        width = 4 if lie < 2**32 else 8
        content[place : place + width] = lie.to_bytes(width, "little")
    with suppress(SetupError):
        for info in read(content).tensors.values():
            assert 0 < info.offset < info.offset + info.nbytes <= len(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG", "is not a GGUF file"),
        (header(version=1), "has version 1"),
        (header(version=3 << 24), "is big-endian"),
        (header(tensors=1 << 30), "claims to list 1073741824 tensors"),
        (header(keys=1 << 30), "claims to list 1073741824 keys"),
        (header(keys=2), "listed twice"),
        (header(struct.pack("<Q", 1 << 35), keys=1), "longer than 64 MiB"),
        (header(text(b"k"), struct.pack("<IIQ", 9, 8, 1 << 30), keys=1), "1073741824 strings"),
        (header(text(b"k"), struct.pack("<IIQ", 9, 12, 1 << 30), keys=1), "longer than 64 MiB"),
        (header(text(b"k"), struct.pack("<IIQ", 9, 12, 1 << 60), keys=1), "goes past its end"),
        (header(text(b"k"), struct.pack("<IIQ", 9, 9, 1), keys=1), "the unknown type 9"),
        (header(text(b"general.alignment"), struct.pack("<II", 4, 0), keys=1), "no power of two"),
        (header(tensor(shape=(1,) * 5), tensors=1), "has 5 dimensions"),
        (header(tensor(kind=999), tensors=1), "the unknown type 999"),
        (header(tensor(shape=(48,), kind=2), tensors=1), r"Q4_0 has the shape \[48\]"),
        (header(tensor(shape=(2**63, 2**63)), tensors=1), "its tensors need"),
        (header(tensor(offset=8), tensors=1), "not aligned"),
        (header(tensor(), tensor(b"u", offset=96), tensors=2), "its tensors overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lie_in_a_terabyte_is_refused_in_little_memory(content, message):
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match=message):
            read(content, HUGE)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
