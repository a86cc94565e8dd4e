"""How checkpoints store linear modules: a file for each format."""
