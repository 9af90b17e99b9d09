import logging

import pytest

from tokenyard.bench import hybrid
from tokenyard.bench.random_models import QWEN3_5_0_8B
from tokenyard.bench.workloads import Group

TOY = QWEN3_5_0_8B | {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
TOY |= {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.mark.slow
def test_one_checkpoint_is_timed_on_each_path(monkeypatch, caplog):
    monkeypatch.setattr(hybrid, "call_isolated", lambda function, _: function())
    with caplog.at_level(logging.INFO, "tokenyard"):
        rates = list(hybrid.compare(TOY, Group(clients=2, requests=3, prompt_tokens=9, output_tokens=3), 1))
    assert min(rates) > 0
    assert [each.split()[2] for each in caplog.messages if each.startswith("Taking")] == ["native", "transformers"]
