"""Triton kernels. Each has a namesake in `kernels.reference` that says what it computes.

None waits for the GPU or reads a tensor on the host, so CUDA graphs can capture them.
"""

from serve_app.kernels.cuda.attention import attend, write_kv
from serve_app.kernels.cuda.gptq import multiply

__all__ = ["attend", "multiply", "write_kv"]
