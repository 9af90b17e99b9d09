"""Tokenyard beside its peers, against the bars that it has set itself: `python -m tokenyard.bench.scorecard`."""
