"""The Ray Serve deployments: ingress, tokenizer and model replica."""
