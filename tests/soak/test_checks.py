"""The soak's checks can fail: each kind of wrong answer is counted as a fault, and each kind of leak is one."""

import asyncio
import json
import random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from tests.soak import traffic as traffic_module
from tests.soak.deployment import LIMITED, TENANTS, UNLIMITED
from tests.soak.footprint import SLACK_MIB, Footprint, has_leaked
from tests.soak.mix import Request
from tests.soak.traffic import Traffic

pytestmark = pytest.mark.anyio

REQUEST = Request("completions", b'{"stream":true}', model="chat")
DONE = "[DONE]"
AT_LIMIT = "this key may have 2 request(s) at a time"


def chunk(text, logprob=-1.0, finish=None, fingerprint="v1"):
    choice = {"index": 0, "text": text, "finish_reason": finish, "logprobs": {"token_logprobs": [logprob]}}
    return json.dumps({"system_fingerprint": fingerprint, "choices": [choice]})


FIRST, LAST = chunk("a"), chunk("b", finish="length")


async def checked(second_answer, behaviour="ordinary", tenant=UNLIMITED[0]):
    """The `Traffic` after a right answer and then this one: a stream's events, a 429's text, or None for silence."""
    answers = iter([[FIRST, LAST, DONE], second_answer])

    async def answer(_):
        if (events := next(answers)) is None:
            await asyncio.Event().wait()
        if isinstance(events, str):
            return web.Response(status=429, text=events)
        return web.Response(text="".join(f"data: {each}\n\n" for each in events))

    (app := web.Application()).router.add_post("/v1/completions", answer)
    async with LoopbackServer(app) as server:
        traffic = Traffic(str(server.make_url("")), dict.fromkeys(TENANTS, "key"), [REQUEST])
        async with traffic:
            await traffic.learn_twins(1)
        with pytest.MonkeyPatch.context() as patch:
            if second_answer is None:
                patch.setattr(traffic_module, "HANG_S", 0.05)
            async with traffic:
                await traffic.check(REQUEST, tenant, behaviour, random.Random(0))
    traffic.compare_the_rest()
    return traffic


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        ([LAST, DONE], "differs"),
        ([FIRST, FIRST, LAST, DONE], "differs"),
        ([chunk("a", logprob=-1.0000001), LAST, DONE], "differs"),
        ([FIRST, chunk("b", finish="stop"), DONE], "differs"),
        ([FIRST, chunk("b", finish="length", fingerprint="v2"), DONE], "one answer has the fingerprints"),
        ([chunk("a", fingerprint="v2"), DONE], "v2 is no version of chat"),
        ([FIRST, LAST], "broke off"),
        ([FIRST, '{"error": {"message": "The worker failed."}}', DONE], "The worker failed."),
        (AT_LIMIT, "429"),
        (None, "Timeout"),
    ],
)
async def test_an_answer_that_is_wrong_broken_refused_or_missing_is_a_fault(answer, fault):
    traffic = await checked(answer)
    [counted] = traffic.faults
    assert fault in counted and not traffic.succeeded


async def test_a_cancelled_stream_must_begin_as_its_twin_does():
    assert (await checked([FIRST, DONE], "cancelling")).succeeded == {"cancelling": 1}
    assert (await checked([chunk("x"), DONE], "cancelling")).faults


async def test_even_the_tenant_with_a_limit_may_not_be_refused_for_another_reason():
    assert (await checked("The queue is full.", tenant=LIMITED)).faults


def test_more_memory_descriptors_or_processes_are_a_leak_and_so_is_a_missing_process():
    before = Footprint(processes=2, mib=100, descriptors=30)
    assert not has_leaked(before, Footprint(2, 100 + SLACK_MIB, 30))
    for change in {"mib": 101 + SLACK_MIB}, {"descriptors": 31}, {"processes": 3}, {"processes": 1}:
        assert has_leaked(before, before._replace(**change))
