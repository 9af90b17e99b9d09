"""How a cache is divided between recurrent states and KV, at Qwen3.5-27B's sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.protocol.errors import SetupError
from tokenyard.worker.engine.step import Limits
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.sizing import KVNeeds
from tokenyard.worker.startup.state_sizing import StateNeeds

GIB, TOKEN_BYTES, STATE_BYTES = 2**30, 65_536, 153_944_064


def fit(budget, max_model_len=None, sequences=256):
    """The context, the tokens of KV, the state slots and the sequences."""
    settings = EngineSettings("model", max_model_len=max_model_len, kv_cache_memory_bytes=budget)
    limits, kv = Limits(0, max_model_len or 262_144, sequences, 8192), KVNeeds(16 * TOKEN_BYTES, 0, 0, 0, 0)
    limits, rest = StateNeeds.of(STATE_BYTES, limits, bool(max_model_len)).fit(settings, limits, kv, budget)
    context, blocks, _ = kv.fit(settings, limits.model_len, rest)
    return context, 16 * blocks, limits.state_slots, limits.sequences


@pytest.mark.parametrize(
    ("gib", "max_model_len", "expected"),
    [
        (16, None, (233_952, 233_952, 12, 5)),
        (16, 32_768, (32_768, 97_712, 70, 34)),
        (64, None, (262_144, 386_144, 282, 140)),
    ],
)
def test_states_and_kv_share_the_cache(gib, max_model_len, expected):
    assert fit(gib * GIB, max_model_len) == expected


@given(st.integers(GIB // 2, 200 * GIB), st.none() | st.integers(2, 262_144), st.integers(1, 512))
def test_what_is_planned_fits_and_only_what_cannot_is_refused(budget, max_model_len, sequences):
    if 3 * STATE_BYTES + -(-(max_model_len or 2) // 16) * 16 * TOKEN_BYTES > budget:
        with pytest.raises(SetupError, match=r"3 recurrent states of 14.* MiB need .* Lower --max-model-len"):
            fit(budget, max_model_len, sequences)
        return
    context, tokens, slots, running = fit(budget, max_model_len, sequences)
    assert tokens * TOKEN_BYTES + slots * STATE_BYTES <= budget
    assert context <= tokens and context == (max_model_len or context)
    assert 1 <= running <= sequences and 2 * running < slots
