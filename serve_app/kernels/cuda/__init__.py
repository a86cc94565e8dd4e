"""Triton kernels. Each has a namesake in `reference.py`, `packed.py` or `sampling.py` beside this
package, which says what it computes.

None waits for the GPU or reads a tensor on the host, so CUDA graphs can capture them.
"""
