"""Runners on the modules of transformers: the fallback, and the base of plug-ins."""
