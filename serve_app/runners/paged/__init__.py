"""Any transformers decoder that can be packed, with our paged attention in place of its own."""
