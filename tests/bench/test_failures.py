import asyncio
import json
import socket

import pytest
from aiohttp import web

from tests.bench.server_double import (
    DONE,
    PING,
    dying,
    event,
    healthy,
    openai_events,
    overloaded,
    silent,
    streaming,
    text,
    usage,
)
from tokenyard.protocol.errors import SetupError


async def bad_gateway(request, body):
    return web.Response(text="<h1>Bad\nGateway</h1>", status=502)


async def only_pinging(request, body):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(PING)
        await asyncio.sleep(0.01)


FAILURES = {
    "HTTP 503: Too busy": overloaded,
    "HTTP 502: <h1>Bad Gateway</h1>": bad_gateway,
    "the connection broke": dying,
    "error event: Lost": streaming(lambda _: [text(), event(error={"message": "Lost"}), DONE]),
    "error event: Plain": streaming(lambda _: [event(error="Plain")]),
    "unreadable event": streaming(lambda _: [b"data: {\xff\n\n"]),
    "ended without [DONE]": streaming(lambda tokens: openai_events(tokens)[:-1]),
    "no finish reason": streaming(lambda tokens: [text(usage=usage(tokens)), DONE]),
    "no usage": streaming(lambda _: [text("a", "length"), DONE]),
    "got 127 of 128 tokens": streaming(lambda tokens: openai_events(tokens - 1)),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_request_is_reported_with_its_cause(serve, bench, cause):
    output = bench(f"{serve(FAILURES[cause]).url} --workload single")
    assert output.exit_code == 1
    assert cause in output.stdout


@pytest.mark.parametrize("answer", [silent, only_pinging])
def test_a_stalled_server_times_out(serve, bench, answer):
    """The server stalls from the warm-up on, so that no request has to be answered within the short timeout."""
    with pytest.raises(SetupError, match=r"warm-up request .* no progress for 0\.2 s"):
        bench(f"{serve(warm_up=answer).url} --model first --timeout 0.2")


def test_a_failure_in_the_background_ends_the_run(serve, bench):
    async def refuse_long_prompts(request, body):
        return await (overloaded if len(body["prompt"]) == 1024 else silent)(request, body)

    assert "Too busy" in bench(f"{serve(refuse_long_prompts).url} --workload mixed").stdout


def test_a_failed_run_is_left_out_and_the_others_go_on(serve, bench):
    async def fail_once(request, body):
        return await (overloaded if len(server.prompts) == 3 else healthy)(request, body)

    server = serve(fail_once)
    output = bench(f"{server.url} --workload single --runs 2 --json")
    report = json.loads(output.stdout)
    failed, whole = report["runs"]
    assert output.exit_code == 1
    assert (failed["failure"], failed["figures"]) == ("HTTP 503: Too busy", None)
    assert report["results"][0]["median"] == whole["figures"]


@pytest.mark.parametrize(
    ("behaviour", "arguments", "message"),
    [
        ({"api_key": "key"}, "{url}", r"HTTP 401: Invalid API key \(check --api-key\)"),
        ({"models": None}, "{url}", "Cannot list the models .* HTTP 404"),
        ({"models": "none"}, "{url}", "not a list of models"),
        ({"models": []}, "{url}", "lists no model that generates. Name one with --model"),
        ({}, "{url} --api-key k\x01y", "Keys are printable ASCII"),
        ({"warm_up": overloaded}, "{url}", "warm-up request .* Too busy"),
        ({}, "{url} --workload huge", "no workload named 'huge'. Choose from single, batch"),
        ({}, "{url} {url}/v1", "named twice"),
        ({}, "{url}:port", "is not a URL like"),
    ],
)
def test_a_mistake_is_explained_before_any_load_is_sent(serve, bench, behaviour, arguments, message):
    server = serve(**behaviour)
    with pytest.raises(SetupError, match=message):
        bench(arguments.format(url=server.url))
    assert not server.prompts


def test_an_unreachable_server_is_explained(bench):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="Is the server running"):
            bench(f"127.0.0.1:{not_listening.getsockname()[1]}")
