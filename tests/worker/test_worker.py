"""A real worker, as frontends, the router and other workers see it over its sockets."""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from tests.waiting import until
from tests.worker.checkpoints import ascii_tokenizer, make_checkpoint, make_encoder
from tests.worker.requests import encoding, logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.blocks import hash_blocks, root_hash
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import (
    Accepted,
    Cancel,
    Deltas,
    Drain,
    FinishReason,
    FromWorker,
    Ping,
    Pong,
    Refused,
    Stopping,
)
from tokenyard.protocol.routing import CacheEvents, Hello, Load, Resync, ToRouter
from tokenyard.protocol.sockets import Dialer, Listener, address_of
from tokenyard.protocol.transfer import Blocks, Fetch
from tokenyard.worker import attempts, exchange, startup, transport
from tokenyard.worker.grammar import Constraint, Grammars
from tokenyard.worker.settings import EngineSettings, WorkerSettings
from tokenyard.worker.simulated import STAND_IN_BYTES
from tokenyard.worker.worker import Worker

pytestmark = pytest.mark.anyio

PROMPT = random_prompt(100)
ENDLESS = 100_000


def listening():
    return socket.create_server(("127.0.0.1", 0))


class Probe:
    """Plays the router and a frontend to one worker, and keeps all that it says."""

    def __init__(self, folder, max_waiting, **engine):
        self.heard = []
        self.router = Listener(listening(), ToRouter, self._hear_as_router)
        settings = EngineSettings(str(folder), neighbours=2, **engine)
        self.worker = Worker(WorkerSettings("w", "model", self.router.address, settings, max_waiting=max_waiting))
        self.frontend = Dialer(self.worker.address, FromWorker, self.heard.append)
        self.running = asyncio.ensure_future(asyncio.to_thread(self.worker.run))

    def all(self, kind):
        return [each for each in self.heard if isinstance(each, kind)]

    def deltas(self, generate):
        return [delta for each in self.all(Deltas) for delta in each.deltas if delta.attempt == generate.attempt]

    @property
    def info(self):
        return next((each.worker for each in reversed(self.all(Hello))), None)

    @property
    def occupancy(self):
        return self.all(Load | Hello)[-1].occupancy

    async def ask(self, message, reply):
        before = len(self.all(reply))
        self.frontend.send(message)
        return (await until(lambda: self.all(reply)[before:]))[0]

    async def generate(self, generate):
        self.frontend.send(generate)
        await until(lambda: any(delta.finish for delta in self.deltas(generate)))
        return self.deltas(generate)

    async def emptied(self):
        await until(lambda: self.occupancy.running + self.occupancy.waiting + self.occupancy.blocks_in_use == 0)

    def _hear_as_router(self, peer, message):
        self.peer = peer
        self.heard.append(message)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=2 * ENDLESS)


@pytest.fixture
async def start(long, monkeypatch):
    monkeypatch.setattr(attempts, "SILENCE_S", 1000)  # a probe does not ping
    probes = []

    async def start(folder=long, max_waiting=100, state="ready", **engine):
        probes.append(probe := Probe(folder, max_waiting, **engine))
        await until(lambda: probe.info and probe.info.state == state, timeout_s=300)
        return probe

    yield start
    for probe in probes:
        probe.frontend.close()
        probe.worker.drain()
    await asyncio.wait([probe.running for probe in probes])
    for probe in probes:
        probe.router.close()


async def test_a_worker_streams_what_its_engine_makes_and_announces_the_blocks(start, make_engine, long):
    probe = await start()
    deltas = await probe.generate(generate := request(PROMPT, 20))
    assert tokens_of(deltas) == tokens_of(run_one(make_engine(long), generate))
    await until(lambda: any(generate.attempt in load.arrived for load in probe.all(Load)))
    await probe.emptied()
    hashes = hash_blocks(root_hash(probe.info.card.identity, ""), PROMPT + tokens_of(deltas)[:-1], 16)
    assert {each for events in probe.all(CacheEvents) for each in events.stored} >= set(hashes)
    assert probe.all(Load)[-1].rates.prefill_tokens_per_s > 0

    greetings = len(probe.all(Hello))
    probe.router.send(probe.peer, Resync())
    [snapshot] = await until(lambda: probe.all(Hello)[greetings:])
    assert set(snapshot.blocks) >= set(hashes)
    assert snapshot.event_number == probe.all(CacheEvents)[-1].number


async def test_a_request_that_cannot_run_is_refused_and_harms_nobody(start):
    probe = await start()
    refusal = await probe.ask(request([10**6]), Refused)
    assert "1000000" in refusal.reason and refusal.retry_after_s is None
    assert len(await probe.generate(request(PROMPT, 3))) == 3


@pytest.mark.parametrize("place", [(Grammars, "compile"), (Constraint, "allowed"), (Constraint, "advance")])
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
    released, compile_grammar = threading.Event(), Grammars.compile
    monkeypatch.setattr(Grammars, "compile", lambda *arguments: released.wait() and compile_grammar(*arguments))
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
        engine.step = lambda: (engine.scheduler.occupancy().waiting and stepped.wait(), step())[1]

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
    caplog.set_level("DEBUG", "tokenyard.worker.service")
    await probe.generate(served := request(PROMPT, 3, request_id="served"))
    await probe.ask(refused := request([10**6], request_id="refused"), Refused)
    assert [(each.request_id, each.getMessage()) for each in caplog.records] == [
        ("served", f"Took attempt {served.attempt}."),
        ("served", f"Ended attempt {served.attempt} at position 3: length."),
        ("refused", f"Refused attempt {refused.attempt}: it cannot be run."),
    ]


async def test_a_draining_worker_finishes_what_it_has_and_then_returns(start):
    probe = await start(kind="simulated")
    await probe.ask(generate := request(PROMPT, 400), Deltas)
    probe.frontend.send(Drain())
    await probe.running
    assert probe.info.state == "draining"
    assert len(probe.deltas(generate)) == 400


async def test_a_model_that_cannot_load_raises_from_run(start):
    probe = await start(max_model_len=10**9, state="starting")
    with pytest.raises(SetupError, match="--max-model-len"):
        await probe.running


async def test_a_fetch_in_many_chunks_takes_what_the_peer_has_and_computes_the_rest(start, monkeypatch):
    monkeypatch.setattr(exchange, "CHUNK_BYTES", 20_000)  # two blocks
    source, target = await asyncio.gather(start(), start())
    prompt = random_prompt(500)
    await source.generate(request(prompt[:340], 1))
    deltas = await target.generate(request(prompt, logprobs=2, fetch_from=source.info.blocks_address))
    assert deltas[0].prompt.cached_tokens == 21 * 16
    undisturbed = await source.generate(request(prompt, logprobs=2, cache_salt="fresh"))
    assert (tokens_of(deltas), logprobs_of(deltas)) == (tokens_of(undisturbed), logprobs_of(undisturbed))
    await asyncio.gather(source.emptied(), target.emptied())
    assert target.occupancy.blocks_fetched == 21
    assert target.all(Load)[-1].rates.fetch_tokens_per_s > 0


async def test_the_wait_for_a_peers_step_does_not_count_against_the_link(start, monkeypatch):
    def answer(asker, fetch):
        skipped_s.append(1000)
        source.send(asker, Blocks(fetch.number, memoryview(bytes(STAND_IN_BYTES * len(fetch.hashes))), queued_s=1000))

    target, skipped_s = await start(kind="simulated"), []
    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped_s)))
    with contextlib.closing(source := Listener(listening(), Fetch, answer)):
        await target.generate(request(PROMPT, fetch_from=source.address))
    assert await until(lambda: target.all(Load)[-1].rates.fetch_tokens_per_s) > len(PROMPT) / 1000


async def test_nothing_is_fetched_from_a_peer_with_other_weights(start, tmp_path):
    other = make_checkpoint(tmp_path, seed=1, max_position_embeddings=2 * ENDLESS)
    source, target = await asyncio.gather(start(other), start())
    await source.generate(request(PROMPT, 1))
    deltas = await target.generate(request(PROMPT, fetch_from=source.info.blocks_address))
    assert deltas[0].prompt.cached_tokens == 0


@pytest.mark.parametrize("peer", ["absent", "dying", "garbled", "frozen", "slow"])
async def test_a_failed_fetch_costs_a_recompute_and_nothing_else(start, monkeypatch, make_engine, long, peer):
    monkeypatch.setattr(transport, "SILENCE_S", 0.1 if peer == "frozen" else 1000)
    monkeypatch.setattr(exchange, "LEAST_PATIENCE_S", 0.1 if peer == "slow" else 1000)

    def answer(asker, fetch):
        if peer == "dying":
            source.close()
        elif peer == "garbled":
            source.send(asker, Blocks(fetch.number, memoryview(b"not a whole block")))

    target = await start()
    with contextlib.closing(source := Listener(listening(), Fetch, answer)):
        address = source.address
        if peer == "absent":
            with listening() as bound:
                address = address_of(bound)
        deltas = await target.generate(generate := request(PROMPT, fetch_from=address))
    assert tokens_of(deltas) == tokens_of(run_one(make_engine(long), request(generate.prompt)))
    await target.emptied()


async def test_cancelling_in_a_held_fetch_leaks_nothing_and_stalls_nobody(start, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_S", 1000)
    monkeypatch.setattr(exchange, "LEAST_PATIENCE_S", 1000)
    target, fetches = await start(kv_cache_memory_bytes=20 * 8192), []
    with contextlib.closing(source := Listener(listening(), Fetch, lambda _, fetch: fetches.append(fetch))):
        for count in range(1, 25):  # more often than the pool has blocks
            target.frontend.send(held := request(random_prompt(100, seed=count), fetch_from=source.address))
            await until(lambda: len(fetches) == count)  # noqa: B023
            assert len(await target.generate(request([1, 2, 3], 2))) == 2
            target.frontend.send(Cancel(held.attempt))
        await target.emptied()


async def test_an_embedder_answers_with_one_delta_and_each_kind_of_worker_refuses_the_others_orders(start, tmp_path):
    embedder, generator = await start(make_encoder(tmp_path)), await start()
    [delta] = await embedder.generate(encoding(PROMPT, [5]))
    assert len(delta.outputs) == 2 * embedder.info.card.dimensions * 4
    assert embedder.info.blocks_address is None
    assert (await embedder.ask(request(PROMPT), Refused)).reason == "This model does not generate."
    assert (await generator.ask(encoding(PROMPT), Refused)).reason == "This model only generates."
    await embedder.emptied()
