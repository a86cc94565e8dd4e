"""Having the CPU kernels compiled beside the rest of a first start."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from serve_app.catalog import ModelSpec, is_quantized
from serve_app.errors import SetupError
from serve_app.kernels.cpu.cache_folder import cache_folder
from serve_app.launcher.worker import die_with_parent
from serve_app.plan import usable_runners
from serve_app.runners.registry import FUSED


def compile_ahead(specs: Sequence[ModelSpec], stack: ExitStack) -> None:
    """A replica waits for this process if it has begun, and else compiles for itself."""
    if any(cache_folder().rglob("*run_program*.nbi")):
        return
    fused = [spec for spec in specs if _is_fused(spec)]
    if not fused or fused[0].config.bfloat16_products:  # only loading tells what that compiles
        return
    command = [sys.executable, "-m", "serve_app.backends.cpu.precompile"]
    process = subprocess.Popen(
        command + ["quantized"] * is_quantized(fused[0].config),
        stderr=subprocess.DEVNULL,  # whatever fails here fails in the replica too, which says why
        preexec_fn=die_with_parent,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    threading.Thread(target=process.wait, daemon=True).start()  # or it would stay as a zombie


def _is_fused(spec: ModelSpec) -> bool:
    try:
        return usable_runners(spec) == [FUSED]
    except SetupError:  # its replica will say so
        return False
