"""`--tensor-parallel` through `tokenyard serve`."""

import pytest

from tests.e2e.fleet import serving
from tests.worker.requests import logprobs_of, random_prompt, request, run_one
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load

pytestmark = pytest.mark.slow


def test_two_ranks_match_one_within_rounding(splittable):
    prompt = random_prompt(70)
    whole = load(EngineSettings(str(splittable))).engine()
    expected = run_one(whole, request(prompt, 30, Sampling(seed=1, top_k=5), logprobs=0))

    with serving(splittable, "--tensor-parallel", 2, "--device", "cpu") as server:
        assert len(server.workers()) == 1
        answer = server.client.completions.create(
            model=server.model, prompt=prompt, max_tokens=30, seed=1, logprobs=0, extra_body={"top_k": 5}
        )
    logprobs = [each.logprob for each in logprobs_of(expected)]
    assert answer.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
