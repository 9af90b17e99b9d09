"""Finds the programs that tests need besides Python's packages. `make tools` installs them."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / ".tools"


def require(program):
    """The path of `program`. Where it is missing the test is skipped, except in CI, where it fails."""
    if not (path := shutil.which(program, path=TOOLS / "bin") or shutil.which(program)):
        unavailable(f"{program} is not installed; `make tools` installs it")
    return path


def unavailable(reason):
    """Skips the test, except in CI, where it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
