"""The folder in which the Ray head keeps its state."""

import subprocess
import sys
from pathlib import Path

import pytest

from tokenyard.deploy.cluster import head_state
from tokenyard.deploy.cluster.head_state import keep_state_in
from tokenyard.protocol.errors import SetupError

SECRET = "s" * 32
HOLD_LOCK = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"


@pytest.fixture
def stored(tmp_path):
    """A file of the state that a head has left in `tmp_path`, beside a file of the user's."""
    (path := Path(keep_state_in(tmp_path, SECRET)["RAY_gcs_storage_path"], "LOCK")).touch()
    (tmp_path / "mine").touch()
    return path


def test_the_state_is_kept_where_only_the_user_can_read_it(tmp_path, stored):
    stored.parent.chmod(0o770)
    keep_state_in(tmp_path, SECRET)
    assert stored.exists() and stored.parent.stat().st_mode & 0o777 == 0o700
    assert SECRET not in (tmp_path / "ray-gcs.json").read_text()


@pytest.mark.parametrize("change", ["secret", "release", "format", "damage"])
def test_the_state_of_another_cluster_is_discarded_with_a_notice(tmp_path, stored, monkeypatch, capsys, change):
    if change == "release":
        monkeypatch.setattr(head_state, "version", lambda _: "99")
    elif change == "format":
        monkeypatch.setattr(head_state, "FORMAT_VERSION", 2)
    elif change == "damage":
        (tmp_path / "ray-gcs.json").write_text("{")
    keep_state_in(tmp_path, "t" * 32 if change == "secret" else SECRET)
    assert not stored.exists() and (tmp_path / "mine").exists()
    assert "Starting a new cluster" in capsys.readouterr().err


def test_the_state_of_a_running_head_is_left_alone(tmp_path, stored):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_LOCK, stored], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as head:
        head.stdout.readline()
        with pytest.raises(SetupError, match="already running"):
            keep_state_in(tmp_path, "t" * 32)
        head.communicate(b"\n")
    assert stored.exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path, stored):
    with pytest.raises(SetupError, match=r"mine/state.*--state-dir"):
        keep_state_in(tmp_path / "mine/state", SECRET)
