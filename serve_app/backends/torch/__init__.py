"""The backend on torch: CUDA and MPS, and CPU tensors for checking. The fallback shares it."""
