import asyncio

import pytest

from tests.waiting import until
from tests.worker.checkpoints import make_checkpoint
from tests.worker.server.probe import ENDLESS, Probe
from tokenyard.worker.server import attempts, server, service
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def make_engine(tiny):
    def make(folder=tiny, **settings):
        return load(EngineSettings(str(folder), **settings)).engine()

    return make


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=2 * ENDLESS)


@pytest.fixture
async def start(long, monkeypatch):
    monkeypatch.setattr(attempts, "SILENCE_S", 1000)  # a probe does not ping
    monkeypatch.setattr(server, "HEARTBEAT_S", 0.1)  # a drain waits for one
    probes = []

    async def start(folder=long, max_waiting=100, state="ready", **engine):
        probes.append(probe := Probe(folder, max_waiting, **engine))
        await until(lambda: probe.info and probe.info.state == state, timeout_s=300)
        return probe

    yield start
    monkeypatch.setattr(service, "LINGER_S", 0)  # nothing is on its way any more
    for probe in probes:
        probe.frontend.close()
        probe.worker.drain()
    await asyncio.wait([probe.running for probe in probes])
    for probe in probes:
        probe.router.close()
