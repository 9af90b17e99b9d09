"""Divides a test's cases between the quick suite and the slow one.

The quick suite has every family and every format once, in a test that takes the whole table. Other tests of the same
table run a few cases there, and the rest, with any new row, in the slow suite.
"""

import pytest


def matrix(cases, *, quick):
    """The parameters for all of `cases`, of which those that are not in `quick` are marked as slow."""
    assert set(quick) <= set(cases), f"no such case: {set(quick) - set(cases)}"
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in cases]
