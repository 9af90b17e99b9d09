import pytest

from tests.worker.checkpoints import make_checkpoint
from tokenyard.worker.loading import load
from tokenyard.worker.settings import EngineSettings


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def make_engine(tiny):
    def make(folder=tiny, **settings):
        return load(EngineSettings(str(folder), **settings)).engine()

    return make
