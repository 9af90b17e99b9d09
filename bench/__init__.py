"""Benchmarks and load tests.

`tokenyard bench` (from `cli.py`) either compares servers on fixed workloads (`comparison.py`) or runs a load test
(`loadtest/`), `tokenyard replay` is in `replay/`, and `tokenyard check` in `check/`. `scorecard/`, `gpu/`,
`embeddings`, `failover`, `overhead`, `perplexity`, `placement` and `roofline` run with `python -m`, and reproduce the
figures in the docs.
"""
