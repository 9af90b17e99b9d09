"""A real worker, as frontends and the router see it over its sockets."""

import contextlib
import itertools
import threading
import time

import pytest
from msgspec.structs import replace

from tests.waiting import until
from tests.worker.checkpoints import ascii_tokenizer, make_encoder
from tests.worker.requests import pooling_request, request, run_one, tokens_of
from tests.worker.server.probe import ENDLESS, PROMPT
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import (
    Accepted,
    Cancel,
    Deltas,
    Drain,
    DrainAsked,
    FinishReason,
    Hold,
    Ping,
    Pong,
    Refused,
    Stopping,
    WrongModel,
)
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.protocol.routing import CacheEvents, Hello, Load, Resync
from tokenyard.protocol.sockets.dialer import Dialer
from tokenyard.worker.engine.grammar import GrammarCompiler, GrammarMatcher
from tokenyard.worker.pooling.engine import PoolingEngine
from tokenyard.worker.runner.model_runner import ModelRunner
from tokenyard.worker.server import attempts, server
from tokenyard.worker.server.service import Service
from tokenyard.worker.startup import startup

pytestmark = pytest.mark.anyio


async def test_a_worker_streams_what_its_engine_makes_and_announces_the_blocks(start, make_engine, long):
    probe = await start()
    deltas = await probe.generate(generate := request(PROMPT, 20))
    assert tokens_of(deltas) == tokens_of(run_one(make_engine(long), generate))
    await until(lambda: any(generate.attempt in load.arrived for load in probe.all(Load)))
    await probe.emptied()
    hashes = block_hashes(Prompt(PROMPT + tokens_of(deltas)[:-1]), probe.info.card)
    assert {each for events in probe.all(CacheEvents) for each in events.stored} >= set(hashes)
    assert probe.all(Load)[-1].rates.prefill_tokens_per_s > 0

    greetings = len(probe.all(Hello))
    probe.router.send(probe.peer, Resync())
    [snapshot] = await until(lambda: probe.all(Hello)[greetings:])
    assert set(snapshot.blocks) >= set(hashes)
    assert snapshot.event_number == probe.all(CacheEvents)[-1].number


@pytest.mark.parametrize("pools", [False, True])
async def test_a_request_shows_as_running_during_its_first_step(start, monkeypatch, tmp_path, pools):
    probe = await (start(make_encoder(tmp_path)) if pools else start())
    released, (owner, name) = threading.Event(), (PoolingEngine, "_run") if pools else (ModelRunner, "forward")
    compute = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: released.wait() and compute(*arguments))
    probe.frontend.send(held := pooling_request(PROMPT[:20]) if pools else request(PROMPT[:20], 1))
    try:
        [load] = await until(lambda: [each for each in probe.all(Load) if each.arrived])
    finally:
        released.set()
    assert (load.occupancy.running, load.occupancy.waiting, load.occupancy.queued_tokens) == (1, 0, 20)
    assert load.arrived == load.prefilling == [held.attempt]
    await probe.emptied()


async def test_a_request_that_cannot_run_is_refused_and_harms_nobody(start):
    probe = await start()
    refusal = await probe.ask(request([10**6]), Refused)
    assert "1000000" in refusal.reason and refusal.retry_after_s is None
    assert len(await probe.generate(request(PROMPT, 3))) == 3


@pytest.mark.parametrize(
    "place", [(GrammarCompiler, "compile"), (GrammarMatcher, "bitmask"), (GrammarMatcher, "accept_token")]
)
async def test_an_exception_over_one_request_ends_it_alone_and_is_logged_with_its_id(start, monkeypatch, caplog, place):
    probe = await start()
    monkeypatch.setattr(*place, lambda *_: 1 / 0)
    await probe.ask(bystander := request(PROMPT, 200), Accepted)
    [delta] = await probe.generate(request(PROMPT, grammar='start: "ok"', request_id="doomed"))
    assert (delta.finish, delta.fault) == (FinishReason.ERROR, None)
    assert [each.request_id for each in caplog.records if each.levelname == "ERROR"] == ["doomed"]
    await until(lambda: len(tokens_of(probe.deltas(bystander))) == 200)
    await probe.emptied()


async def test_a_grammar_compiles_while_other_requests_run_and_a_bad_one_is_refused(start, monkeypatch):
    released, compile_grammar = threading.Event(), GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *arguments: released.wait() and compile_grammar(*arguments))
    probe, stopping = await start(), Stopping(9, eos_tokens=frozenset([2]))
    probe.frontend.send(held := request(PROMPT, stopping=stopping, grammar='start: "ok"'))
    probe.frontend.send(dropped := request(PROMPT, stopping=stopping, grammar='start: "ok"'))
    probe.frontend.send(Cancel(dropped.attempt))
    assert len(await probe.generate(request(PROMPT, 3))) == 3
    released.set()
    assert "unclosed group" in (await probe.ask(request(PROMPT, grammar="start: /(/"), Refused)).reason
    await until(lambda: len(probe.deltas(held)) == 3)
    assert ascii_tokenizer().decode(tokens_of(probe.deltas(held))) == "ok"
    assert Accepted(dropped.attempt) not in probe.heard


@pytest.mark.parametrize("ending", ["cancelled", "left out of a ping", "closed", "silent"])
async def test_an_attempt_that_nobody_wants_gives_its_blocks_back(start, monkeypatch, ending):
    probe = await start(kind="simulated")
    await probe.ask(generate := request(PROMPT, ENDLESS), Deltas)
    await until(lambda: probe.occupancy.blocks_in_use)
    match ending:
        case "cancelled":
            probe.frontend.send(Cancel(generate.attempt))
        case "left out of a ping":
            probe.frontend.send(Ping([]))
        case "closed":
            probe.frontend.close()
        case "silent":
            monkeypatch.setattr(attempts, "SILENCE_S", 0.1)
    await probe.emptied()


async def test_a_pong_agrees_with_the_deltas_before_it(start):
    probe = await start(kind="simulated")
    await probe.ask(generate := request(PROMPT, ENDLESS), Deltas)
    pong = await probe.ask(Ping([generate.attempt, 7]), Pong)
    before = itertools.takewhile(lambda each: each is not pong, probe.heard)
    assert pong.positions == {generate.attempt: sum(isinstance(each, Deltas) for each in before), 7: None}


async def test_pings_are_answered_while_the_engine_loads_and_while_a_step_hangs(start, monkeypatch):
    loaded, stepped, warm_up = threading.Event(), threading.Event(), startup.warm_up

    def stall(engine):
        warm_up(engine)
        loaded.wait()
        step = engine.step
        engine.step = lambda **hooks: (engine.scheduler.occupancy().waiting and stepped.wait(), step(**hooks))[1]

    monkeypatch.setattr(startup, "warm_up", stall)
    probe = await start(kind="simulated", state="starting")
    assert (await probe.ask(Ping([]), Pong)).step_s == 0
    loaded.set()
    await until(lambda: probe.info.state == "ready")
    await probe.ask(generate := request(PROMPT), Accepted)
    while (pong := await probe.ask(Ping([generate.attempt]), Pong)).step_s < 0.1:
        pass
    stepped.set()
    assert pong.positions == {generate.attempt: 0} and pong.expected_step_s > 0 and not pong.stuck


async def test_a_full_queue_refuses_newcomers_but_not_streams_that_are_moving_in(start):
    probe = await start(kind="simulated", max_num_seqs=1, max_waiting=2)
    await probe.generate(request(PROMPT, 10))
    await probe.ask(request(PROMPT, ENDLESS), Deltas)
    await until(lambda: probe.occupancy.running == 1 and not probe.occupancy.waiting)
    replies = [await probe.ask(request(PROMPT, ENDLESS), Accepted | Refused) for _ in range(3)]
    assert [type(each) for each in replies] == [Accepted, Accepted, Refused]
    assert replies[-1].retry_after_s > 0
    assert isinstance(await probe.ask(request(PROMPT, admitted=True), Accepted | Refused), Accepted)
    probe.frontend.send(Ping([]))


async def test_the_time_in_the_queue_runs_from_arrival_to_the_first_step(start):
    probe = await start(kind="simulated", max_num_seqs=1)
    await probe.ask(ahead := request(PROMPT, ENDLESS), Deltas)
    sent_s = time.monotonic()
    await probe.ask(behind := request(PROMPT, 1), Accepted)
    accepted_s = time.monotonic()
    await probe.ask(Ping([ahead.attempt, behind.attempt]), Deltas)
    held_s = time.monotonic() - accepted_s
    probe.frontend.send(Cancel(ahead.attempt))
    [delta] = await until(lambda: probe.deltas(behind))
    assert held_s < delta.prompt.queued_s < time.monotonic() - sent_s


async def test_the_log_follows_a_request_by_its_id_and_quotes_no_token(start, caplog):
    probe = await start(kind="simulated")
    caplog.set_level("DEBUG", "tokenyard.worker.server.service")
    await probe.generate(served := request(PROMPT, 3, request_id="served"))
    await probe.ask(refused := request([10**6], request_id="refused"), Refused)
    assert [(each.request_id, each.getMessage()) for each in caplog.records] == [
        ("served", f"Took attempt {served.attempt}."),
        ("served", f"Ended attempt {served.attempt} at position 3: length."),
        ("refused", f"Refused attempt {refused.attempt}: it cannot be run."),
    ]


async def test_a_draining_worker_finishes_what_it_has_and_then_returns(start):
    probe = await start(kind="simulated")
    await probe.ask(generate := request(PROMPT, 100), Deltas)
    probe.frontend.send(Drain())
    await probe.running
    assert probe.info.state == "draining"
    assert len(probe.deltas(generate)) == 100


@pytest.mark.parametrize("supervisor_stays", [True, False])
async def test_a_held_worker_serves_until_its_supervisor_lets_it_drain_or_goes(start, monkeypatch, supervisor_stays):
    probe = await start(kind="simulated")
    monkeypatch.setattr(server, "SILENCE_S", 600)
    with contextlib.closing(Dialer(probe.worker.address, Pong | DrainAsked, probe.heard.append)) as supervisor:
        supervisor.send(Hold())
        supervisor.send(Ping([]))
        await until(lambda: probe.all(Pong))
        await probe.ask(Drain(), DrainAsked)
        assert len(await probe.generate(request(PROMPT, 5))) == 5
        assert probe.info.state == "ready"
        if supervisor_stays:
            supervisor.send(Drain())
        else:
            monkeypatch.setattr(server, "SILENCE_S", 0.1)
            supervisor.send(Hold())
        await until(probe.running.done)
    assert probe.info.state == "draining"


async def test_a_worker_that_can_no_longer_deliver_its_deltas_does_not_go_on_looking_alive(start, monkeypatch):
    probe = await start(kind="simulated")
    monkeypatch.setattr(Service, "deliver", lambda *_: 1 / 0)
    probe.frontend.send(request(PROMPT))
    await until(probe.running.done)
    assert probe.running.exception().subgroup(ZeroDivisionError)


async def test_a_model_that_cannot_load_raises_from_run(start):
    probe = await start(max_model_len=10**9, state="starting")
    with pytest.raises(SetupError, match="--max-model-len"):
        await probe.running


async def test_an_embedder_answers_with_one_delta_and_each_kind_of_worker_refuses_the_others_orders(start, tmp_path):
    embedder, generator = await start(make_encoder(tmp_path)), await start()
    [delta] = await embedder.generate(pooling_request(PROMPT, [5]))
    assert len(delta.outputs) == 2 * embedder.info.card.dimensions * 4
    assert embedder.info.blocks_address is None
    assert (await embedder.ask(request(PROMPT), Refused)).reason == "This model does not generate."
    assert (await generator.ask(pooling_request(PROMPT), Refused)).reason == "This model only generates."
    await embedder.emptied()


async def test_an_order_that_was_meant_for_another_model_is_not_run(start):
    probe = await start()
    stray = replace(request(PROMPT, 5), identity="another model")
    assert await probe.ask(stray, WrongModel) == WrongModel(stray.attempt)
    await probe.generate(replace(request(PROMPT, 5), identity=probe.info.card.identity))
    assert probe.deltas(stray) == []
