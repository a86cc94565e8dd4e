"""CPU kernels, compiled by Numba for the host.

Every kernel is batch-invariant: a row's arithmetic, and its order, never depend on the other
rows, on how a prompt was chunked or on the number of threads.
"""
