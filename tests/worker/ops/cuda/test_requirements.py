"""What a worker says when the driver, the cards, torch's build or the compiler will not do."""

import sys
import sysconfig

import pytest
import torch

from tests.worker.driver_double import build_driver
from tokenyard.protocol.errors import SetupError
from tokenyard.worker import driver
from tokenyard.worker.ops.cuda.requirements import check_requirements

CODE = {
    None: [],
    "12.6": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    "13.0": ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"],
}
INSTALL = r"run `pip install --force-reinstall torch==[\d.]+\+{0} --index-url URL`, where .* ends in /{0} "


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def equip(build="13.0", driver_cuda="13.0", cards=("H100",)):
        monkeypatch.setattr(driver, "LIBRARY", str(build_driver(tmp_path, driver_cuda, cards)))
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CODE[build])

    return equip


@pytest.mark.parametrize(
    ("build", "driver_cuda", "cards"),
    [("13.0", "13.2", ["H100", "L4", "B200"]), ("12.6", "12.2", ["V100"]), ("12.6", "13.0", ["H100"])],
)
def test_a_build_runs_on_any_driver_of_its_major_version_or_later(machine, build, driver_cuda, cards):
    machine(build, driver_cuda, cards)
    check_requirements()
    assert [(card.name, card.memory_bytes) for card in driver.find_driver().cards()] == [(n, 80 << 30) for n in cards]


@pytest.mark.parametrize(
    ("build", "driver_cuda", "cards", "complaint"),
    [
        ("13.0", "12.4", ["H100"], "needs CUDA 13.0, and the driver supports 12.4. .*GPU, " + INSTALL.format("cu126")),
        ("13.0", "13.0", ["H100", "V100"], r"the V100, of compute capability 7\.0.*GPU, " + INSTALL.format("cu126")),
        ("13.0", "12.8", ["B200"], r"GPU, upgrade the driver to 580 or later\. Or"),
        ("13.0", "11.8", ["V100"], "upgrade the driver to 525 or later, and " + INSTALL.format("cu126")),
        ("12.6", "13.0", ["B200"], "no code for the B200.*GPU, " + INSTALL.format("cu130")),
        (None, "13.0", ["H100"], "built without CUDA.*GPU, " + INSTALL.format("cu130")),
        ("13.0", "13.0", ["K80"], "no code for the K80.*CUDA_VISIBLE_DEVICES"),
        ("13.0", "13.0", [], "offers no GPU: no CUDA-capable device is detected"),
    ],
)
def test_a_mismatch_is_named_with_the_driver_and_the_build_that_would_work(
    machine, build, driver_cuda, cards, complaint
):
    machine(build, driver_cuda, cards)
    with pytest.raises(SetupError, match=complaint):
        check_requirements()


@pytest.mark.parametrize(
    ("take_away", "complaint"),
    [
        (lambda patch: patch.setattr(driver, "LIBRARY", "libnone.so.1"), "no NVIDIA driver"),
        (lambda patch: patch.setattr(torch.cuda, "is_available", lambda: False), "cannot use the GPUs .* CUDA 13.0"),
        (lambda patch: patch.setitem(sys.modules, "triton", None), "Triton is not installed"),
        (lambda patch: patch.setenv("CC", "no-such-cc"), "needs a C compiler, and there is no no-such-cc"),
        (lambda patch: patch.setattr(sysconfig, "get_path", lambda *_: "/nowhere"), r"Python.h.*python3\.\d+-dev"),
    ],
)
def test_what_is_missing_is_named(machine, monkeypatch, make_engine, take_away, complaint):
    machine()
    take_away(monkeypatch)
    with pytest.raises(SetupError, match=complaint):
        make_engine(device="cuda")


def test_plain_torch_needs_no_compiler(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CC", "no-such-cc")
    check_requirements("torch")
    with pytest.raises(SetupError, match="C compiler"):
        check_requirements("auto")
