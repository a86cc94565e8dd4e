"""Numeric kernels. They import nothing else of this project."""
