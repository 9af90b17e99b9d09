"""A simulated engine stands in for a hybrid model, with the real scheduler, blocks and snapshots."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.engine.step import Chunk, SchedulerOutput
from tokenyard.worker.kv_cache.states import StateSlots
from tokenyard.worker.kv_transfer.opening import open_tiers
from tokenyard.worker.runner.simulated import SIMULATED_BLOCK_BYTES
from tokenyard.worker.runner.simulated_timing import Timing
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.simulation import simulated_engine

QWEN3_5_27B = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 64,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def simulating(folder, fields=QWEN3_5_27B, **options):
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": fields}))
    return EngineSettings(str(folder), kind="simulated", simulated_step_s=0, **options)


@pytest.mark.parametrize("layers", [{}, {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16}])
def test_a_simulated_state_has_the_size_of_the_models(tmp_path, layers):
    card = simulated_engine(simulating(tmp_path, QWEN3_5_27B | layers)).card
    assert card.has_state and card.wire_bytes == (SIMULATED_BLOCK_BYTES, 74 * SIMULATED_BLOCK_BYTES)  # of 2 MiB each


def test_a_malformed_hybrid_config_is_refused_with_the_field(tmp_path):
    with pytest.raises(SetupError, match="full_attention_interval"):
        simulated_engine(simulating(tmp_path, QWEN3_5_27B | {"full_attention_interval": 0}))


def test_a_step_pays_to_read_and_to_write_each_state():
    step = SchedulerOutput([], [Chunk(0, 99, 100, None, 1)], states=StateSlots([0], [0], [0]))
    assert Timing(state_blocks=74).step_s(step) == pytest.approx(0.006 + (100 + 2 * 74 * 16) * 47e-9)


def test_a_tier_that_cannot_hold_a_state_is_refused(tmp_path):
    small = simulating(tmp_path, kv_offloading_bytes=100 << 20)
    with pytest.raises(SetupError, match="too little to keep a recurrent state of 148"):
        open_tiers(small, simulated_engine(small))


def test_a_simulated_handover_moves_the_state(tmp_path):
    source, target = (simulated_engine(simulating(tmp_path)) for _ in range(2))
    prompt = random_prompt(1000)
    first = tokens_of(run_one(source, request(prompt, 1)))
    target.run([resumed := request(prompt, 9, generated=first, fetch_from="source")])
    [load] = target.scheduler.transfers.take_loads()
    assert len(contents := source.copier.read(load.hashes)) == (74 + 60) * SIMULATED_BLOCK_BYTES
    assert target.copier.write(load.attempt, load.hashes, contents) == 1 + 60
    target.copier.end_fetch(load.attempt)
    assert first + tokens_of(target.run([])[resumed.attempt]) == tokens_of(run_one(source, request(prompt, 9)))


@settings(max_examples=15)
@given(
    turns=st.lists(st.tuples(st.integers(1, 1500), st.integers(1, 330), st.booleans(), st.integers(0, 32)), max_size=3)
)
def test_the_next_turn_starts_at_most_256_tokens_before_it_parts_from_the_last(tmp_path_factory, turns):
    """A template keeps the answer or drops it, and may rewrite the last tokens of what it keeps."""
    engine = simulated_engine(simulating(tmp_path_factory.getbasetemp(), max_model_len=8192, max_num_seqs=2))
    history = []
    for seed, (asked, answered, keeps_answer, rewritten) in enumerate([(700, 200, True, 0), *turns, (9, 1, True, 0)]):
        prompt = history + random_prompt(asked, seed)
        deltas = run_one(engine, request(prompt, answered))
        assert len(history) - deltas[0].prompt.cached_tokens <= 256
        history = prompt + tokens_of(deltas) if keeps_answer else prompt
        history = history[: len(history) - min(rewritten, asked)]
