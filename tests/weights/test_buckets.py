import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from serve_app.errors import SetupError
from serve_app.text.encoder import Encoder
from serve_app.types import Text
from serve_app.weights import buckets
from serve_app.weights.files import ModelFiles
from serve_app.weights.storage import disk_use
from tests.support.models import (
    adapt,
    engine_for,
    llama_style_tokenizer,
    logits_in_chunks,
    spec_for,
    tiny_model,
)
from tests.support.stores import contents

SMALL = {"config.json": b"{}", "1_Pooling/config.json": b"[]", "empty ü%20.txt": b""}
MODEL = SMALL | {"model.safetensors": random.Random(0).randbytes(4500)}


@pytest.fixture(params=["s3", "gs"])
def source(request, store, monkeypatch):
    monkeypatch.setattr(buckets, "_PIECE_BYTES", 1000)
    store.put(MODEL | {"pytorch_model.bin": b"x", "checkpoint-1/config.json": b"x"}, "a/b/")
    store.put({"config.json": b"another model's"}, "a/b2/")
    return f"{request.param}://models/a/b"


def test_weights_come_only_when_they_are_needed(source, store):
    files = ModelFiles.locate(source + "/")
    assert files == ModelFiles.locate(source) == ModelFiles.locate(source, files.commit)
    assert contents(files.folder()) == SMALL
    assert contents(files.weights_folder()) == MODEL
    store.objects.clear()  # a replica that restarts does not need the bucket
    assert files.folder() == files.weights_folder()


def test_pieces_come_in_parallel_and_once_for_all_replicas(source, store):
    dense = {"2_Dense/model.safetensors": b"d"}
    store.put(dense, "a/b/")
    files = ModelFiles.locate(source)
    files.folder()
    connections = 5 if source.startswith("s3") else 1  # for the one file of weights
    pieces = threading.Barrier(connections + 1, timeout=30)

    def wait_for_all_pieces(key):
        if key.endswith(".safetensors"):
            pieces.wait()

    store.before_read = wait_for_all_pieces
    with ThreadPoolExecutor(3) as replicas:
        folders = [*replicas.map(ModelFiles.weights_folder, [files] * 3)]
    assert [contents(folder) for folder in folders] == [MODEL | dense] * 3
    assert store.reads.count("a/b/model.safetensors") == connections


def test_a_failure_leaves_nothing(source, store):
    files = ModelFiles.locate(source)
    files.folder()
    store.before_read = lambda key: 403 if key.endswith(".safetensors") else None
    with pytest.raises(SetupError, match=f"cannot fetch '{source}'"):
        files.weights_folder()
    assert disk_use(files).downloaded == sum(map(len, SMALL.values()))
    store.before_read = lambda key: None
    assert contents(files.weights_folder()) == MODEL


def test_what_a_killed_process_left_is_not_used(source):
    files = ModelFiles.locate(source)
    left = files.checkpoint_path.with_suffix(".partial")
    left.mkdir(parents=True)
    (left / "model.safetensors").write_bytes(bytes(9000))
    assert contents(files.weights_folder()) == MODEL


@pytest.mark.parametrize("midway", [False, True])
def test_no_replica_gets_another_version(source, store, midway):
    files = ModelFiles.locate(source)
    files.folder()
    newer = {"model.safetensors": bytes(4500)}
    if midway:
        store.before_read = lambda key: store.put(newer, "a/b/")
    else:
        store.put(newer, "a/b/")
    with pytest.raises(SetupError, match="have changed"):
        files.weights_folder()
    store.before_read = lambda key: None
    assert contents(ModelFiles.locate(source).weights_folder()) == MODEL | newer


def test_files_that_are_no_part_of_the_model_do_not_change_it(source, store):
    files = ModelFiles.locate(source)
    store.put({"README.md": b"x", "../../../config.json": b"x"}, "a/b/")
    assert ModelFiles.locate(source) == files


@pytest.mark.parametrize("ending", ["/c", "/config.json"])
def test_a_source_without_a_model(source, ending):
    with pytest.raises(SetupError, match=r"holds no model|cannot fetch"):
        ModelFiles.locate(source + ending)


@pytest.mark.parametrize(
    "bad", ["s3://", "s3://key:secret@models/a", "gs://models/a/../b", "s3://models/a?secret=1"]
)
def test_a_source_is_only_a_path(bad, store):
    with pytest.raises(SetupError, match="s3://BUCKET/FOLDER") as raised:
        ModelFiles.locate(bad)
    assert "secret" not in str(raised.value)


def test_a_revision_or_no_pyarrow(store, monkeypatch):
    with pytest.raises(SetupError, match="has no revision"):
        ModelFiles.locate("s3://models/a", "../main")
    monkeypatch.setitem(sys.modules, "pyarrow.fs", None)
    with pytest.raises(SetupError, match=r"tokenray\[buckets\]"):
        ModelFiles.locate("s3://models/a")


def test_a_model_its_adapter_and_its_tokenizer_load(store, tmp_path):
    adapt(tiny_model(tmp_path / "model"), tmp_path / "adapter", target_modules=["q_proj"])
    llama_style_tokenizer().save_pretrained(tmp_path / "tokenizer")
    store.put(contents(tmp_path))

    def results(root):
        engine = engine_for(f"{root}/model", adapters={"a": f"{root}/adapter"})
        encoder = Encoder(spec_for(f"{root}/model", tokenizer=f"{root}/tokenizer"))
        return logits_in_chunks(engine.runner, [5, 6], adapter="a"), encoder.tokenize(Text("ab"))

    np.testing.assert_equal(results("s3://models"), results(tmp_path))
