"""The pooling routes, which answer with vectors or scores and generate no tokens."""
