"""Wire protocols. Each turns its requests into a `Request`, and `Delta`s into its replies."""
