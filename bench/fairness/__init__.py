"""Measures how a fleet is shared among keys: `python -m tokenyard.bench.fairness`."""
