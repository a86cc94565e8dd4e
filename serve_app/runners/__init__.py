"""What the engine runs: a family on a backend, or else a model of transformers."""
