import math

import pytest
from aiohttp import web

from tokenyard.bench.endpoints import parse_url
from tokenyard.bench.perplexity import PASSAGES, measure
from tokenyard.protocol.errors import SetupError


def answering(*choices):
    async def answer(request, body):
        return web.json_response({"choices": [{"logprobs": each and {"token_logprobs": each}} for each in choices]})

    return answer


def test_every_token_but_the_first_of_each_passage_counts_alike(serve):
    server = serve(warm_up=answering([None, -1, -2, -3], [None, -6]), api_key="key")
    assert measure(parse_url(f"{server.url}/v1", "key")) == pytest.approx(math.exp(3))
    assert len(set(server.bodies[0]["prompt"])) == PASSAGES


@pytest.mark.parametrize(
    ("behaviour", "expected_error"),
    [
        ({"api_key": "key"}, "answered HTTP 401: Invalid API key"),
        ({"warm_up": answering(None)}, "gave no logprobs"),
        ({"warm_up": answering([None])}, "has to support `echo`"),
    ],
)
def test_a_server_that_scores_nothing_is_named(serve, behaviour, expected_error):
    server = serve(**behaviour)
    with pytest.raises(SetupError, match=f"{server.url}.*{expected_error}"):
        measure(parse_url(server.url))
