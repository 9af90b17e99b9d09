"""The transformers path: generation with a model that our own decoder cannot run."""
