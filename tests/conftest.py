from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import settings

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real model."""
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.jinja", "*.safetensors", "*.txt"]))
