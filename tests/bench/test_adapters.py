from tests.worker.checkpoints import make_checkpoint
from tokenyard.bench.adapters import compare
from tokenyard.bench.workloads import Group
from tokenyard.worker.settings import EngineSettings


def test_both_engines_are_timed_even_with_more_adapters_than_slots(tmp_path):
    settings = EngineSettings(str(make_checkpoint(tmp_path)), kv_cache_memory_bytes=1 << 20)
    work = Group(clients=4, requests=4, prompt_tokens=8, output_tokens=4)
    [rates] = compare(settings, work, count=5, slots=2, rank=3, rounds=1)
    assert min(rates) > 0
