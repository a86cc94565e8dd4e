"""What runners need on a GPU: its share of memory, and the place of each layer."""
