"""Has glibc return freed memory to the system, or keep it."""

import ctypes
import platform
from collections.abc import Callable

RELEASE_AFTER_IDLE_S = 5.0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options of `mallopt`


def release_freed_memory() -> None:
    """Call it after freeing something large, such as a tokenizer or a copy of the weights. glibc would keep it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def wait_for_work(wait: Callable[[float | None], bool]) -> None:
    """Blocks until `wait(timeout_s)` is true. If that takes long, it returns the memory that past work has freed."""
    if not wait(RELEASE_AFTER_IDLE_S):
        release_freed_memory()
        wait(None)


def keep_freed_memory() -> None:
    """Stops glibc from handing each layer's activations back to the system, for the next to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
