from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenyard.deploy.user_secret import user_secret
from tokenyard.protocol.errors import SetupError


@pytest.fixture(autouse=True)
def path(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".local/state/tokenyard/secret"


def test_components_that_start_together_get_one_secret_which_only_the_user_can_read(path):
    with ThreadPoolExecutor(8) as pool:
        [secret] = set(pool.map(lambda _: user_secret(), range(8)))
    assert (path.read_text().strip(), path.stat().st_mode & 0o777) == (secret, 0o600)
    assert list(path.parent.iterdir()) == [path]


def test_a_secret_that_others_can_read_is_refused(path):
    user_secret()
    path.chmod(0o644)
    with pytest.raises(SetupError, match="Other users can read"):
        user_secret()


def test_an_emptied_file_is_refused(path):
    user_secret()
    path.write_text("")
    with pytest.raises(SetupError, match="secret is empty"):
        user_secret()


def test_with_no_place_for_the_file_the_variable_is_advised(tmp_path):
    (tmp_path / ".local").touch()
    with pytest.raises(SetupError, match=r"Cannot keep a secret in .* TOKENYARD_SECRET"):
        user_secret()
