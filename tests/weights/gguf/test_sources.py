import json

import pytest

from serve_app.errors import SetupError
from serve_app.weights.gguf.sources import choose, ollama_blob

REPOSITORY = [
    "README.md",
    "M-F16.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-Q6_K.gguf",
    "M-Q6_K_L.gguf",
    "M-IQ4_XS.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "m.q5_k_m.gguf",
    "mmproj-F16.gguf",
]
DIGEST = "ab" * 32


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("Q6_K", "M-Q6_K.gguf"),
        ("F16", "M-F16.gguf"),
        ("Q5_K_M", "m.q5_k_m.gguf"),
        ("Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_quantization_names_one_model(quantization, name):
    assert choose("it", REPOSITORY, quantization) == name


@pytest.mark.parametrize(
    ("names", "quantization", "message"),
    [
        (REPOSITORY, "Q4_XS", "no file for Q4_XS; name one of M-F16.gguf, "),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0", "several files for Q4_0; name one of a-Q4_0"),
        (["a-Q8_0.gguf"], "Q4_0", "no file for Q4_0"),
        (["mmproj.gguf"], None, "has no GGUF model"),
    ],
)
def test_otherwise_the_choices_are_listed(names, quantization, message):
    with pytest.raises(SetupError, match=message):
        choose("it", names, quantization)


def layer(kind, digest=f"sha256:{DIGEST}"):
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest}


@pytest.fixture
def add_manifest(tmp_path, monkeypatch):
    def add(name, layers):
        manifest = tmp_path / "manifests" / name
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": layers}))

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return add


@pytest.mark.parametrize(
    ("source", "manifest"),
    [
        ("ollama:llama3.2:1b", "registry.ollama.ai/library/llama3.2/1b"),
        ("ollama:llama3.2", "registry.ollama.ai/library/llama3.2/latest"),
        ("ollama:me/mine:v2", "registry.ollama.ai/me/mine/v2"),
        ("ollama:hf.co/me/M-GGUF:Q4_K_M", "hf.co/me/M-GGUF/Q4_K_M"),
    ],
)
def test_ollamas_names(source, manifest, add_manifest, tmp_path):
    add_manifest(manifest, [layer("template", "sha256:0"), layer("model")])
    assert ollama_blob(source) == tmp_path / "blobs" / f"sha256-{DIGEST}"


@pytest.mark.parametrize(
    ("source", "layers", "message"),
    [
        ("ollama:other", [], "has no 'other'; pull it with Ollama, or set OLLAMA_MODELS"),
        (f"ollama:{'m' * 300}", [], "has no 'mmm"),
        ("ollama:../m", [], "is not of the form ollama:NAME:TAG"),
        ("ollama:m", [], "is not one GGUF file"),
        ("ollama:m", [layer("model", "../../elsewhere")], "is not one GGUF file"),
        ("ollama:m", [layer("model"), layer("adapter")], "has a GGUF adapter"),
        ("ollama:m", None, "is not one of Ollama's manifests"),
    ],
)
def test_what_ollamas_store_cannot_give(source, layers, message, add_manifest):
    add_manifest("registry.ollama.ai/library/m/latest", layers)
    with pytest.raises(SetupError, match=message):
        ollama_blob(source)
