"""Measures Tokenyard beside its peers, against its own targets ("bars"): `python -m tokenyard.bench.scorecard`."""
