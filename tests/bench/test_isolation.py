import asyncio
import json
import os
import time

import aiohttp
import pytest
from msgspec import inspect
from msgspec.structs import replace

from tests.frontend.site import CARD, running_site
from tokenyard.bench.isolation.cases import GENERATOR, Case
from tokenyard.bench.isolation.fields import large_fields
from tokenyard.bench.isolation.trial import MAX_GAP_S, Trials
from tokenyard.frontend.api.anthropic.request import MessagesRequest
from tokenyard.frontend.api.llama.request import NativeCompletionRequest
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.api.openai.completions import CompletionRequest
from tokenyard.frontend.api.openai.responses import ResponsesRequest
from tokenyard.frontend.inputs.model import load_model


@pytest.fixture(scope="module")
def site(smollm2):
    with running_site(load_model(GENERATOR, smollm2)) as site:
        site.add_worker(replace(CARD, max_model_len=8192), model=GENERATOR)
        yield site


def outcome_of(site, case):
    async def run():
        async with aiohttp.ClientSession() as http:
            return await Trials(http, f"http://127.0.0.1:{site.port}", [os.getpid()]).run(case)

    return asyncio.run(run())


def test_a_request_that_stalls_the_frontend_fails_its_case(site, monkeypatch):
    decode = ChatRequest.decode
    monkeypatch.setattr(ChatRequest, "decode", lambda raw: time.sleep(MAX_GAP_S + 0.1) or decode(raw))
    outcome = outcome_of(site, large_fields()["chat.messages"])
    assert (outcome.flaw, outcome.passed) == (None, False)
    assert outcome.longest_gap_s > MAX_GAP_S


def test_a_short_answer_or_a_refusal_fails_its_case(site):
    assert outcome_of(site, Case("/v1/completions", {"prompt": "x", "max_tokens": 2}, 3)).flaw == "2 tokens of 3"
    assert outcome_of(site, Case("/v1/completions", {"prompt": "x", "n": 0})).flaw.startswith("HTTP 400: `n`")


def has_size(kind):
    """Whether a value of this type can hold a list or a dict."""
    match kind:
        case inspect.Metadata():
            return has_size(kind.type)
        case inspect.UnionType():
            return any(map(has_size, kind.types))
        case inspect.StructType():
            return any(has_size(field.type) for field in kind.fields)
    return isinstance(kind, inspect.CollectionType | inspect.DictType)


def test_every_field_that_holds_a_collection_is_in_a_valid_case():
    cases, missing = large_fields().values(), {}
    for path, shape in {
        "/v1/chat/completions": ChatRequest,
        "/v1/completions": CompletionRequest,
        "/v1/responses": ResponsesRequest,
        "/v1/messages": MessagesRequest,
        "/completion": NativeCompletionRequest,
    }.items():
        bodies = [case.body for case in cases if case.path == path]
        assert all(shape.decode(json.dumps(body).encode()) for body in bodies)
        fields = {field.encode_name for field in inspect.type_info(shape).fields if has_size(field.type)}
        missing[path] = fields.difference(*bodies)
    assert not any(missing.values()), missing
