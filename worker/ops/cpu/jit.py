"""How the CPU kernels are compiled, and where they are cached."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float32]
Ints: TypeAlias = npt.NDArray[np.int32]
Function = TypeVar("Function", bound=Callable[..., Any])

# Numba checks only the file that a kernel is defined in, so the folder is named after all that a kernel can call.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
numba.config.CACHE_DIR = str(_CACHES / "tokenyard" / "kernels" / _SOURCES.hexdigest()[:16])


def kernel(function: Function) -> Function:
    """An entry point. It releases the GIL."""
    return cast(Function, numba.njit(function, nogil=True, cache=True, **_NO_CHECKS))


def routine(function: Function) -> Function:
    """A part of a kernel."""
    return cast(Function, numba.njit(function, fastmath=False, **_NO_CHECKS))


def reduction(function: Function) -> Function:
    """A routine that may add in vector lanes. The order then depends on the length of its input, and nothing else."""
    return cast(Function, numba.njit(function, fastmath={"reassoc", "nsz"}, **_NO_CHECKS))


_NO_CHECKS = {"error_model": "numpy"}  # a test for division by zero would keep a loop from being vectorised
