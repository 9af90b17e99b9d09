import fcntl

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from tokenyard.worker.ops.cpu import jit


def double(x):
    return 2 * x


def test_a_kernel_is_saved_under_a_lock_and_then_loaded_from_its_cache(tmp_path, monkeypatch):
    save = IndexDataCacheFile.save

    def save_if_locked(*arguments):
        [path] = tmp_path.rglob("lock")
        with path.open("ab") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        save(*arguments)

    monkeypatch.setattr(IndexDataCacheFile, "save", save_if_locked)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second = jit.kernel(double), jit.kernel(double)
    assert (first(2), second(3)) == (4, 6)
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)
