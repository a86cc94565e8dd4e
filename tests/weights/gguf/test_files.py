import json
import os
import pickle
import subprocess
import sys

import pytest
from huggingface_hub import constants

from serve_app.errors import SetupError
from serve_app.plan import loaded_size
from serve_app.weights.gguf.files import locate_model
from serve_app.weights.storage import disk_use, pull, remove_files
from tests.support.cli import refusal, rows, run
from tests.support.gguf_files import random_model, write_gguf
from tests.support.models import check_greedy, engine_for, spec_for, tiny_model
from tests.support.stores import REPOSITORY, contents

SHARDS = [f"Q8_0/M-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture
def hub(store, model, tmp_path):
    """A repository with three models, one of them in shards."""
    (tmp_path / "Q8_0").mkdir()
    write_gguf(tmp_path / "Q8_0/M-Q8_0.gguf", model, shard_tensors=11)
    write_gguf(tmp_path / "M-Q4_K_M.gguf", model)
    store.put(contents(tmp_path) | {"M-F16.gguf": b"unwanted"})
    return store


def test_a_hub_model_is_planned_from_its_header_and_then_fetched_alone(hub, model):
    spec = pickle.loads(pickle.dumps(spec_for(f"{REPOSITORY}:q8_0")))  # as a replica gets it
    assert loaded_size(spec) == 4 * model.num_parameters()
    assert disk_use(spec.files).downloaded == 0
    check_greedy(model, engine_for(f"{REPOSITORY}:q8_0"))
    assert set(hub.reads) == set(SHARDS)
    assert disk_use(spec.files).downloaded == sum(len(hub.objects[name]) for name in SHARDS)


@pytest.mark.parametrize("source", [f"hf.co/{REPOSITORY}:Q8_0", f"{REPOSITORY}/{SHARDS[1]}"])
def test_other_names_for_it(source, hub):
    assert locate_model(source) == locate_model(f"{REPOSITORY}:Q8_0")


def test_once_fetched_it_needs_no_hub_and_removing_it_spares_the_others(hub, model, monkeypatch):
    kept, removed = (locate_model(f"{REPOSITORY}:{name}") for name in ("Q4_K_M", "Q8_0"))
    for files in (kept, removed):
        pull(files, lambda done, total: None)
    remove_files(removed)
    blobs = contents(kept.snapshot.path.parents[1] / "blobs")
    assert list(blobs.values()) == [hub.objects["M-Q4_K_M.gguf"]]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check_greedy(model, engine_for(f"{REPOSITORY}:Q4_K_M"))


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (":Q2_K", "has no file for Q2_K; name one of M-F16.gguf, M-Q4_K_M.gguf, Q8_0/"),
        (":F16", "M-F16.gguf is not a GGUF file"),
        ("/other.gguf", "has no other.gguf"),
        ("/../other.gguf", "names no file in a repository"),
    ],
)
def test_a_wrong_name_on_the_hub(ending, message, hub):
    with pytest.raises(SetupError, match=message):
        spec_for(REPOSITORY + ending)


def test_a_model_in_ollamas_store_is_read_in_place(model, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    manifest = tmp_path / "manifests/registry.ollama.ai/library/tiny/1b"
    for folder in (manifest.parent, tmp_path / "blobs"):
        folder.mkdir(parents=True)
    write_gguf(tmp_path / f"blobs/sha256-{'0' * 64}", model)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'0' * 64}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    before = contents(tmp_path)
    check_greedy(model, engine_for("ollama:tiny:1b"))
    remove_files(locate_model("ollama:tiny:1b"))
    assert contents(tmp_path) == before


def test_a_folder_means_its_gguf_model_unless_it_has_other_weights(model, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model)
    assert locate_model(str(tmp_path)).paths == [path]
    tiny_model(tmp_path)
    assert locate_model(str(tmp_path)).folder() == tmp_path


def test_a_file_that_is_replaced_is_read_anew(model, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model)
    before = path.stat()
    assert spec_for(path).card.max_context == 256
    write_gguf(path, model, keys={"llama.context_length": 128})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert spec_for(path).card.max_context == 128


def test_other_models_need_no_gguf_package():
    script = "import sys; sys.modules['gguf'] = None; import serve_app.assemble"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_check_names_a_missing_renamed_or_short_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf(tmp_path / "m.gguf", model, shard_tensors=11)
    first, second = sorted(tmp_path.iterdir())
    assert rows(run("check", first.name))[0][1:4] == ["fused", "cpu", "256"]
    second.write_bytes(second.read_bytes()[:-100])
    assert f"{second} is cut short" in refusal("check", first.name)
    second.unlink()
    assert f"there is no file {second}" in refusal("check", first.name)
    assert "is shard 1 of 2, but its name" in refusal("check", first.rename("whole.gguf"))
