import asyncio
import re

import pytest

from tests.worker.checkpoints import make_checkpoint
from tokenyard.bench.kv_cache import handover, tiers, wire
from tokenyard.bench.kv_cache.__main__ import main
from tokenyard.protocol.errors import SetupError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def test_real_bytes_are_handed_over_beside_the_links_own_rate():
    line = asyncio.run(wire.measure_wire(encrypted=False, runs=1))
    handover_s, target_s = map(float, re.fullmatch(r"wire, plain: (\S+) s for 262 MB .* (\S+) s\)", line).groups())
    assert min(handover_s, target_s) > wire.STEP_S


@pytest.mark.slow
def test_a_real_models_prompt_is_handed_over(model):
    assert re.match(r"handover: [\d.]+ s, [\d.]+% of a prefill", asyncio.run(handover.measure_handover(model, runs=1)))


@pytest.mark.slow
def test_prefixes_come_back_from_a_cold_disk(model, tmp_path):
    line = asyncio.run(tiers.measure_tiers(model, tmp_path))
    assert re.search(r"same logprobs and [1-9] of 9 prefixes loaded; saving takes", line)


def test_a_disk_path_that_is_no_folder_is_refused(tmp_path):
    with pytest.raises(SetupError, match="not a folder"):
        main(disk_path=tmp_path / "missing")
