"""What other sites' pages can do through a visitor's browser. The headers are those that browsers send."""

import pytest

from tests.frontend.site import read, running_site
from tokenyard.frontend.asgi.access import AccessPolicy
from tokenyard.frontend.settings import Access
from tokenyard.protocol.errors import SetupError

FRIEND = "https://friend.test"
BODY = {"prompt": "x", "max_tokens": 1}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}


@pytest.fixture(scope="module")
def friendly(model):
    with running_site(model, access=Access(["key"], allowed_origins=[FRIEND])) as site:
        site.add_worker()
        yield site


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.test", "Sec-Fetch-Site": "cross-site"},
        {"Origin": "https://site.test", "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
        {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site", "Host": "localhost:8000"},
        {"Origin": "http://site.test"},
        {"Origin": "null"},
        {"Origin": "http://site.test:8000", "Host": "site.test:8000"},
    ],
    ids=["a script", "a form", "another port", "no fetch metadata", "a sandbox", "a name that points here"],
)
def test_another_sites_request_never_reaches_a_worker(shared_site, headers):
    reply = shared_site.post("/v1/completions", BODY, headers)
    assert (reply.status, "access-control-allow-origin" in reply.headers) == (403, False)
    assert "--allowed-origins" in reply.json["error"]["message"]
    assert shared_site.workers[0].requests == []


def test_another_site_may_link_here_but_not_load_anything(shared_site):
    foreign = {"Sec-Fetch-Site": "cross-site"}
    assert shared_site.get("/v1/models", foreign | {"Sec-Fetch-Mode": "navigate"}).status == 200
    assert shared_site.get("/v1/models", foreign | {"Sec-Fetch-Mode": "no-cors"}).status == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((name, 200) for name in ("localhost:1", "[::1]:1", "127.0.0.1", "gpu-box", "host.docker.internal:1")),
        *((name, 403) for name in ("site.test", "SITE.test.:1", "127.0.0.1.site.test", "localhost.site.test")),
    ],
)
def test_a_keyless_server_on_loopback_answers_to_no_name_that_a_stranger_could_own(shared_site, host, status):
    assert shared_site.get("/fleet", {"Host": host}).status == status
    assert shared_site.get("/live", {"Host": host}).status == 200


def test_any_name_will_do_off_loopback_and_an_allowed_sites_name_on_it():
    headers = {b"host": b"friend.test"}
    assert AccessPolicy(Access()).check_host(headers, "192.0.2.1") is None
    assert AccessPolicy(Access(allowed_origins=[FRIEND])).check_host(headers, "127.0.0.1") is None


@pytest.mark.parametrize(
    "headers",
    [{"Host": "llm.test"}, {"Host": "127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}],
    ids=["that keeps the host", "that replaces it"],
)
def test_the_servers_own_page_works_behind_a_tls_proxy(friendly, headers):
    headers = headers | {"Origin": "https://llm.test", "x-api-key": "key"}
    assert friendly.post("/v1/completions", BODY, headers).status == 200


def test_an_allowed_site_gets_its_preflight_with_no_key_and_can_read_streams_and_refusals(friendly):
    origin = {"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"}
    preflight = read(friendly.send("OPTIONS", "/v1/completions", headers=origin | PREFLIGHT))
    assert preflight.headers["access-control-allow-headers"] == "authorization,content-type"
    assert "POST" in preflight.headers["access-control-allow-methods"]
    stream = friendly.post("/v1/completions", BODY | {"stream": True}, origin | {"x-api-key": "key"})
    refusal = friendly.post("/v1/completions", BODY, origin)
    assert [reply.status for reply in (preflight, stream, refusal)] == [200, 200, 401]
    for reply in (preflight, stream, refusal):
        assert reply.headers["access-control-allow-origin"] == FRIEND
        assert "Origin" in reply.headers["vary"].split(", ")
        assert "x-request-id" in reply.headers
    assert "x-request-id" in stream.headers["access-control-expose-headers"]


def test_an_allowed_public_site_may_call_a_server_on_a_private_network(friendly):
    headers = {"Origin": FRIEND, "Access-Control-Request-Private-Network": "true"} | PREFLIGHT
    preflight = read(friendly.send("OPTIONS", "/v1/completions", headers=headers))
    assert preflight.headers["access-control-allow-private-network"] == "true"


@pytest.mark.parametrize("origin", ["http://friend.test", "https://friend.test:8443", "https://friend.test.site.test"])
def test_a_site_that_only_resembles_an_allowed_one_is_refused_even_with_a_key(friendly, origin):
    assert read(friendly.send("OPTIONS", "/v1/completions", headers={"Origin": origin} | PREFLIGHT)).status == 403
    assert friendly.post("/v1/completions", BODY, {"Origin": origin, "x-api-key": "key"}).status == 403


def test_a_star_lets_every_site_call_but_none_drain(model):
    with running_site(model, access=Access(allowed_origins=["*"])) as site:
        site.add_worker()
        assert site.post("/v1/completions", BODY, {"Origin": FRIEND}).headers["access-control-allow-origin"] == FRIEND
        assert site.post("/fleet/w0/drain", headers={"Origin": FRIEND}).status == 403


@pytest.mark.parametrize("origin", ["a.test", "https://a.test/", "https://A.test", "https://a.test:443", "http://*.a"])
def test_an_origin_that_would_never_match_stops_the_start(origin):
    with pytest.raises(SetupError, match="--allowed-origins"):
        Access(allowed_origins=["app://obsidian.md", "http://[::1]:3000", origin])
