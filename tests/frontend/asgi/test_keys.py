"""API keys and admin keys."""

import re

import anthropic
import msgspec
import openai
import pytest

from tests.frontend.site import MODEL, read, running_site
from tests.waiting import wait_until
from tokenyard.frontend.asgi.access import AccessPolicy
from tokenyard.frontend.core.errors import Forbidden
from tokenyard.frontend.settings import Access
from tokenyard.protocol.errors import SetupError

ALICE, BOB, ADMIN = "alices-key", "bobs-key", "admins-key"
BODY = {"prompt": "x", "max_tokens": 1}


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(model):
    with running_site(model, access=Access([ALICE, BOB], [ADMIN])) as site:
        site.add_worker()
        yield site


def test_every_route_but_the_probes_needs_a_key(locked):
    paths = locked.get("/openapi.json", bearing(ALICE)).json["paths"]
    routes = [(method.upper(), re.sub("{.*}", "w0", path)) for path in paths for method in paths[path]]
    routes += [("POST", "/embeddings"), ("GET", "/nowhere")]
    unlocked = {path for method, path in routes if read(locked.send(method, path)).status != 401}
    assert unlocked == {"/live", "/ready", "/health"}


def test_the_page_and_its_files_load_with_no_key(locked):
    page = locked.get("/")
    files = re.findall(r'"(?:\./)?(page/[^"]+)"', page.text)
    assert {page.status, *(locked.get(f"/{file}").status for file in files)} == {200} and files


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (bearing(ALICE), 200),
        (bearing(BOB), 200),
        (bearing(ADMIN), 200),
        ({"authorization": f"bearer  {ALICE}"}, 200),
        ({"x-api-key": BOB}, 200),
        ({"x-api-key": BOB, **bearing("unused")}, 200),
        (bearing(ALICE[:-1]), 401),
        (bearing(ALICE + "x"), 401),
        (bearing(""), 401),
        (bearing("clé"), 401),
        ({"Authorization": ALICE}, 401),
        ({"Authorization": f"Basic {ALICE}"}, 401),
    ],
)
def test_any_whole_key_will_do_in_either_header(locked, headers, status):
    assert locked.post("/v1/completions", BODY, headers).status == status


def test_each_dialect_is_refused_in_its_own_shape(locked):
    with pytest.raises(openai.AuthenticationError) as refusal:
        locked.complete()
    assert (refusal.value.code, refusal.value.response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")
    call = {"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    with anthropic.Anthropic(base_url=f"http://127.0.0.1:{locked.port}", api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.messages.create(**call)
        assert client.with_options(api_key=ALICE).messages.create(**call).usage.output_tokens == 1
    assert refusal.value.body["error"]["type"] == "authentication_error"
    native = locked.post("/completion", BODY).json["error"]
    assert (native["code"], native["type"]) == (401, "authentication_error")


def request_of(site, headers, salt=""):
    assert site.post("/v1/completions", BODY | {"cache_salt": salt}, headers).status == 200
    return site.workers[0].requests[-1]


def test_each_key_has_its_own_cache_which_no_salt_can_reach_and_no_key_travels(locked):
    alices = request_of(locked, bearing(ALICE))
    assert request_of(locked, {"x-api-key": ALICE}).prompt.salt == alices.prompt.salt
    others = [request_of(locked, bearing(BOB), salt) for salt in ("", ALICE, alices.prompt.salt)]
    others.append(request_of(locked, bearing(ALICE), "private"))
    assert len({request.prompt.salt for request in (alices, *others)}) == 5
    assert ALICE.encode() not in msgspec.msgpack.encode(alices)


def test_admin_keys_alone_leave_the_api_open_and_their_holders_cache_closed(model):
    with running_site(model, access=Access(admin_keys=[ADMIN])) as site:
        worker = site.add_worker()
        admins = request_of(site, bearing(ADMIN)).prompt.salt
        assert request_of(site, {}, admins).prompt.salt != admins
        assert site.post("/fleet/w0/drain").status == 401
        assert site.post("/fleet/w0/drain", headers=bearing(ADMIN) | {"X-Forwarded-For": "192.0.2.1"}).status == 202
        wait_until(lambda: worker.draining)


def test_an_api_key_does_not_drain_where_there_is_an_admin_key(locked):
    assert locked.post("/fleet/w0/drain", headers=bearing(ALICE)).status == 403


def test_with_no_admin_key_a_holder_of_an_api_key_drains_only_over_loopback():
    access_policy, headers = AccessPolicy(Access([ALICE])), {b"x-api-key": ALICE.encode(), b"host": b"localhost:8000"}
    caller = access_policy.identify(headers)
    for address in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        access_policy.require_operator(caller, headers, address)
    with pytest.raises(Forbidden, match="--admin-key"):
        access_policy.require_operator(caller, headers, "192.0.2.1")
    with pytest.raises(Forbidden, match="proxy"):
        access_policy.require_operator(caller, headers | {b"forwarded": b"for=192.0.2.1"}, "127.0.0.1")


@pytest.mark.parametrize("key", ["", "two words", "line\n", "clé"])
def test_a_key_that_no_header_could_carry_stops_the_start(key):
    with pytest.raises(SetupError, match="--admin-key"):
        Access(admin_keys=[key])


def test_settings_do_not_print_their_keys():
    assert "s-key" not in repr(Access([ALICE], [ADMIN]))
