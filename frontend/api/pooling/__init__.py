"""The pooling routes, for embeddings and reranking, which answer with vectors or scores and generate no tokens."""
