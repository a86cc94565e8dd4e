from types import SimpleNamespace

import pytest

from serve_app.weights.files import ModelFiles
from serve_app.weights.summary import WeightsSummary, summarize


@pytest.mark.parametrize(
    ("name", "format", "quantization"),
    [
        ("Qwen3-8B-Q4_K_M.gguf", "gguf", "Q4_K_M"),
        ("q2b.bf16-00001-of-00002.gguf", "gguf", "BF16"),
        ("sha256-f32", "gguf", ""),
        ("pytorch_model.bin", "pytorch", ""),
    ],
)
def test_what_a_name_tells(name, format, quantization, tmp_path):
    (tmp_path / name).write_bytes(b"abc")
    summary = summarize(SimpleNamespace(paths=[tmp_path / name]))
    assert (summary.format, summary.size, summary.quantization) == (format, 3, quantization)


def test_weights_that_are_damaged_or_elsewhere_fail_no_listing(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"abc")
    for files in (ModelFiles(str(tmp_path)), ModelFiles("s3://models/a", "0" * 32)):
        assert summarize(files) == WeightsSummary()
