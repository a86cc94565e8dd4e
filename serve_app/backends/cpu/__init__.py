"""The backend on our own CPU kernels, with no torch."""
