import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest

from serve_app.backends.cpu import disk_cache, weights
from tests.support.models import GPTQ, engine_for, logits_in_chunks, tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(folder, attention_bias=True, hidden_size=60, intermediate_size=77, head_dim=20)
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A folder of the test's own, that takes tiny models too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(disk_cache, "_SMALLEST_BYTES", 0)
    return tmp_path / "caches" / "tokenray" / "weights"


@pytest.fixture
def packs(monkeypatch):
    """Grows by one whenever weights are packed."""
    calls, pack = [], weights._pack
    monkeypatch.setattr(weights, "_pack", lambda *args: calls.append(1) or pack(*args))
    return calls


def logits(folder, quantize="int4"):
    return logits_in_chunks(engine_for(folder, quantize=quantize).runner, [5, 6, 7, 200])


@pytest.mark.parametrize("kind", ["int4", "int8", "tied", "act-order"])
def test_the_second_start_packs_nothing(kind, model, tmp_path, packs):
    if kind == "tied":
        tiny_model(tmp_path, tie_word_embeddings=True)
    start = {"tied": [tmp_path], "act-order": [GPTQ["llama-4bit-g128-act-short-group"], "none"]}
    first, second = (logits(*start.get(kind, [model, kind])) for _ in range(2))
    assert np.array_equal(first, second)
    assert len(packs) == 1


def test_tiny_models_and_floats_are_not_kept(model, cache, monkeypatch):
    logits(model, "none")
    monkeypatch.setattr(disk_cache, "_SMALLEST_BYTES", 1 << 20)
    logits(model)
    assert not cache.exists()


def test_other_weights_settings_or_code_are_packed_anew(tmp_path, cache, packs, monkeypatch):
    tiny_model(tmp_path)
    before, file = logits(tmp_path), tmp_path / "model.safetensors"
    stat, content = file.stat(), file.read_bytes()
    file.write_bytes(
        content[:-9000] + content[-9000:-300].replace(b"\x3d", b"\x3c") + content[-300:]
    )
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.array_equal(logits(tmp_path), before)
    monkeypatch.setattr(disk_cache, "_PACKING_CODE", disk_cache._PACKING_CODE[1:])
    logits(tmp_path)
    assert (len(packs), len([*cache.iterdir()])) == (3, 1)
    logits(tmp_path, "int8")
    assert (len(packs), len([*cache.iterdir()])) == (4, 2)


DAMAGE = {
    "empty": lambda data: b"",
    "only the key": lambda data: data[:32],
    "truncated": lambda data: data[: len(data) // 2],
    "longer": lambda data: data + bytes(12),
    "a flipped bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "a wrong length": lambda data: data[:-8] + b"\xff" * 4 + data[-4:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(damage, model, cache, packs):
    want = logits(model)
    [entry] = cache.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert np.array_equal([logits(model), logits(model)], [want, want])
    assert len(packs) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(model, cache, monkeypatch, caplog):
    def fill_the_disk(file, *args):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(disk_cache, "write_matrices", fill_the_disk)
    want = logits(model)
    cache.rmdir()  # so nothing was left in it
    cache.write_text("not a folder")
    assert np.array_equal(logits(model), want)
    assert caplog.text.count("Cannot cache the weights") == 2


def test_two_replicas_write_at_once(model, cache, packs, monkeypatch):
    both, write = Barrier(2, timeout=60), disk_cache.write_matrices
    monkeypatch.setattr(disk_cache, "write_matrices", lambda *a: (both.wait(), write(*a)))
    with ThreadPoolExecutor(2) as replicas:
        first, second = replicas.map(logits, [model] * 2)
    assert np.array_equal([logits(model)] * 2, [first, second])
    assert (len(packs), len([*cache.iterdir()])) == (2, 1)


def test_old_entries_go_and_then_the_least_recently_used(model, cache, monkeypatch):
    def names_after_a_start(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
        logits(model)
        ours = [file for file in cache.iterdir() if file.name not in days]
        for file in ours:
            file.unlink()
        return sorted(file.name for file in cache.iterdir()), len(ours)

    days = {"a.weights": 40, "b.weights": 9, "c.weights": 2, "d.partial": 1, "e.partial": 0}
    cache.mkdir(parents=True)
    for name, age in days.items():
        (cache / name).write_bytes(bytes(1 << 20))
        os.utime(cache / name, (time.time() - age * 86400,) * 2)
    assert names_after_a_start(free=1 << 30) == (["b.weights", "c.weights", "e.partial"], 1)
    assert names_after_a_start(free=5 << 20) == (["c.weights", "e.partial"], 1)
    (cache / "c.weights").unlink()
    assert names_after_a_start(free=1000) == (["e.partial"], 0)
