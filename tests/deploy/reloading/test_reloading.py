"""What a reload refuses, and the flags for TLS."""

import re
import socket

import pytest
from msgspec import structs

from tests.certificates import make_certificate
from tokenyard.deploy.cli import parse_server_line
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.listening import listen
from tokenyard.deploy.planning.preparation import prepare_tls
from tokenyard.deploy.reloading.follower import check_agreement
from tokenyard.deploy.reloading.invocation import Invocation
from tokenyard.deploy.reloading.reading import _options_now
from tokenyard.deploy.reloading.security import check_still_secure
from tokenyard.frontend.keys import NamedKey, Rights, key_digest
from tokenyard.frontend.settings import Access, FrontendSettings, Tls
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.reloading import Proposal


def test_every_fleet_wide_flag_that_cannot_change_is_named():
    invocation = Invocation.of(ServeOptions())
    invocation.check_fixed(ServeOptions(model="other", workers=3, api_key=["key"], scale_up_delay=5))
    with pytest.raises(SetupError, match="cannot change") as refusal:
        invocation.check_fixed(ServeOptions(port=1, log_level="debug", otlp_traces_endpoint="http://127.0.0.1:4318"))
    assert set(re.findall(r"--[\w-]+", str(refusal.value))) == {"--port", "--log-level", "--otlp-traces-endpoint"}


@pytest.mark.parametrize(("lost", "named"), [("access", "No API key is left"), ("tls", "--ssl-certfile")])
def test_a_reload_does_not_open_a_server(lost, named):
    secure = {"access": Access(["key"]), "tls": Tls("cert.pem")}
    less = {name: value for name, value in secure.items() if name != lost}
    with pytest.raises(SetupError, match=named):
        check_still_secure(FrontendSettings([], "router", **secure), FrontendSettings([], "router", **less))


def test_named_keys_count_as_keys():
    plain, named = Access(["key"]), Access(named_keys=[NamedKey("team", (key_digest(b"key"),))])
    check_still_secure(FrontendSettings([], "router", plain), FrontendSettings([], "router", named))
    with pytest.raises(SetupError, match="No API key is left"):
        check_still_secure(FrontendSettings([], "router", named), FrontendSettings([], "router"))


def test_the_last_admin_key_may_be_replaced_but_not_dropped():
    def settings(**admins):
        return FrontendSettings([], "router", Access(["key"], **admins))

    plain = settings(admin_keys=["admin"])
    named = settings(named_keys=[NamedKey("ops", (key_digest(b"admin"),), Rights(admin=True))])
    check_still_secure(plain, named)
    for running in plain, named:
        with pytest.raises(SetupError, match="No admin key is left"):
            check_still_secure(running, settings())


def test_a_config_that_has_lost_its_models_does_not_bring_the_default_one(tmp_path):
    (config := tmp_path / "fleet.toml").write_text('[[models]]\nmodel = "owner/model"\n')
    words = ["serve", "--config", str(config)]
    invocation = structs.replace(Invocation.of(parse_server_line(words)), words=words)
    assert _options_now(invocation).each_model()[0].model == "owner/model"
    config.write_text("")
    with pytest.raises(SetupError, match="names no model"):
        _options_now(invocation)
    Invocation.of(ServeOptions()).check_names_model(ServeOptions())


def test_a_frontend_objects_to_a_model_that_would_have_no_workers():
    proposal = Proposal("id", {"kept": "digest", "added": "digest"}, removed=["removed"])
    known = ["kept", "removed", "by-hand"]
    check_agreement(proposal, {"kept": "digest", "by-hand": "any"}, known)
    for name, cause in ("removed", "does not"), ("unheard-of", "does not"), ("kept", "different tokenizer files"):
        with pytest.raises(SetupError, match=cause):
            check_agreement(proposal, {name: "other"}, known)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name, passphrase in ("own", None), ("other", None), ("locked", "passphrase"):
        make_certificate(folder / f"{name}.crt", folder / f"{name}.key", passphrase=passphrase)
    both = (folder / "own.key").read_bytes() + (folder / "own.crt").read_bytes()
    (folder / "both.pem").write_bytes(b"\xef\xbb\xbf" + both.replace(b"\n", b"\r\n"))
    return folder


@pytest.mark.parametrize(
    ("certfile", "keyfile", "ciphers", "cause"),
    [
        (None, "own.key", None, "--ssl-keyfile is for HTTPS"),
        ("", None, None, "Cannot read --ssl-certfile"),
        ("own.crt", "missing.key", None, "Cannot read --ssl-keyfile missing.key"),
        ("own.crt", None, None, "--ssl-keyfile their private key"),
        ("own.key", "own.crt", None, "must hold certificates"),
        ("own.crt", "other.key", None, "is not that of the certificate"),
        ("locked.crt", "locked.key", None, "has a passphrase"),
        ("own.crt", "own.key", "none-such", "names no cipher"),
    ],
)
def test_a_certificate_that_cannot_be_used_is_refused(certificates, monkeypatch, certfile, keyfile, ciphers, cause):
    monkeypatch.chdir(certificates)
    with pytest.raises(SetupError, match=cause):
        prepare_tls(ServeOptions(ssl_certfile=certfile, ssl_keyfile=keyfile, ssl_ciphers=ciphers))


def test_one_file_saved_on_windows_may_hold_the_key_and_the_certificate(certificates):
    assert prepare_tls(ServeOptions(ssl_certfile=str(certificates / "both.pem"))) == Tls(str(certificates / "both.pem"))


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_all_the_addresses_of_ipv6_include_those_of_ipv4():
    with listen("::", 0) as listening, socket.create_connection(("127.0.0.1", listening.getsockname()[1])):
        connection, (host, *_) = listening.accept()
        connection.close()
    assert host == "::ffff:127.0.0.1"
