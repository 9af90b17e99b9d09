import logging
import os
import shutil

import pytest

from tests.frontend.families import serving, with_markers, with_template
from tests.frontend.site import MODEL, running_site
from tokenyard.frontend.inputs.model import load_model
from tokenyard.protocol.shared_counters import make_shared_memory


@pytest.fixture(autouse=True)
def no_logged_error(caplog):
    """Fails a test that logs an error. The HTTP server and the sockets log an exception and carry on."""
    yield
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture(scope="session")
def model(smollm2):
    return load_model(MODEL, smollm2)


@pytest.fixture(scope="session")
def vision_model(smolvlm_texts):
    return load_model(MODEL, smolvlm_texts)


@pytest.fixture
def empty_site(model):
    """A frontend and a router, with no worker yet."""
    with running_site(model) as site:
        yield site


@pytest.fixture
def site(empty_site, worker):
    return empty_site


@pytest.fixture
def worker(empty_site):
    return empty_site.add_worker()


@pytest.fixture(scope="module")
def shared_site(model):
    """A site with one worker, shared by the tests of a module that change nothing."""
    with running_site(model) as site:
        site.add_worker()
        yield site


@pytest.fixture(scope="module")
def qwen(model):
    """A site with Qwen3's template, and a worker for each test to script."""
    with serving(with_template(model, "qwen3", tokenizer=with_markers(model.tokenizer, True))) as site:
        yield site


@pytest.fixture
def folder(smollm2, tmp_path):
    """A copy of the real model's folder, less its weights, for a test to change."""
    return shutil.copytree(
        smollm2, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile
    )


@pytest.fixture
def counters():
    """The descriptor of counters for two frontends at a time to share."""
    yield (descriptor := make_shared_memory(2))
    os.close(descriptor)
