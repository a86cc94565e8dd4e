import pytest

from serve_app.errors import SetupError
from serve_app.planning.gpu_memory import GIB
from serve_app.planning.machine import GPU_GB, gpu_memory


@pytest.mark.parametrize(
    ("script", "mebibytes"), [("echo 81559; echo 23034", 23034), ("echo [N/A]", 0), ("exit 9", 0)]
)
def test_a_gpus_memory_is_the_drivers_unless_it_is_stated(script, mebibytes, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(GPU_GB, raising=False)
    assert gpu_memory() == 0
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "nvidia-smi").chmod(0o700)
    assert gpu_memory() == mebibytes << 20
    monkeypatch.setenv(GPU_GB, " 79.5 ")
    assert gpu_memory() == 79.5 * GIB
    monkeypatch.setenv(GPU_GB, "80GB")
    with pytest.raises(SetupError, match="TOKENRAY_GPU_GB is '80GB', but must be a number"):
        gpu_memory()
