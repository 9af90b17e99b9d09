"""Keeps blocks on a disk, where they outlive a restart and other workers find them.

A block is a file named after its hash, with its cache group's prefix. It holds a CRC-32 of the tier's key, that name
and the KV, and then the KV. Nothing is synced, since a file that a crash has torn fails its checksum like any other.
"""

import contextlib
import hashlib
import os
import re
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...protocol.blocks import HASH_BYTES, BlockHash
from ...protocol.rate_limited_log import RateLimitedLog
from ..kv_cache.wire_sizes import WireSizes
from .disk_folder import KEPT_SHARE, DiskFolder, open_private, space_for
from .tier import TierStore

CHECKSUM_BYTES = 4

_BLOCK_NAME = re.compile(f"([0-9a-f]{{2}}){{{HASH_BYTES},{HASH_BYTES + 1}}}")
_LISTING_SHARE = 0.01  # of its time that a worker may spend on listing the folder


class DiskTier(TierStore):
    """The blocks of one `key` in a `DiskFolder`. Raises `OSError` if the folder cannot be used."""

    name = "disk"

    def __init__(self, folder: DiskFolder, key: str, sizes: WireSizes) -> None:
        kept_bytes = int(KEPT_SHARE * folder.limit_bytes)
        super().__init__(min(kept_bytes // file_space(size) * size for size in sizes.by_group), sizes)
        self._folder = folder
        self._key = hashlib.sha256(key.encode()).digest()[:HASH_BYTES]
        self._path = folder.path / self._key.hex()
        self._warnings = RateLimitedLog()
        self._listed_stamp: object = object()
        self._next_listing_s = 0.0
        folder.make_private()
        self._path.mkdir(0o700, exist_ok=True)
        self.refresh()

    def read(self, hashes: list[BlockHash]) -> memoryview:
        contents, end = np.empty(self.sizes.total(hashes), np.uint8).data, 0
        for block_hash, out in self.sizes.split(hashes, contents):
            if not self._read_block(block_hash, out):
                break
            end += len(out)
        return contents[:end]

    def write(self, hashes: list[BlockHash], contents: memoryview) -> None:
        """Raises `OSError` if the disk is full. The blocks before that are kept."""
        with self._folder.room_for(sum(file_space(self.sizes.of(each)) for each in hashes)) as evicted:
            self._record(_hashes_of(each.name for each in evicted if each.parent == self._path), held=False)
            self._path.mkdir(0o700, exist_ok=True)
            partial = self._path / "partial"  # one name serves every writer, since they hold the folder's lock
            for block_hash, block in self.sizes.split(hashes, contents):
                try:
                    with open(partial, "wb", opener=open_private) as file:
                        file.writelines([self._checksum(block_hash, block), block])
                    partial.replace(self._file(block_hash))
                except OSError:
                    partial.unlink(missing_ok=True)
                    raise
                self._record([block_hash], held=True)

    def touch(self, prefix: list[BlockHash]) -> None:
        """It also finds which of these blocks another worker has saved or evicted."""
        now_ns = time.time_ns()
        for place, block_hash in enumerate(prefix):
            try:
                os.utime(self._file(block_hash), ns=(now_ns, now_ns - 1000 * place))
            except FileNotFoundError:
                self._record([block_hash], held=False)
            else:
                self._record([block_hash], held=True)

    def evict(self, hashes: list[BlockHash]) -> None:
        for block_hash in hashes:
            self._file(block_hash).unlink(missing_ok=True)
        self._record(hashes, held=False)

    def refresh(self) -> None:
        if (began_s := time.monotonic()) < self._next_listing_s or not self._has_changed():
            return
        listed = set(_hashes_of(each.name for each in self._path.glob("*")))
        self._record(self._held - listed, held=False)
        self._record(listed - self._held, held=True)
        self._next_listing_s = began_s + (time.monotonic() - began_s) / _LISTING_SHARE

    def _has_changed(self) -> bool:
        before, self._listed_stamp = self._listed_stamp, self._folder.stamp()
        return before != self._listed_stamp

    def _read_block(self, block_hash: BlockHash, out: memoryview) -> bool:
        """Whether the block's file is sound. One that is not is removed, so that the block can be saved again."""
        path = self._file(block_hash)
        try:
            with path.open("rb", buffering=0) as file:
                checksum = bytearray(CHECKSUM_BYTES)
                is_whole = os.readv(file.fileno(), [checksum, out, bytearray(1)]) == CHECKSUM_BYTES + len(out)
                is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
            if is_whole and is_own and checksum == self._checksum(block_hash, out):
                return True
            self._warnings.warn("%s is damaged, so it is removed and its block is computed again.", path)
            path.unlink()
        except FileNotFoundError:
            pass  # another worker has evicted it
        except OSError as error:
            self._warnings.warn("%s cannot be read, so its block is computed again: %s.", path, error.strerror)
            with contextlib.suppress(OSError):
                path.unlink()
        self._record([block_hash], held=False)
        return False

    def _checksum(self, block_hash: BlockHash, block: memoryview) -> bytes:
        return zlib.crc32(block, zlib.crc32(self._key + block_hash)).to_bytes(CHECKSUM_BYTES)

    def _file(self, block_hash: BlockHash) -> Path:
        return self._path / block_hash.hex()


def file_space(block_bytes: int) -> int:
    """What a block takes on a disk."""
    return space_for(CHECKSUM_BYTES + block_bytes)


def _hashes_of(names: Iterable[str]) -> list[BlockHash]:
    return [bytes.fromhex(name) for name in names if _BLOCK_NAME.fullmatch(name)]
