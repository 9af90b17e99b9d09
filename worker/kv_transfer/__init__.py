"""Moves blocks of KV between a worker's pool, its tiers and its peers."""
