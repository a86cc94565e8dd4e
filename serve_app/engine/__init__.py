"""Continuous batching for one model, in a plain process: nothing here knows Ray."""
