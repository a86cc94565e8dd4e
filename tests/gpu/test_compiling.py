import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# A block's shared memory on a T4; on an A10G, which has less than an A100; on an L4; and an H100.
SHARED_KIB = {75: 64, 80: 99, 89: 99, 90: 227}
ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def compiled():
    """The kernels for each compute capability."""

    def compile_for(capability):
        lines = python("-m", "tests.gpu.compile_ahead", str(capability)).splitlines()
        return [SimpleNamespace(**json.loads(line)) for line in lines]

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SHARED_KIB, pool.map(compile_for, SHARED_KIB), strict=True))


def test_every_kernel_compiles_and_fits(compiled):
    sources = "".join(path.read_text() for path in ROOT.glob("serve_app/kernels/cuda/*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.MULTILINE))
    assert {kernel.kernel for kernel in compiled[90]} == launched
    for capability, kernels in compiled.items():
        assert [k for k in kernels if k.shared > SHARED_KIB[capability] << 10] == []


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_nothing_spills_and_loops_load_ahead(capability, compiled):
    kernels = compiled[capability]
    assert [k for k in kernels if k.spilled] == []
    assert [k for k in kernels if k.kernel in ("_attend", "_multiply") and not k.pipelined] == []
    assert sum(k.kernel == "_choose" for k in kernels) == 1  # wherever its masks begin


def test_four_bits_take_few_instructions_a_weight(compiled):
    loops = [k for k in compiled[90] if k.kernel == "_multiply" and k.case.startswith("int4")]
    assert len(loops) == 4
    assert max(k.instructions for k in loops) <= 5.5


def test_the_gpu_path_imports_nothing_of_the_server():
    modules = "benchmarks.gpu, serve_app.plugins, serve_app.backends.torch.backend, tests.conftest"
    absent = "dict.fromkeys(['ray', 'pydantic', 'llguidance', 'fastapi', 'cachetools'])"
    assert (
        python("-c", f"import sys; sys.modules |= {absent}; import {modules}; print('ok')")
        == "ok\n"
    )
