import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from tests.deploy.hub_double import COMMIT, MODEL, WEIGHTS_ETAG, running_hub
from tests.waiting import wait_until
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.planning import checks, download, partial_files
from tokenyard.deploy.planning.download import find_model
from tokenyard.deploy.planning.preparation import prepare_workers
from tokenyard.protocol.errors import SetupError

TOOLS_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)  # it ignores `endpoint`
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        use_hub_at(hub.url, monkeypatch)
        monkeypatch.setattr(checks, "check_in_child", lambda *_: None)  # it imports torch; see test_config_check.py
        yield hub


def use_hub_at(url, monkeypatch):
    api = huggingface_hub.HfApi(url, token=False)
    monkeypatch.setattr(download, "model_info", api.model_info)
    monkeypatch.setattr(download, "snapshot_download", api.snapshot_download)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_the_files_that_are_needed_are_downloaded():
    texts = {"config.json", "chat_template.jinja", TOOLS_TEMPLATE, "1_Pooling/config.json"}
    assert files_in(find_model(MODEL, None, weights=False)) == texts
    assert files_in(find_model(MODEL, None, weights=True)) == texts | {"model.safetensors"}


def test_a_cached_model_is_found_without_the_network(hub):
    folder = find_model(MODEL, None, weights=True)
    hub.requests.clear()
    assert find_model(MODEL, None, weights=True) == folder
    assert hub.requests == []


def test_a_model_that_must_be_local_is_never_asked_of_the_hub(hub):
    for weights in (None, False):
        if weights is not None:
            find_model(MODEL, None, weights=weights)
        hub.requests.clear()
        with pytest.raises(SetupError, match="neither a folder nor in the Hub's cache"):
            download.find_local_model(MODEL, None)
        assert hub.requests == []
    folder = find_model(MODEL, None, weights=True)
    hub.requests.clear()
    assert download.find_local_model(MODEL, None) == folder
    assert hub.requests == []


def test_download_dir_replaces_the_hubs_cache(hub, tmp_path):
    [pool] = prepare_workers([ServeOptions(model=MODEL, download_dir=str(tmp_path / "own"))], gpus=0).pools
    folder = Path(pool.engine.folder)
    assert folder.is_relative_to(tmp_path / "own") and (folder / "model.safetensors").exists()
    hub.requests.clear()
    assert find_model(MODEL, None, str(tmp_path / "own"), weights=True) == folder
    assert hub.requests == [] and not (tmp_path / "cache").exists()


def test_a_draft_model_is_downloaded_at_its_own_revision(hub):
    hub.main = "d" * 40
    options = ServeOptions(model=MODEL, draft_model=MODEL, draft_revision=COMMIT, draft_quantize="int8")
    [pool] = prepare_workers([options], gpus=0).pools
    assert (Path(pool.engine.folder).name, pool.engine.draft_quantize) == (hub.main, "int8")
    assert (folder := Path(pool.engine.draft_folder)).name == COMMIT and "model.safetensors" in files_in(folder)
    with pytest.raises(SetupError, match=r"The draft model cannot be used\. .*missing"):
        prepare_workers([ServeOptions(model=MODEL, draft_model="owner/missing")], gpus=0)


def test_an_interrupted_download_is_finished():
    template = find_model(MODEL, None, weights=True) / "chat_template.jinja"
    template.unlink()
    find_model(MODEL, None, weights=True)
    assert template.exists()


def test_a_template_that_the_cache_lacks_comes_from_the_cached_commit(hub):
    folder = find_model(MODEL, None, weights=True)
    (folder / TOOLS_TEMPLATE).unlink()
    hub.main = "d" * 40
    assert find_model(MODEL, None, weights=True) == folder
    assert TOOLS_TEMPLATE in files_in(folder)


def test_a_model_cached_with_only_its_default_template_starts_when_the_hub_is_down(hub, caplog):
    folder = find_model(MODEL, None, weights=True)
    (folder / TOOLS_TEMPLATE).unlink()
    hub.shutdown()
    hub.server_close()
    assert find_model(MODEL, None, weights=True) == folder
    assert "Only the default chat template" in caplog.text


def environment(hub, cache):
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_TOKEN": ""}
    return os.environ | variables | {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENYARD_SECRET": "s" * 32}


@contextlib.contextmanager
def stalled_download(hub, cache):
    """Yields `tokenyard worker` in the middle of its weights, and its partial file."""
    hub.stalls = True
    code = (
        "from tokenyard.deploy import cli; from tokenyard.deploy.planning import checks; "
        "checks.check_in_child = lambda *_: None; cli.main()"
    )
    command = [sys.executable, "-c", code, "worker", MODEL]
    with subprocess.Popen(command, env=environment(hub, cache), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, wait_until(lambda: next(cache.rglob(f"{WEIGHTS_ETAG}.*.incomplete"), None), 60)
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_removes_this_runs_partial_files_and_no_others(hub, tmp_path, number):
    with stalled_download(hub, tmp_path) as (process, partial):
        (anothers := partial.with_name(f"{WEIGHTS_ETAG}.12345678.incomplete")).touch()
        process.send_signal(number)
        assert process.wait(30) == -number
        assert list(tmp_path.rglob("*.incomplete")) == [anothers]
        assert "Traceback" not in process.stderr.read()


def test_a_download_that_is_killed_with_its_children_as_ray_does_leaves_no_partial_file(hub, tmp_path):
    with stalled_download(hub, tmp_path) as (process, partial):
        downloader = psutil.Process(process.pid)
        [child] = downloader.children()
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
        cleaner = wait_until(lambda: cleaner_of(downloader))
        naps = cleaner.num_ctx_switches().voluntary
        wait_until(lambda: cleaner.num_ctx_switches().voluntary > naps + 3)  # so it has looked at the open files
        child.kill()
        process.kill()
        wait_until(lambda: not partial.exists())


def cleaner_of(downloader):
    ending = [partial_files.__name__, str(downloader.pid)]
    return next(
        (each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == ending), None
    )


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
    monkeypatch.setattr(download, "HUB_TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        with pytest.raises(SetupError, match="Cannot download owner/model: timed out"):
            find_model(MODEL, None, weights=True)
