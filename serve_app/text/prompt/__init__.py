"""From a request's prompt to token ids. This runs in the tokenizer deployment."""
