"""What the paged and generic runners share: a transformers model on our linear layers."""
