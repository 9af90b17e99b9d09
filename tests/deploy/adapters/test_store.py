import pytest

from tokenyard.deploy.adapters.store import Store, local_store_name
from tokenyard.protocol.adapter import adapter_id
from tokenyard.protocol.errors import SetupError


def test_an_adapter_that_comes_in_pieces_appears_only_whole_and_undamaged():
    store, whole = Store("fleet"), adapter_id(b"first, last")
    store.write_piece(whole, "good", b"first, ", is_last=False)
    with pytest.raises(SetupError, match="damaged"):
        store.write_piece(whole, "bad", b"last", is_last=True)
    assert store.held() == set()
    store.write_piece(whole, "good", b"last", is_last=True)
    assert [path.name for path in store.folder.iterdir()] == [whole]
    assert store.folder.stat().st_mode & 0o777 == 0o700


def test_a_server_removes_its_own_store_and_those_of_killed_servers_and_no_other():
    for name in "local-killed", "cluster-default":
        Store(name).write("a", b"")
    with local_store_name() as running:
        Store(running).write("a", b"")
        with local_store_name() as ended:
            Store(ended).write("a", b"")
        assert {path.name for path in Store("").folder.iterdir()} == {running, "cluster-default"}


def test_a_cache_that_cannot_be_written_matters_only_to_a_server_with_adapters(tmp_path):
    (tmp_path / "cache").touch()
    with local_store_name() as name, pytest.raises(SetupError, match=r"Cannot write to the store.*XDG_CACHE_HOME"):
        Store(name).write("a", b"")
