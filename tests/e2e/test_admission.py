"""A full queue, on the simulated engine."""

import openai
import pytest

from tests.e2e.fleet import serving
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_full_queue_says_when_to_come_back_and_the_admitted_finish(smollm2):
    def stream(tokens):
        fields = {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
        return server.client.completions.create(
            model=server.model, prompt="x", **fields, extra_body={"ignore_eos": True}
        )

    with serving(smollm2, "--engine", "simulated", "--max-num-seqs", 1, "--max-waiting", 2) as server:
        assert list(stream(400))[-1].system_fingerprint == "tokenyard-simulated"
        running = stream(8000)
        assert running.response.headers["tokenyard-engine"] == "simulated"
        wait_until(lambda: [(each["running"], each["waiting"]) for each in server.workers()] == [(1, 0)])
        queued = [stream(5) for _ in range(2)]
        with pytest.raises(openai.RateLimitError) as refusal:
            stream(5)
        assert int(refusal.value.response.headers["Retry-After"]) >= 4  # two turns of 400 steps, at 6 ms each
        running.close()
        assert [list(each)[-1].usage.completion_tokens for each in queued] == [5, 5]
        server.wait_until_idle()
