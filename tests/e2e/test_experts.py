"""A real mixture of experts behind `tokenyard serve`."""

import pytest

from tests.e2e.fleet import serving

pytestmark = pytest.mark.slow


def test_granite_chats_on_the_native_path_and_reuses_its_prefix(granite):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(granite, "--device", "cpu", "--max-model-len", "1024") as server:
        first, second = (
            server.client.chat.completions.create(model=server.model, messages=messages, max_tokens=12, temperature=0)
            for _ in range(2)
        )
        assert "the native path, for the model_type 'granitemoe'" in server.log
    assert "Paris" in first.choices[0].message.content
    assert second.choices == first.choices
    assert second.usage.prompt_tokens_details.cached_tokens > 0
