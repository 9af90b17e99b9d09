import os
import shutil

import pytest

from tests.worker.checkpoints import make_checkpoint


@pytest.fixture(scope="package", autouse=True)
def no_settings_of_the_users(tmp_path_factory):
    """A developer's own TOKENYARD_ variables must not configure the servers under test, and nor must a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("TOKENYARD_", "VLLM_"))]:
            patch.delenv(name)
        patch.setenv("TOKENYARD_DEVICE", "cpu")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def simulated(smollm2):
    """The arguments for a server that needs no weights."""
    return smollm2, "--engine", "simulated"


@pytest.fixture
def splittable(tmp_path, smollm2):
    """A small model with the real one's tokenizer. The real one has three KV heads, which two ranks cannot share."""
    folder = make_checkpoint(tmp_path / "splittable", "qwen3", vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2 / name, folder / name)
    return folder
