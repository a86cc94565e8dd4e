"""Embeddings and reranking, in the shapes of several APIs."""
