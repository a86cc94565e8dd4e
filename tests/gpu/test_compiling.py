import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {"_write_kv", "_attend_to_part", "_merge_parts", "_multiply_part", "_add_parts"}
# A block's shared memory on a T4; on an A10G or L4, which have less than an A100; and on an H100.
SHARED_KIB = {75: 64, 80: 99, 90: 227}


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def compilations():
    with ThreadPoolExecutor(2) as pool:
        yield {n: pool.submit(python, "-m", "tests.gpu.compile_ahead", str(n)) for n in SHARED_KIB}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_and_fits(capability, compilations):
    lines = compilations[capability].result().splitlines()
    names, code_sizes, shared = zip(*map(json.loads, lines), strict=True)
    assert set(names) == KERNELS
    assert min(code_sizes) > 0
    assert max(shared) <= SHARED_KIB[capability] << 10


def test_the_gpu_path_imports_nothing_of_the_server():
    modules = "benchmarks.gpu, serve_app.plugins, serve_app.backends.torch.backend, tests.conftest"
    absent = "dict.fromkeys(['ray', 'pydantic', 'llguidance', 'fastapi', 'cachetools'])"
    assert (
        python("-c", f"import sys; sys.modules |= {absent}; import {modules}; print('ok')")
        == "ok\n"
    )
