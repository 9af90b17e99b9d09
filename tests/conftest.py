import logging
import os
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Triton reads this as it is imported, and transformers may import it before any test of a kernel does.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

# A shell's background job starts with SIGINT ignored, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that a test runs in this process sets the level, and later tests expect to see only warnings."""
    yield
    logging.getLogger("tokenyard").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real model."""
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.jinja", "*.safetensors", "*.txt"]))


@pytest.fixture(scope="session")
def smolvlm_texts():
    """The folder of the real model that takes images, which may lack its weights."""
    return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.jinja", "*.txt"]))


@pytest.fixture(scope="session")
def granite():
    """The folder of the real mixture of experts, which takes 2.7 GB. Only slow tests use it."""
    return Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
