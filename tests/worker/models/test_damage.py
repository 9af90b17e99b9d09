"""A damaged folder stops the start with one line that names the file, whichever path would have run the model."""

import shutil

import pytest
from safetensors.torch import save_file
from transformers import AutoModel

from tests.worker.checkpoints import edit_config, make_checkpoint, make_encoder
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine

WHOLE, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "model-00002-of-*.safetensors"


@pytest.fixture(scope="module", params=["llama", "phi", "bert"])
def undamaged(request, tmp_path_factory):
    """A native model, one for the transformers path, and an embedder. Each has its weights both whole and sharded."""
    folder = tmp_path_factory.mktemp(request.param)
    make_encoder(folder) if request.param == "bert" else make_checkpoint(folder, request.param)
    AutoModel.from_pretrained(folder).save_pretrained(
        shards := tmp_path_factory.mktemp("shards"), max_shard_size="99KB"
    )
    for path in shards.glob("model*"):
        shutil.copy(path, folder)
    return folder


@pytest.fixture
def folder(undamaged, tmp_path):
    return shutil.copytree(undamaged, tmp_path / "model")


def complaint(folder):
    """The one line with which a start on this folder fails."""
    with pytest.raises(SetupError) as raised:
        start_engine(EngineSettings(str(folder)), rendezvous=None)
    [line] = str(raised.value).splitlines()
    return line


@pytest.mark.parametrize("damage", ["cut short", "missing"])
@pytest.mark.parametrize("pattern", ["config.json", WHOLE, INDEX, SHARD])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, pattern, damage):
    if pattern in (WHOLE, INDEX, SHARD):
        (folder / (INDEX if pattern == WHOLE else WHOLE)).unlink()
    [path] = folder.glob(pattern)
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-100])
    assert path.name in complaint(folder)


def test_weights_with_no_tensors_are_refused(folder):
    save_file({}, folder / WHOLE)
    assert "hold no tensors" in complaint(folder)


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_attention_heads", "max_position_embeddings"])
def test_a_size_that_no_model_can_have_is_named(folder, key):
    edit_config(folder, **{key: 0})
    assert f"config.json is malformed: {key} is 0" in complaint(folder)
