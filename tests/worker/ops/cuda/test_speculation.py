"""Speculation on the CUDA operations, whose graphs are padded and whose steps overlap."""

import pytest
import torch

from tests.worker.requests import request, tokens_of
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load


@pytest.mark.slow
def test_speculation_gives_the_tokens_of_plain_decoding_in_fewer_steps(tiny, device, make_engine):
    ops = CudaOps(device, torch.float32, 1)
    ops.graph_sizes = (1, 4, 8)
    settings = EngineSettings(str(tiny), max_num_seqs=2, kv_cache_memory_bytes=1 << 20, speculate=3)
    sampling = Sampling(seed=1, logit_bias={5: 2000, 6: 1450}, frequency_penalty=100)  # a run, and then turns
    generate = request([5] * 9, 14, sampling)
    [fast], [plain] = (
        engine.run([generate]).values() for engine in (load(settings, ops=ops).engine(), make_engine(speculate=0))
    )
    assert tokens_of(fast) == tokens_of(plain) == [5] * 6 + [6, 5] * 4
    assert len(fast) < len(plain)
