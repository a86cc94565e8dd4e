"""Llama-shaped decoders on our own CPU kernels, with no torch."""
