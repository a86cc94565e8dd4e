"""Triton kernels. Each has a namesake in `kernels.reference` that says what it computes.

None waits for the GPU or reads a tensor on the host, so CUDA graphs can capture them.
"""

from serve_app.kernels.cuda.gptq import multiply

__all__ = ["multiply"]
