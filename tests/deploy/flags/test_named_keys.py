"""Named keys in a config file and in `--api-key-file`, and the command that makes one."""

import hashlib

import msgspec
import pytest
from typer.testing import CliRunner

from tokenyard.deploy import cli, serve
from tokenyard.deploy.flags import command_line
from tokenyard.deploy.planning.preparation import prepare_access
from tokenyard.frontend.asgi.access import AccessPolicy
from tokenyard.frontend.keys import Rights
from tokenyard.frontend.settings import Access
from tokenyard.protocol.errors import SetupError

HASH = hashlib.sha256(b"hush-new").hexdigest()
TOML = f"""
[[keys]]
name = "search"
key = ["0123", "sha256:{HASH}"]
weight = 2.5
best-priority = -1
models = ["m*"]
cache_group = "web"
admin = true
max-concurrent-requests = 8
tokens-per-minute = 100_000
"""
YAML = f"""
keys:
  - name: search
    key: [0123, "sha256:{HASH.upper()}"]
    weight: 2.5
    best-priority: -1
    models: ["m*"]
    cache_group: web
    admin: true
    max-concurrent-requests: 8
    tokens-per-minute: 100_000
"""
ONE = '[[keys]]\nname = "a"\nkey = "hush"\n'


@pytest.fixture
def access_of(monkeypatch, tmp_path):
    """The `Access` that `tokenyard serve` sends to its frontends, given a file with `text` after `flag`."""

    def access_of(text, file="keys.toml", flag="--api-key-file", more=()):
        seen = []
        monkeypatch.setattr(command_line, "log_as", lambda *_: None)
        monkeypatch.setattr(serve, "serve", lambda options: seen.append(prepare_access(options)))
        (tmp_path / file).write_text(text)
        result = CliRunner().invoke(cli.app, ["serve", "model", flag, str(tmp_path / file), *more])
        if result.exception:
            raise result.exception
        return msgspec.json.decode(msgspec.json.encode(seen[0]), type=Access)

    return access_of


def holder(access, key):
    return AccessPolicy(access).identify({b"x-api-key": key.encode()})


@pytest.mark.parametrize("flag", ["--api-key-file", "--config"])
@pytest.mark.parametrize(("text", "file"), [(TOML, "keys.toml"), (YAML, "keys.yaml")], ids=["toml", "yaml"])
def test_every_field_is_read_from_either_file_in_either_format(access_of, flag, text, file):
    access = access_of(text, file, flag)
    assert holder(access, "0123") == (caller := holder(access, "hush-new"))
    assert caller.name == "search" and caller.rights == Rights(
        weight=2.5,
        best_priority=-1,
        models=("m*",),
        cache_group="web",
        admin=True,
        monitor=False,
        max_concurrent_requests=8,
        tokens_per_minute=100_000,
    )
    assert not holder(access, f"sha256:{HASH}").has_key


def test_the_launcher_has_a_lasting_key_of_its_own_only_if_it_knows_no_other(access_of):
    assert len(own := access_of(ONE).api_keys) == 1 and access_of(TOML).api_keys == own
    assert access_of(ONE, more=["--api-key", "given"]).api_keys == ["given"]


def test_any_other_file_has_a_plain_key_on_each_line(access_of):
    assert access_of("\ufeff# ours\r\none\r\n\r\n  two \r\n", "keys").api_keys == ["one", "two"]


def test_the_command_prints_a_table_that_lets_in_the_key_that_it_made_or_was_given(access_of):
    made = CliRunner().invoke(cli.app, ["key", "new"])
    given = CliRunner().invoke(cli.app, ["key", "old", "--stdin"], input="hush\n")
    access, key = access_of(made.stdout + given.stdout), made.stderr.split()[-1]
    assert (holder(access, key).name, holder(access, "hush").name) == ("new", "old")
    assert key not in made.stdout and "hush" not in given.output


def test_a_model_that_is_not_served_draws_a_warning(access_of, caplog):
    access_of(ONE + 'models = ["modle"]')
    assert "'modle', which is none of: model" in caplog.text


@pytest.mark.parametrize(
    ("text", "file", "cause"),
    [
        ("", "keys.toml", "has no key"),
        ("# none yet\n", "keys.txt", "has no key"),
        (ONE, "keys", "Line 1 of"),
        (f"sha256:{HASH}", "keys", "hashed keys"),
        ("hush hush", "keys", "Line 1 of"),
        ('hush = "a"', "keys.toml", "may have only `keys`"),
        ('keys = ["hush"]', "keys.toml", "a table of its own"),
        (ONE + "wieght = 2", "keys.toml", "Did you mean 'weight'"),
        (ONE + "hush = 2", "keys.toml", "unknown field"),
        (ONE + "weight = 0", "keys.toml", "weight a number from"),
        (ONE + "weight = nan", "keys.toml", "weight a number from"),
        (ONE + "tokens-per-minute = 0", "keys.toml", "leave it out"),
        (ONE + 'cache-group = "a"\ncache_group = "b"', "keys.toml", "twice"),
        ("keys:\n- {name: a, key: hush, models: }", "keys.yaml", "models a list"),
        ('[[keys]]\nkey = "hush"', "keys.toml", "has no name"),
        (ONE.replace('"a"', '"hush\\n"'), "keys.toml", "needs a name of"),
        (ONE.replace('"a"', '"hush"'), "keys.toml", "itself a key"),
        (ONE.replace('"a"', '"api-key-1"'), "keys.toml", "Choose another"),
        (ONE.replace("hush", ""), "keys.toml", "needs a key of"),
        (ONE.replace("hush", "sha256:hush"), "keys.toml", "malformed hash"),
        (ONE.replace("hush", "sha256:" + hashlib.sha256().hexdigest()), "keys.toml", "an empty key"),
        (ONE + ONE.replace("hush", "other"), "keys.toml", "Two keys are named 'a'"),
        (ONE + ONE.replace('"a"', '"b"'), "keys.toml", "'b' has the same key as 'a'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_key(access_of, text, file, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        access_of(text, file)
    assert "hush" not in str(refusal.value)
