"""Runners compute logits. They are the only code that knows what a model is made of."""
