import socket
from pathlib import Path

import huggingface_hub
import pytest

from tests.deploy.hub_double import MODEL, running_hub
from tokenyard.deploy import download
from tokenyard.deploy.download import find_model
from tokenyard.deploy.options import ServeOptions
from tokenyard.deploy.preparation import prepare_workers
from tokenyard.protocol.errors import SetupError


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)  # it ignores `endpoint`
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        use_hub_at(hub.url, monkeypatch)
        yield hub


def use_hub_at(url, monkeypatch):
    api = huggingface_hub.HfApi(url, token=False)
    monkeypatch.setattr(download, "model_info", api.model_info)
    monkeypatch.setattr(download, "snapshot_download", api.snapshot_download)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_the_files_that_are_needed_are_downloaded():
    texts = {"config.json", "chat_template.jinja", "1_Pooling/config.json"}
    assert files_in(find_model(MODEL, None, weights=False)) == texts
    assert files_in(find_model(MODEL, None, weights=True)) == texts | {"model.safetensors"}


def test_a_cached_model_is_found_without_the_network(hub):
    folder = find_model(MODEL, None, weights=True)
    hub.requests.clear()
    assert find_model(MODEL, None, weights=True) == folder
    assert hub.requests == []


def test_an_interrupted_download_is_finished():
    template = find_model(MODEL, None, weights=True) / "chat_template.jinja"
    template.unlink()
    find_model(MODEL, None, weights=True)
    assert template.exists()


def test_a_model_that_another_program_cached_in_part_is_completed(hub):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(MODEL, name, endpoint=hub.url, token=False)
    assert "chat_template.jinja" in files_in(find_model(MODEL, None, weights=True))


def test_what_another_program_cached_is_used_when_the_hub_is_down(hub):
    config = huggingface_hub.hf_hub_download(MODEL, "config.json", endpoint=hub.url, token=False)
    hub.shutdown()
    hub.server_close()
    assert find_model(MODEL, None, weights=False) == Path(config).parent
    with pytest.raises(SetupError, match=r"Cannot download owner/model: .*refused"):
        find_model(MODEL, None, weights=True)


def test_the_weights_are_of_the_same_commit_as_the_tokenizer(hub):
    folder = find_model(MODEL, None, weights=False)
    hub.main = "d" * 40
    [pool] = prepare_workers([ServeOptions(model=MODEL)], gpus=0).pools
    assert pool.engine.folder == str(folder)
    assert "model.safetensors" in files_in(folder)


def test_no_weights_are_downloaded_for_more_workers_than_memory_holds(hub):
    with pytest.raises(SetupError, match="100000 worker processes need"):
        prepare_workers([ServeOptions(model=MODEL, workers=100_000)], gpus=0)
    assert [path for path in hub.requests if "safetensors" in path] == []


def test_a_folder_is_used_as_it_is(hub, tmp_path):
    assert find_model(str(tmp_path), None, weights=True) == tmp_path.resolve()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("owner/mdoel", None, "no folder or Hub model named owner/mdoel"),
        ("owner/gated", None, "owner/gated is gated"),
        (MODEL, "v9", "no revision 'v9'"),
        ("/no/such/folder", None, "neither a folder nor a Hub name"),
        ("", None, "is empty"),
        (__file__, None, "is a file"),
        (".", "main", "--revision"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(model, revision, message):
    with pytest.raises(SetupError, match=message):
        find_model(model, revision, weights=True)


def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(download, "HUB_PATIENCE_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        with pytest.raises(SetupError, match="Cannot download owner/model: timed out"):
            find_model(MODEL, None, weights=True)
