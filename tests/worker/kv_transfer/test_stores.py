"""The host and disk tiers by themselves: what they keep, and what damage, a full disk and a kill do to them."""

import multiprocessing
import os
import random
import resource
import shutil
import stat
import threading

import pytest

from tests.waiting import wait_until
from tokenyard.protocol.blocks import key_prefix
from tokenyard.worker.kv_cache.wire_sizes import WireSizes
from tokenyard.worker.kv_transfer import disk_folder, disk_tier
from tokenyard.worker.kv_transfer.disk_folder import DiskFolder
from tokenyard.worker.kv_transfer.disk_tier import DiskTier
from tokenyard.worker.kv_transfer.host_tier import HostTier
from tokenyard.worker.kv_transfer.saver import MAX_QUEUED, Saver

BLOCK_BYTES, FILE_BYTES = 8000, 8192
SIZES = WireSizes(BLOCK_BYTES, 2 * BLOCK_BYTES)


def prefix(seed, length=4):
    return [random.Random(f"{seed} {place}").randbytes(16) for place in range(length)]


def kv_of(hashes):
    return memoryview(b"".join(random.Random(each).randbytes(SIZES.of(each)) for each in hashes))


def disk(path, key="key", blocks=100):
    return DiskTier(DiskFolder(path, blocks * FILE_BYTES), key, SIZES)


def save(tier, hashes):
    tier.write(hashes, kv_of(hashes))
    tier.touch(hashes)
    return hashes


def block_files(path):
    return list(path.glob("tokenyard-kv-1/*/*"))


@pytest.fixture(autouse=True)
def list_at_once(monkeypatch):
    monkeypatch.setattr(disk_tier, "_LISTING_SHARE", float("inf"))


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_a_full_tier_evicts_the_end_of_the_least_recently_used_prefix_and_says_so(kind, tmp_path):
    tier = HostTier(9 * BLOCK_BYTES, SIZES) if kind == "host" else disk(tmp_path, blocks=10)
    first, second = save(tier, prefix(1)), save(tier, prefix(2))
    tier.touch(first)
    assert tier.take_changes() == (first + second, [])
    third = save(tier, prefix(3, 3))
    assert tier.take_changes() == (third, second[:1:-1])
    assert [tier.read(each) for each in (first, second, third)] == [kv_of(first), kv_of(second[:2]), kv_of(third)]


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_the_blocks_of_two_groups_share_a_tier_by_their_sizes(kind, tmp_path):
    tier = HostTier(9 * BLOCK_BYTES, SIZES) if kind == "host" else disk(tmp_path, blocks=10)
    small = save(tier, prefix(1, 8))
    large = save(tier, [key_prefix(1) + each for each in small[:3]])
    tier.refresh()
    assert [each in tier for each in small] == [True] * 3 + [False] * 5
    assert tier.read(large + small) == kv_of(large + small[:3])


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_a_tier_evicts_what_it_is_told_to_and_uses_the_room_again(kind, tmp_path):
    tier = HostTier(8 * BLOCK_BYTES, SIZES) if kind == "host" else disk(tmp_path, blocks=10)
    kept, spoilt = save(tier, prefix(1)), save(tier, prefix(2))
    tier.take_changes()
    tier.evict(spoilt + prefix(4))
    assert tier.take_changes() == ([], spoilt)
    later = save(tier, prefix(3))
    assert [tier.read(each) for each in (kept, spoilt, later)] == [kv_of(kept), b"", kv_of(later)]


def test_a_prefix_longer_than_its_tier_keeps_its_start():
    tier, hashes = HostTier(5 * BLOCK_BYTES, SIZES), prefix(1, 9)
    saver = Saver(tier, [kv_of], chunk_bytes=2 * BLOCK_BYTES)
    saver.save(hashes)
    wait_until(lambda: hashes[4] in tier)
    saver.close()
    assert tier.read(hashes) == kv_of(hashes[:5])


def test_a_saver_that_is_too_far_behind_to_save_still_evicts():
    tier, is_reading, may_read = HostTier(20 * BLOCK_BYTES, SIZES), threading.Event(), threading.Event()
    spoilt, waiting, late = save(tier, prefix(1)), prefix(2), prefix(3)

    def stalled_source(hashes):
        is_reading.set()
        may_read.wait()
        return kv_of(hashes)

    saver = Saver(tier, [stalled_source], chunk_bytes=2 * BLOCK_BYTES)
    saver.save(waiting)
    wait_until(is_reading.is_set)  # from here on, nothing leaves the queue
    for _ in range(MAX_QUEUED):
        saver.save(waiting)
    saver.save(late)
    saver.evict(spoilt)
    may_read.set()
    wait_until(lambda: spoilt[0] not in tier)
    saver.close()
    assert [tier.read(each) for each in (spoilt, waiting, late)] == [b"", kv_of(waiting), b""]


def test_workers_share_a_disk_and_its_size_but_only_blocks_of_their_own_key(tmp_path):
    one, sibling, stranger = (disk(tmp_path, key, blocks=10) for key in ("key", "key", "other"))
    hashes = save(one, prefix(1))
    sibling.refresh()
    stranger.refresh()
    assert sorted(sibling.take_changes()[0]) == sorted(hashes) and sibling.read(hashes) == kv_of(hashes)
    assert hashes[0] not in stranger and stranger.read(hashes) == b""
    for seed in range(2, 6):
        save(stranger, prefix(seed))
        assert len(block_files(tmp_path)) <= 10
    sibling.refresh()
    assert sorted(sibling.take_changes()[1]) == sorted(hashes)


def test_only_the_owner_can_read_the_disk_tier(tmp_path):
    (folder := tmp_path / "tokenyard-kv-1").mkdir()
    folder.chmod(0o777)
    save(disk(tmp_path), prefix(1))
    assert {stat.S_IMODE(each.stat().st_mode) for each in [folder, *folder.rglob("*")]} == {0o700, 0o600}


def test_a_folder_that_is_a_link_or_another_users_is_refused(tmp_path, monkeypatch):
    (tmp_path / "tokenyard-kv-1").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="is a link"):
        disk(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        disk(tmp_path / "theirs")


DAMAGE = {
    "a flipped bit": lambda own, _: own[:-1] + bytes([own[-1] ^ 1]),
    "cut short": lambda own, _: own[:-1],
    "longer": lambda own, _: own + b"\0",
    "empty": lambda *_: b"",
    "zeros": lambda own, _: bytes(len(own)),
    "another block": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_ends_the_read_and_can_be_saved_again(tmp_path, caplog, damage):
    hashes = save(tier := disk(tmp_path), prefix(1))
    [victim], [other] = (tmp_path.rglob(hashes[place].hex()) for place in (2, 3))
    victim.write_bytes(DAMAGE[damage](victim.read_bytes(), other.read_bytes()))
    assert tier.read(hashes) == kv_of(hashes[:2])
    assert hashes[2] not in tier and not victim.exists() and "is damaged" in caplog.text
    save(tier, hashes[2:3])
    assert tier.read(hashes) == kv_of(hashes)


@pytest.mark.parametrize("record", [b"", b"\xff\0", b'{"bytes": -99999999, "saves": 1}'])
def test_a_damaged_record_of_usage_is_counted_again(tmp_path, record):
    tier = disk(tmp_path, blocks=10)
    for seed in range(5):
        save(tier, prefix(seed))
        (tmp_path / "tokenyard-kv-1" / "usage").write_bytes(record)
    assert 4 <= len(block_files(tmp_path)) <= 10


def test_a_folder_that_is_deleted_is_made_again(tmp_path):
    hashes = save(tier := disk(tmp_path), prefix(1))
    shutil.rmtree(tmp_path)
    assert tier.read(hashes) == b""
    assert tier.read(save(tier, hashes)) == kv_of(hashes)


def test_a_write_that_finds_no_room_leaves_no_file_and_harms_no_other(tmp_path):
    hashes = save(tier := disk(tmp_path), prefix(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES // 2, limits[1]))  # it fails midway, as on a full disk
    try:
        with pytest.raises(OSError, match="too large"):
            save(tier, prefix(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(block_files(tmp_path)) == 4 and prefix(2)[0] not in tier and tier.read(hashes) == kv_of(hashes)


def hang_in_the_third_write(path, hanging):
    tier, checksum = disk(path), DiskTier._checksum
    tier._checksum = lambda *block: (
        hanging.send(1) or hanging.recv() if block[0] == prefix(1)[2] else checksum(tier, *block)
    )
    save(tier, prefix(1))


def test_a_writer_that_freezes_and_is_then_killed_costs_only_saves(tmp_path, monkeypatch):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (writer := context.Process(target=hang_in_the_third_write, args=(tmp_path, theirs), daemon=True)).start()
    assert ours.poll(120)
    tier, hashes = disk(tmp_path), prefix(1)
    monkeypatch.setattr(disk_folder, "LOCK_WAIT_S", 0.05)
    with pytest.raises(TimeoutError, match="held its lock"):
        save(tier, hashes)
    writer.kill()
    writer.join()
    monkeypatch.undo()
    assert tier.read(hashes) == kv_of(hashes[:2])
    assert tier.read(save(tier, hashes)) == kv_of(hashes) and len(block_files(tmp_path)) == 4
