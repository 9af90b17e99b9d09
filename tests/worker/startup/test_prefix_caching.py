"""`--no-enable-prefix-caching` reaches each kind of engine."""

import pytest

from tests.worker.requests import random_prompt, request, run_one
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine


@pytest.mark.parametrize("kind", ["torch", "simulated"])
@pytest.mark.parametrize(("caching", "cached_tokens"), [(True, 32), (False, 0)])
def test_a_repeated_prompt_is_reused_only_with_prefix_caching(tiny, kind, caching, cached_tokens):
    engine = start_engine(EngineSettings(str(tiny), kind, prefix_caching=caching, simulated_step_s=0), None)
    _, again = (run_one(engine, request(random_prompt(40))) for _ in range(2))
    assert again[0].prompt.cached_tokens == cached_tokens
