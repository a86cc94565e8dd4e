import pytest

from tests.support.stores import local_store


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    with local_store(tmp_path_factory.mktemp("node"), monkeypatch) as store:
        yield store
