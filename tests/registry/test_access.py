"""What the API may ask for. Nothing here is fetched or read."""

import pytest

from serve_app.config import ModelConfig, parse_config
from serve_app.errors import ForbiddenError
from serve_app.registry.access import check_allowed


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("models/good", "models-secret", "owner/local"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "models/link").symlink_to(tmp_path / "models-secret")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))


def check(entry, configured=None, folders=("models",)):
    places = {"model_folders": folders, "model_buckets": ["s3://bucket/llm", "gs://whole"]}
    config = parse_config({"models": [{"source": "unused"}], **places})
    entry = ModelConfig(**{"source": "owner/name"} | entry)
    check_allowed(entry, config, configured and ModelConfig(**configured))


def is_allowed(*arguments, **options):
    try:
        check(*arguments, **options)
    except ForbiddenError:
        return False
    return True


INSIDE = [
    "owner/name",
    "owner/name-GGUF:Q4_K_M",
    "./models/good",
    "s3://bucket/llm/a",
    "gs://whole",
]
OUTSIDE = [
    "/etc",
    "~",
    "models-secret",
    "models/../models-secret",
    "models/link",
    "owner/local",
    "owner/shard-00002-of-00002.gguf",
    "ollama:llama3",
    "s3://bucket/llm-secret",
    "s3://bucket/llm/../other",
    "s3://other/llm",
    "file:///etc",
    "a\0b",
    "~no-such-user/model",
]


@pytest.mark.parametrize("key", ["source", "tokenizer", "draft", "adapters"])
def test_every_key_that_names_files_stays_within_the_config(key):
    def entry(location):
        return {key: {"a": location} if key == "adapters" else location}

    assert [place for place in INSIDE + OUTSIDE if is_allowed(entry(place))] == INSIDE


def test_ollamas_store_is_a_folder_like_any_other():
    assert is_allowed({"source": "ollama:llama3:8b"}, folders=["store"])


def test_a_template_is_text_or_a_file_within_the_folders():
    templates = ["{{ messages }}", "models/t.jinja", "keys.txt", "/etc/passwd"]
    assert [is_allowed({"chat_template": t}) for t in templates] == [True, True, False, False]


@pytest.mark.parametrize(
    "setting",
    [
        {"trust_remote_code": True},
        {"runner": "package.module:Runner"},
        {"autoscaling": {"policy": {"policy_function": "package.module:policy"}}},
        {"image_hosts": ["images.example"]},
        {"source": "/srv/model"},
    ],
)
def test_only_the_config_grants_these_and_its_model_keeps_them(setting):
    with pytest.raises(ForbiddenError, match=next(iter(setting))):
        check(setting)
    configured = {"source": "owner/name"} | setting
    assert is_allowed(setting | {"adapters": {"a": "owner/adapter"}}, configured)


@pytest.mark.parametrize("key", ["source", "revision", "tokenizer", "draft"])
def test_trust_does_not_pass_to_other_code(key):
    trusted = {"source": "owner/name", "trust_remote_code": True}
    assert not is_allowed(trusted | {key: "owner/other"}, trusted)
