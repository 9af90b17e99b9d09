"""How the CPU kernels are compiled, and where they are cached."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from ....protocol.blocks import BLOCK_SIZE
from ....protocol.errors import SetupError
from ....protocol.generation import NO_TOKEN

Function = TypeVar("Function", bound=Callable[..., Any])

_, _CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
AVX512 = "+avx512f" in _FEATURES
IS_AMD = _CPU_NAME.startswith("znver")


def _cache_folder() -> Path:
    """The folder for compiled kernels.

    Numba checks only the file that defines a kernel, so the folder's name is a hash of everything a kernel can call.
    """
    paths = sorted(Path(__file__).parent.glob("*.py"))
    sources = hashlib.sha256(b"".join([b"%d %d" % (BLOCK_SIZE, NO_TOKEN), *map(Path.read_bytes, paths)]))
    caches = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(caches, "tokenyard", "kernels", sources.hexdigest()[:16])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(
            f"Compiled kernels cannot be kept in {folder}: {error.strerror}. Set NUMBA_CACHE_DIR to a writable folder."
        ) from error
    return folder


numba.config.CACHE_DIR = str(_cache_folder())


class _LockedCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache of one kernel, saved under a lock.

    Without it, processes that save different signatures at once may pick one file name. One signature would then load
    the other's code from then on.
    """

    def save_overload(self, sig: Any, data: Any) -> None:
        Path(self.cache_path).mkdir(parents=True, exist_ok=True)
        with Path(self.cache_path, "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super().save_overload(sig, data)


def kernel(function: Function) -> Function:
    """Compiles an entry point, which Python calls. It releases the GIL, and its code is cached on disk."""
    dispatcher = numba.njit(function, nogil=True, **_NO_CHECKS)
    dispatcher._cache = _LockedCache(function)  # as `cache=True` does with Numba's own
    return cast(Function, dispatcher)


def routine(function: Function) -> Function:
    """Compiles a function that kernels call. Its floating-point operations keep their order."""
    return cast(Function, numba.njit(function, fastmath=False, **_NO_CHECKS))


def inner(function: Function) -> Function:
    """Compiles a routine that allocates nothing and returns no array, so that its slices need not count references."""
    return cast(Function, numba.njit(function, _nrt=False, fastmath=False, **_NO_CHECKS))


def reduction(function: Function) -> Function:
    """Compiles a routine that may add in vector lanes. The order of the sum then depends only on the input's length."""
    return cast(Function, numba.njit(function, fastmath={"reassoc", "nsz"}, **_NO_CHECKS))


_NO_CHECKS = {"error_model": "numpy"}  # a test for division by zero would keep a loop from being vectorised
