"""Embedders and rerankers. They take each input whole and keep no KV, so they have an engine of their own."""
