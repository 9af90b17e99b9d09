import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tokenyard.protocol.errors import SetupError
from tokenyard.worker.engine.step import Limits
from tokenyard.worker.kv_cache.spec import KVCacheSpec, group_layers, window_span
from tokenyard.worker.machine import MemoryShortage
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.sizing import KVNeeds, fitted_context

GIB = 2**30


def layers(full, windowed, window, kv_heads, head_size):
    return [KVCacheSpec(16, kv_heads, head_size, 2, each) for each in [None] * full + [window] * windowed]


GEMMA_3_27B, GPT_OSS_20B, MISTRAL_7B = (
    layers(10, 52, 1024, 16, 128),
    layers(12, 12, 128, 8, 64),
    layers(0, 32, 4096, 8, 128),
)


def fit(specs, budget, wanted=131_072, max_model_len=None, sequences=256, step_tokens=8192):
    """The context, and the tokens of each full and each window group."""
    needs = KVNeeds.of(group_layers(specs), Limits(0, wanted, sequences, step_tokens), bool(max_model_len))
    settings = EngineSettings("model", max_model_len=max_model_len, kv_cache_memory_bytes=budget)
    context, blocks, window_blocks = needs.fit(settings, max_model_len or wanted, budget)
    return context, 16 * blocks, 16 * window_blocks


@pytest.mark.parametrize(
    ("specs", "gib", "with_all_kept", "expected"),
    [
        (GEMMA_3_27B, 16, 33_824, (131_072, 131_088, 15_120)),
        (GPT_OSS_20B, 4, 87_376, (131_072, 131_072, 43_680)),
        (GPT_OSS_20B, 56, 1_223_328, (131_072, 2_274_480, 172_192)),
        (MISTRAL_7B, 2, 16_384, (131_072, 16_384, 16_384)),
    ],
)
def test_windows_let_a_cache_serve_a_longer_context(specs, gib, with_all_kept, expected):
    assert gib * GIB // sum(spec.page_bytes for spec in specs) * 16 == with_all_kept
    assert fit(specs, gib * GIB) == expected


def test_a_context_that_is_asked_for_needs_its_full_blocks_and_one_window_and_step():
    needed = 100_000 * 10 * 8192 + (1024 + 8192 + 32) * 52 * 8192
    assert fit(GEMMA_3_27B, needed, max_model_len=100_000) == (100_000, 100_000, 9248)
    with pytest.raises(SetupError, match=r"100000 tokens needs 11\.30 GiB .* room for 99984 tokens"):
        fit(GEMMA_3_27B, needed - 1, max_model_len=100_000)


def test_a_default_context_is_cut_so_that_several_sequences_have_their_windows(caplog):
    context, _, window_tokens = fit(GEMMA_3_27B, 8 * GIB)
    assert (context, window_tokens) == (40_288, 8192 + 4 * (1024 + 32)) and "The context is cut" in caplog.text


def test_a_window_that_the_context_never_outgrows_changes_nothing():
    assert fit(GEMMA_3_27B, 16 * GIB, max_model_len=1024) == (1024, 33_824, 33_824)


@given(
    full=st.integers(0, 4),
    windowed=st.integers(0, 9),
    window=st.integers(1, 3000),
    budget=st.integers(1000, 10**6),
    wanted=st.integers(2, 20_000),
    step_tokens=st.integers(1, 1000),
)
def test_the_groups_fit_in_the_budget_and_hold_one_whole_context(full, windowed, window, budget, wanted, step_tokens):
    assume(full or windowed)
    sizes = fit(layers(full, windowed, window, 1, 1), budget, wanted, step_tokens=step_tokens)
    context, full_tokens, window_tokens = sizes
    assert 4 * (full * full_tokens + windowed * window_tokens) <= budget
    assert not full or full_tokens >= context
    assert not windowed or window_tokens >= min(context, 16 * window_span(window, step_tokens, 16))


def test_a_context_too_long_for_the_memory_says_how_much_more_would_have_to_be_free():
    with pytest.raises(MemoryShortage) as refusal:
        fitted_context(EngineSettings("model", device="cpu", max_model_len=100), 100, 90, lambda tokens: 7 * tokens)
    assert refusal.value.missing_bytes == 2 * 10 * 7


def test_a_context_too_long_for_the_cache_that_was_asked_for_is_no_shortage_of_memory():
    """A shortage has the supervisor retire an old worker to make room."""
    with pytest.raises(SetupError, match="Lower --max-model-len") as refusal:
        fitted_context(EngineSettings("model", max_model_len=100, kv_cache_memory_bytes=630), 100, 90, lambda n: 7 * n)
    assert not isinstance(refusal.value, MemoryShortage)
