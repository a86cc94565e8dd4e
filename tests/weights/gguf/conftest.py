import pytest

from serve_app.weights.gguf import files


@pytest.fixture(autouse=True)
def small_files(tmp_path_factory, monkeypatch):
    """The folders that are made from GGUF files stay out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(files, "cache_folder", lambda kind: folder / kind)
    return folder
