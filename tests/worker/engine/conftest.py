import pytest

from tests.worker.checkpoints import VOCAB_SIZE
from tokenyard.worker.engine.grammar import GrammarCompiler
from tokenyard.worker.ops.cpu import CpuOps


@pytest.fixture
def run(tiny, make_engine, monkeypatch):
    """Runs requests together, with their grammars and restrictions, and gives the deltas of each."""
    grammar_compiler = GrammarCompiler(tiny, VOCAB_SIZE)

    def run(*requests, lookahead=0, **settings):
        monkeypatch.setattr(CpuOps, "lookahead", lookahead)
        if lookahead:  # a device that runs ahead copies its results, which the next replay would overwrite
            monkeypatch.setattr(CpuOps, "download", lambda _, tensor: tensor.clone().detach)
        engine = make_engine(**settings)
        for each in requests:
            engine.scheduler.add(each, grammar_compiler.compile(each) if each.masked else None)
        streams = engine.run([])
        assert engine.scheduler.kv_cache.num_used_blocks == 0
        return [streams[each.attempt] for each in requests]

    return run
