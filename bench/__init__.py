"""Benchmarks and load tests.

`tokenyard bench` (from `cli.py`) either compares servers on fixed workloads (`comparison.py`) or runs a load test
(`loadtest/`). `tokenyard replay` is in `replay/`, and `tokenyard check` is in `check/`. Every module or package that
has a `__main__` runs with `python -m`, and reproduces some figures in the docs.
"""
