"""Images reach a worker from every dialect, and a bad one is refused by name."""

import base64
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from tests.frontend.families import ROOMY
from tests.frontend.images.pictures import SEEING, anthropic_part, chat_part, data_url, noise, responses_part, saved
from tests.frontend.site import running_site
from tests.frontend.tenants import bearing, named
from tokenyard.frontend.images import fetching, loading
from tokenyard.frontend.settings import Access, ImageSettings
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.pixels import upright
from tokenyard.protocol.prompt import block_hashes

FIRST, SECOND = saved(noise(80, 10, 1)), saved(noise(80, 10, 2))  # four tiles and the whole
FIELD = "messages[0].content[0]"


@pytest.fixture(scope="module")
def site(vision_model):
    with running_site(vision_model, images=ImageSettings(5, ("127.0.0.1",))) as site:
        site.add_worker(SEEING)
        yield site


def ask(site, *parts, path="/v1/chat/completions", **fields):
    return site.post(path, {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1, **fields})


def sent(site, reply):
    assert reply.status == 200, reply.text
    return site.workers[0].requests[-1].prompt


def refusal(reply):
    assert reply.status == 400, reply.text
    return reply.json["error"]["param"], reply.json["error"]["message"]


def text(words):
    return {"type": "text", "text": words}


def test_every_dialect_gives_the_same_prompt_and_counts_it(site):
    chat = sent(site, reply := ask(site, chat_part(FIRST), text("What?")))
    (image,) = chat.images
    pad = site.tokenizer.markers["<image>"]
    assert (image.data, [stop - start for start, stop in image.runs]) == (FIRST, [64] * 5)
    assert [at for start, stop in image.runs for at in range(start, stop)] == [
        at for at, token in enumerate(chat.tokens) if token == pad
    ]
    assert sent(site, ask(site, anthropic_part(FIRST), text("What?"), path="/v1/messages")) == chat
    item = {"role": "user", "content": [responses_part(FIRST), {"type": "input_text", "text": "What?"}]}
    assert sent(site, site.post("/v1/responses", {"input": [item], "max_output_tokens": 1})) == chat
    counted = ask(site, anthropic_part(FIRST), text("What?"), path="/v1/messages/count_tokens").json["input_tokens"]
    assert counted == reply.json["usage"]["prompt_tokens"] == len(chat.tokens)
    assert ask(site, chat_part(FIRST), text("What?"), path="/tokenize").json["tokens"] == chat.tokens


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_an_image_is_decoded_once_for_each_key_and_salt(vision_model, monkeypatch, path):
    decoded = []
    monkeypatch.setattr(loading, "upright", lambda data: decoded.append(data) or upright(data))
    body = {"messages": [{"role": "user", "content": [chat_part(FIRST)]}], "max_tokens": 1}
    with running_site(vision_model, access=Access(named_keys=[named("a"), named("b")])) as site:
        site.add_worker(SEEING)
        for key, salt, decodings in ("a", "", 1), ("a", "", 1), ("b", "", 2), ("b", "own", 3):
            assert site.post(path, body | {"cache_salt": salt}, bearing(key)).status == 200
            assert len(decoded) == decodings


def test_a_tools_result_may_be_an_image_and_keeps_its_place_when_results_are_reordered(site):
    ask_first = {"role": "user", "content": "Look"}
    calls = [{"id": id, "type": "function", "function": {"name": "shot", "arguments": "{}"}} for id in "ab"]
    uses = [{"type": "tool_use", "id": id, "name": "shot", "input": {}} for id in "ab"]
    results = [("b", SECOND), ("a", FIRST)]
    bodies = {
        "/v1/chat/completions": [
            {"role": "assistant", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": id, "content": [chat_part(data)]} for id, data in results),
        ],
        "/v1/messages": [
            {"role": "assistant", "content": uses},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": id, "content": [anthropic_part(data)]}
                    for id, data in results
                ],
            },
        ],
        "/v1/responses": [
            *({"type": "function_call", "call_id": id, "name": "shot", "arguments": "{}"} for id in "ab"),
            {"type": "function_call_output", "call_id": "b", "output": [responses_part(SECOND)]},
            {"type": "computer_call_output", "call_id": "a", "output": {"image_url": data_url(FIRST)}},
        ],
    }
    for path, items in bodies.items():
        body = {"input" if "responses" in path else "messages": [ask_first, *items], "max_tokens": 1}
        prompt = sent(site, site.post(path, body | {"max_output_tokens": 1}))
        assert [image.data for image in prompt.images] == [FIRST, SECOND], path


def test_an_images_hash_enters_the_names_of_its_blocks_and_of_none_before(site):
    lead = text("word " * 40)
    prompts = [sent(site, ask(site, lead, chat_part(data), text(words))) for data, words in QUESTIONS]
    first, asked_again, other = (block_hashes(prompt, SEEING) for prompt in prompts)
    before, within = prompts[0].images[0].start // 16, prompts[0].images[0].stop // 16
    assert prompts[0].tokens == prompts[2].tokens
    assert first[:within] == asked_again[:within]
    assert (first[:before], before) == (other[:before], 2)
    assert not set(first[before:]) & set(other)
    assert block_hashes(prompts[0], SEEING, known=first[:1]) == first[1:]


QUESTIONS = [(FIRST, "What?"), (FIRST, "Why?"), (SECOND, "What?")]


def test_a_clients_text_makes_no_image_token(site):
    prompt = sent(site, ask(site, text("<image>"), chat_part(FIRST), text("<image")))
    assert prompt.tokens.count(site.tokenizer.markers["<image>"]) == 5 * 64
    reply = ask(site, text("<image>"), chat_part(FIRST), parse_special=True)
    assert "<image> where there is no image" in refusal(reply)[1]


def test_truncation_may_cut_text_but_not_an_image(site):
    parts = text("word " * 100), chat_part(FIRST)
    assert sent(site, ask(site, *parts, truncate_prompt_tokens=350)).images[0].stop > 340
    assert "would cut an image" in refusal(ask(site, *parts, truncate_prompt_tokens=300))[1]


@pytest.mark.parametrize(
    "url",
    [
        "data:image/jpeg;base64," + base64.encodebytes(FIRST).decode(),
        "DATA:image/png;charset=utf-8;BASE64," + base64.urlsafe_b64encode(FIRST).decode().rstrip("="),
        "data:;base64," + quote(base64.b64encode(FIRST), safe=""),
    ],
    ids=["wrapped and mislabelled", "url-safe", "percent-encoded"],
)
def test_a_data_url_is_read_as_clients_write_it(site, url):
    assert sent(site, ask(site, chat_part(url))).images[0].data == FIRST


def declaring(width, height):
    """A PNG whose header declares a size, and whose pixels are those of another."""
    header = b"IHDR" + struct.pack(">II", width, height) + FIRST[24:29]
    return FIRST[:12] + header + struct.pack(">I", zlib.crc32(header)) + FIRST[33:]


BAD_IMAGES = {
    "is not a PNG, JPEG, WebP or GIF": saved(noise(8, 8), "BMP"),
    "is damaged": FIRST[: len(FIRST) // 2],
    "has over 64,000,000 pixels": declaring(8001, 8000),
    "has over 64,000,000 pixels. Scale": declaring(100_000, 100_000),
    "is not base64": "data:image/png,raw",
    "has no data, http or https URL": "file:///etc/hostname",
    "has no data, http or https URL. Send": "picture.png",
}


@pytest.mark.parametrize("message", BAD_IMAGES)
def test_a_bad_image_is_a_400_that_names_it(site, message):
    param, said = refusal(ask(site, chat_part(BAD_IMAGES[message])))
    assert param == FIELD
    assert f"`{FIELD}` {message}" in said


def test_count_and_total_pixels_are_checked_before_anything_is_decoded(site):
    damaged = chat_part(declaring(8000, 8000))
    assert refusal(ask(site, *[damaged] * 6))[1].endswith("`messages[0].content[5]` is past the limit of 5.")
    assert "have over 256,000,000 pixels" in refusal(ask(site, *[damaged] * 5))[1]


def test_by_default_nothing_is_fetched_and_workers_without_a_tower_take_no_images(vision_model, host):
    with running_site(vision_model) as site:
        site.kill(site.add_worker(SEEING))
        assert "vision" in site.get("/v1/models").json["data"][0]["skills"]
        assert "no --allowed-media-domains" in refusal(ask(site, chat_part(f"{host.url}/image")))[1]
    with running_site(vision_model) as site:
        site.add_worker(ROOMY)
        assert "vision" not in site.get("/v1/models").json["data"][0]["skills"]
        assert "this model cannot read" in refusal(ask(site, chat_part(FIRST)))[1]
    assert host.paths == []


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path == "/slow":
            self.server.closing.wait()
            return
        redirects = {"/moved": "/image", "/loop": "/loop", "/file": "file:///etc/hostname"}
        redirects["/away"] = f"http://localhost:{self.server.server_port}/image"  # this server, by a name not allowed
        self.send_response(302 if self.path in redirects else 404 if self.path == "/missing" else 200)
        self.send_header("Location", redirects.get(self.path, ""))
        self.end_headers()
        self.wfile.write(FIRST * (3 if self.path == "/large" else 1))


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.paths, server.closing, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_an_image_is_fetched_from_an_allowed_host_through_a_redirect(site, host):
    assert sent(site, ask(site, chat_part(f"{host.url}/moved"))).images[0].data == FIRST


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/away", "http://localhost is not among"),
        ("/file", "is not among"),
        ("/loop", "redirected more than 3 times"),
        ("/missing", "answered 404"),
        ("/large", "may fetch at most"),
        ("/slow", "took over"),
    ],
)
def test_a_fetch_keeps_to_its_hosts_and_limits(site, host, monkeypatch, path, message):
    monkeypatch.setattr(fetching, "MAX_BYTES", 2 * len(FIRST))
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.2 if path == "/slow" else 30)
    param, said = refusal(ask(site, chat_part(host.url + path)))
    assert (param, message in said) == (FIELD, True), said
    assert "/image" not in host.paths


@pytest.mark.parametrize("host", ["https://example.com", "example.com:443", "*.example.com", "a.com,b.com", ""])
def test_an_allowed_domain_is_one_exact_host(host):
    with pytest.raises(SetupError, match="exact name"):
        ImageSettings(allowed_hosts=(host,))
