"""Bookkeeping for the KV cache: block ids, hashes and block tables. It holds no tensors, and imports no torch."""
