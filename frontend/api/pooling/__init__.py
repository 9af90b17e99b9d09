"""Embeddings and reranking: the requests that are answered with numbers, and not with tokens."""
