import pytest
from huggingface_hub import constants

from serve_app.backends.cpu import disk_cache
from serve_app.errors import SetupError
from serve_app.weights.files import ModelFiles
from serve_app.weights.storage import DiskUse, disk_use, pull, remove_files
from tests.support.models import engine_for, tiny_model
from tests.support.stores import REPOSITORY, contents

SMALL = {"config.json": b"{}", "additional_chat_templates/rag.jinja": b"{{ x }}"}
WEIGHTS = {"model.safetensors": b"w" * 5000, "2_Dense/model.safetensors": b"d" * 100}
UNWANTED = {"model.fp16.safetensors": b"x", "onnx/config.json": b"y"}
each_source = pytest.mark.parametrize("source", [REPOSITORY, "s3://models", "gs://models"])


@each_source
def test_pull_counts_up_to_the_whole(source, store):
    store.put(SMALL | WEIGHTS | UNWANTED)
    counts = []
    folder = pull(ModelFiles.locate(source), lambda *count: counts.append(count))
    assert contents(folder) == SMALL | WEIGHTS
    done, totals = zip(*counts, strict=True)
    assert {*totals} == {done[-1]} and done[-1] in (5100, 5109)  # with the small files, or not
    assert [*done] == sorted(done) and len({*done}) > 2


@each_source
def test_an_interrupted_pull_leaves_no_half_file(source, store, tmp_path_factory):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    store.put(SMALL | WEIGHTS)
    files = ModelFiles.locate(source)
    with pytest.raises(KeyboardInterrupt):
        pull(files, interrupt)
    assert contents(files.folder()) == SMALL
    assert not [*tmp_path_factory.getbasetemp().glob("node*/**/*.incomplete")]
    assert contents(pull(files, lambda *count: None)) == SMALL | WEIGHTS


@pytest.mark.parametrize("kind", ["hub", "bucket", "folder"])
def test_removing_frees_one_model_and_spares_a_users_folder(kind, store, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SMALLEST_BYTES", 0)
    for name in ("model", "other"):
        tiny_model(tmp_path / name)
    own = contents(tmp_path / "model")
    store.put(own)
    source = {"hub": REPOSITORY, "bucket": "s3://models", "folder": str(tmp_path / "model")}[kind]
    files, other = ModelFiles.locate(source), ModelFiles.locate(str(tmp_path / "other"))
    engine_for(other.source, quantize="int8")
    for quantize in ("int8", "int4"):
        engine_for(source, quantize=quantize)
    used, others = disk_use(files), disk_use(other)
    assert used.packed > others.packed > 0
    assert (
        used.downloaded == 0 if kind == "folder" else used.downloaded >= sum(map(len, own.values()))
    )
    for _ in range(2):
        remove_files(files)
    assert (disk_use(files), disk_use(other)) == (DiskUse(0, 0), others)
    assert contents(tmp_path / "model") == own
    assert contents(files.weights_folder()) == own


def test_removing_a_commit_spares_the_next(store):
    store.put(SMALL | WEIGHTS)
    old = ModelFiles.locate(REPOSITORY)
    old.weights_folder()
    store.put({"config.json": b"{ }"})
    folder = ModelFiles.locate(REPOSITORY).weights_folder()
    remove_files(old)
    assert contents(folder) == store.objects


@pytest.mark.parametrize("has_listing", [True, False])
def test_offline_the_hubs_cache_serves(has_listing, store, monkeypatch):
    store.put(SMALL | WEIGHTS | UNWANTED)
    folder = ModelFiles.locate(REPOSITORY).weights_folder()
    if not has_listing:
        next(folder.parents[1].glob("trees/*")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelFiles.locate(REPOSITORY).weights_folder() == folder
    if has_listing:
        (folder / "model.safetensors").unlink()
        with pytest.raises(SetupError, match="could not be fetched from the hub"):
            ModelFiles.locate(REPOSITORY).weights_folder()
