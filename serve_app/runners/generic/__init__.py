"""Any transformers model that can generate, with its own cache, a sequence at a time."""
