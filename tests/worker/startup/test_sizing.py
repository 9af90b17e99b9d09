import pytest

from tokenyard.protocol.errors import SetupError
from tokenyard.worker.machine import MemoryShortage
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.sizing import fitted_context


def test_a_context_too_long_for_the_memory_says_how_much_more_would_have_to_be_free():
    with pytest.raises(MemoryShortage) as refusal:
        fitted_context(EngineSettings("model", device="cpu", max_model_len=100), 100, kv_tokens=90, token_bytes=7)
    assert refusal.value.missing_bytes == 2 * 10 * 7


def test_a_context_too_long_for_the_cache_that_was_asked_for_is_no_shortage_of_memory():
    """A shortage has the supervisor retire an old worker to make room."""
    with pytest.raises(SetupError, match="Lower --max-model-len") as refusal:
        fitted_context(EngineSettings("model", max_model_len=100, kv_cache_memory_bytes=630), 100, 90, 7)
    assert not isinstance(refusal.value, MemoryShortage)
