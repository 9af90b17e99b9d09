"""A machine whose GPUs cannot be used is found out, and told why, before any weights are downloaded."""

import os

import pytest

from tests.deploy.hub_double import MODEL
from tests.deploy.planning.test_download import hub  # noqa: F401
from tests.worker.driver_double import build_driver
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.planning.download import find_model
from tokenyard.deploy.planning.gpus import count_gpus
from tokenyard.deploy.planning.preparation import prepare_workers
from tokenyard.protocol.errors import SetupError
from tokenyard.worker import driver


def test_an_unusable_card_stops_the_start_before_the_weights_are_asked_for(hub, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_driver(tmp_path, "11.4", ["V100"]).parent), prepend=os.pathsep)
    with pytest.raises(SetupError, match=r"^torch .* upgrade the driver to 525 or later"):
        prepare_workers([ServeOptions(model=MODEL)], gpus=1)
    assert any("config.json" in path for path in hub.requests)
    assert not any("safetensors" in path for path in hub.requests)


def test_weights_that_are_here_already_wait_for_no_check():
    checks = []
    for _ in range(2):
        find_model(MODEL, None, weights=True, before_download=lambda: checks.append("checked"))
    assert checks == ["checked"]


def test_a_driver_that_is_mounted_off_the_linkers_path_is_not_taken_for_having_no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "ray._private.accelerators.nvidia_gpu.NvidiaGPUAcceleratorManager.get_current_node_num_accelerators", lambda: 0
    )
    monkeypatch.setattr(driver, "MOUNTED_LIBRARIES", tmp_path)
    monkeypatch.setattr(driver, "LIBRARY", "libmounted.so.1")  # or a real driver would be found
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert count_gpus() == 0
    build_driver(tmp_path).rename(tmp_path / driver.LIBRARY)
    with pytest.raises(SetupError, match=f"mounted in {tmp_path}, as on GKE.*LD_LIBRARY_PATH"):
        count_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_gpus() == 0
