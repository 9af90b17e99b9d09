"""Moves blocks of KV between workers."""
