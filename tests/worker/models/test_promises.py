"""What holds for every native family: one seeded request, under each circumstance that could change its bits."""

import gc
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from msgspec import structs

from tests.adapters import store_adapter
from tests.matrix import matrix
from tests.worker.checkpoints import make_checkpoint, reference_model
from tests.worker.models.formats.writers import ACT_ORDER_WRITERS, SIZES, quantize_checkpoint
from tests.worker.peft_adapters import save_with_peft
from tests.worker.requests import answer, random_prompt, request, run_one
from tests.worker.runner.modelled_time import modelled_time
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.models.registry import FAMILIES
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load
from tokenyard.worker.startup.ranks import follow, lead

PROMPT = random_prompt(102)  # several windows long, and long enough for a snapshot of a recurrent state
SAMPLING = Sampling(seed=5, temperature=0.9, top_p=0.95, repetition_penalty=1.1)
MOVED_AFTER = 13  # tokens, which with the prompt fill seven blocks
SNAPSHOT_TOKENS = 64
SEEDED = partial(request, PROMPT, 24, SAMPLING, logprobs=3)


MORE = [
    "gemma4_text-experts",
    "gemma3",
    "gptq act-order",
    "qwen3_next with an adapter",
    "gptq act-order with an adapter",
]
QUICK = ["llama", "gpt_oss", "deepseek_v3", "qwen3_next with an adapter", "gptq act-order"]  # each kind of layer


@pytest.fixture(scope="module", params=matrix([*FAMILIES, *MORE], quick=QUICK))
def settings(request, tmp_path_factory):
    folder, variant = tmp_path_factory.mktemp(request.param), request.param.removesuffix(" with an adapter")
    if writer := ACT_ORDER_WRITERS.get(variant):  # the format that asks most of the code around the kernels
        folder, twin = quantize_checkpoint(make_checkpoint(folder / "plain", **SIZES), folder, writer)
    else:
        twin = make_checkpoint(folder, variant)
    store = None
    if variant != request.param:
        save_with_peft(adapter := tmp_path_factory.mktemp("adapter"), reference_model(twin))
        store_adapter(store := tmp_path_factory.mktemp("store"), adapter)
    return EngineSettings(str(folder), kv_cache_memory_bytes=4 << 20, adapter_store=store and str(store))


@pytest.fixture(scope="module")
def adapter(settings):
    """The seeded request has it, and the crowds do not."""
    return settings.adapter_store and next(Path(settings.adapter_store).iterdir()).name


@pytest.fixture(scope="module")
def seeded(adapter):
    return partial(SEEDED, adapter=adapter)


@pytest.fixture(scope="module")
def fresh(settings):
    """Makes engines with empty caches, which take turns on one copy of the weights."""
    loaded = load(settings)
    return lambda **limits: structs.replace(loaded, limits=structs.replace(loaded.limits, **limits)).engine()


@pytest.fixture(scope="module")
def alone(fresh, seeded):
    return answer(run_one(fresh(drafts=0), seeded()))


def resumed_at(engine, tokens_in_blocks):
    return SNAPSHOT_TOKENS if engine.limits.state_slots else tokens_in_blocks


def test_the_same_bits_in_any_batch(fresh, seeded, alone):
    crowd = [request(random_prompt(3 + 11 * each, each), 6 + 5 * each, Sampling(seed=each)) for each in range(6)]
    assert answer(run_one(fresh(step_tokens=29), seeded(), crowd)) == alone


def test_the_same_bits_from_the_cache(fresh, seeded, adapter, alone):
    engine = fresh()
    run_one(engine, request(PROMPT, 1, adapter=adapter))
    deltas = run_one(engine, seeded())
    assert deltas[0].prompt.cached_tokens == resumed_at(engine, 96)
    assert answer(deltas) == alone


def test_the_same_bits_with_speculation(fresh, adapter):
    """The biases make a random model repeat itself, though not so surely that no draft misses."""
    repeating = request(
        PROMPT, 40, Sampling(seed=1, temperature=4, logit_bias={5: 100, 6: 94}), logprobs=3, adapter=adapter
    )
    plain, fast = (run_one(fresh(drafts=drafts), repeating) for drafts in (0, 5))
    assert answer(fast) == answer(plain)
    assert len(fast) < len(plain)


def test_the_same_bits_after_preemption(fresh, seeded, adapter, alone):
    """The crowd alone just fits, so a preemption is that of the request which came last."""
    engine = fresh(blocks=21, window_blocks=21, drafts=0)
    run_one(engine, request([1], 1, adapter=adapter))  # or the crowd may fill the pool while the adapter loads
    crowd = [request(random_prompt(15, each), 30) for each in range(1, 8)]
    assert answer(run_one(engine, seeded(), crowd)) == alone
    assert engine.scheduler.preemptions > 0


def resumed(seeded, alone, cache_salt=""):
    return seeded(generated=[token for token, _ in alone[:MOVED_AFTER]], cache_salt=cache_salt, fetch_from="a peer")


def ask_for_kv(engine, generate):
    """Adds a request that is to fetch its KV, and returns the names of the blocks that it waits for."""
    engine.scheduler.add(generate)
    engine.run([])  # until it waits for them
    [wanted] = engine.scheduler.transfers.take_loads()
    return wanted.hashes


def finish_with_kv(engine, generate, hashes, contents):
    """The rest of that request's answer, which has to come from these blocks and not from a recompute."""
    assert engine.copier.write(generate.attempt, hashes, memoryview(contents)) == len(hashes)
    engine.copier.end_fetch(generate.attempt)
    with mock.patch.object(engine._runner, "forward", wraps=engine._runner.forward) as forward:
        deltas = engine.run([])[generate.attempt]
    starts = [chunk.start for call in forward.call_args_list for chunk in call.args[0].chunks]
    assert min(starts) == resumed_at(engine, 112)
    return answer(deltas)


def test_a_stream_moves_with_its_kv(settings, fresh, seeded, alone):
    source, target = fresh(), load(settings).engine()
    run_one(source, seeded())
    hashes = ask_for_kv(target, generate := resumed(seeded, alone))
    assert finish_with_kv(target, generate, hashes, source.copier.read(hashes)) == alone[MOVED_AFTER:]


@pytest.fixture(scope="module")
def rank_processes():
    """Two processes that serve one model after another, since starting them takes far longer than that."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        yield first, second


def as_leader(settings, rendezvous, work):
    engine = lead(settings, rendezvous)
    try:
        return work(engine)
    finally:
        for follower in engine._runner._followers:
            follower.close()
        dist.destroy_process_group()


def as_follower(settings, address):
    try:
        follow(settings, 1, address)
    finally:
        dist.destroy_process_group()
        gc.unfreeze()


def on_two_ranks(rank_processes, settings, work):
    """Returns `work(engine)`, which the first rank's process calls."""
    (first, second), both = rank_processes, structs.replace(settings, tensor_parallel=2, colocated_workers=2)
    with socket.create_server(("127.0.0.1", 0)) as rendezvous:
        following = second.submit(as_follower, both, address_of(rendezvous))
        result = first.submit(as_leader, both, rendezvous, work).result()
    following.result()
    return result


def exchange_streams(seeded, own_hashes, moved, engine):
    """Returns the engine's own answer, its KV of that, and the rest of a stream that has moved to it."""
    own = answer(run_one(engine, seeded(cache_salt="from two ranks")))
    contents = bytes(engine.copier.read(own_hashes))
    generate, hashes, _ = moved
    assert ask_for_kv(engine, generate) == hashes
    return own, contents, finish_with_kv(engine, *moved)


def assert_close(ours, theirs):
    assert [token for token, _ in ours] == [token for token, _ in theirs]
    assert [each.logprob for _, each in ours] == pytest.approx([each.logprob for _, each in theirs], abs=1e-4)


def test_two_ranks_match_one_and_streams_move_between_them(settings, fresh, seeded, alone, rank_processes):
    outgoing = structs.replace(resumed(seeded, alone), attempt=1)  # an id that the ranks' own process does not give out
    incoming = resumed(seeded, alone, "from two ranks")
    outgoing_hashes, one_rank = ask_for_kv(fresh(), outgoing), fresh()
    run_one(one_rank, seeded())
    moved = outgoing, outgoing_hashes, bytes(one_rank.copier.read(outgoing_hashes))
    incoming_hashes = ask_for_kv(one_rank, incoming)

    own, contents, rest = on_two_ranks(
        rank_processes, settings, partial(exchange_streams, seeded, incoming_hashes, moved)
    )
    assert_close(own, alone)
    assert_close(rest, alone[MOVED_AFTER:])
    assert_close(finish_with_kv(one_rank, incoming, incoming_hashes, contents), alone[MOVED_AFTER:])


def run_in_modelled_time(engine):
    with modelled_time():
        return run_one(engine, SEEDED())


def test_the_first_of_two_ranks_runs_a_draft_model_for_both(tiny, make_engine, rank_processes):
    settings = EngineSettings(str(tiny), kv_cache_memory_bytes=4 << 20, draft_folder=str(tiny))
    deltas = on_two_ranks(rank_processes, settings, run_in_modelled_time)
    assert_close(answer(deltas), answer(run_one(make_engine(speculate=0), SEEDED())))
    assert len(deltas) < 12
