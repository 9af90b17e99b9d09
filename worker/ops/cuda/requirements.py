"""Finds out at start-up what would otherwise fail in the first kernel, and says what to install."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig

import torch

from ....protocol.errors import SetupError
from ...driver import LIBRARY, Card, find_driver
from ...settings import Kernels

_BUILDS = {"cu130": (13, range(75, 130)), "cu126": (12, range(50, 100))}
"""The builds of torch to suggest, newest first: each one's major version of CUDA, and its compute capabilities."""

_FIRST_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA


def check_requirements(kernels: Kernels = "auto") -> None:
    """Raises `SetupError` unless this process can run a model on a GPU with these kernels."""
    check_gpu()
    if kernels != "torch":
        check_triton()


def check_gpu() -> None:
    """Raises `SetupError` unless the driver, the cards and this build of torch suit each other."""
    if (driver := find_driver()) is None:
        raise SetupError(
            f"There is no NVIDIA driver: {LIBRARY} cannot be loaded. Install it, give the container a GPU, "
            "or use --device cpu."
        )
    cards, (major, minor) = driver.cards(), driver.cuda_version
    if torch.version.cuda is None:
        raise _wrong_build("is built without CUDA", major, cards)
    if major < int(torch.version.cuda.partition(".")[0]):  # within a major version, any driver will do
        raise _wrong_build(f"needs CUDA {torch.version.cuda}, and the driver supports {major}.{minor}", major, cards)
    if not torch.cuda.is_available():
        raise SetupError(
            f"torch {torch.__version__} cannot use the GPUs of a driver for CUDA {major}.{minor}. Upgrade the driver, "
            "or use --device cpu."
        )
    for card in cards:
        if not any(_runs_on(card, code) for code in torch.cuda.get_arch_list()):
            fault = f"has no code for the {card.name}, of compute capability {card.capability / 10}"
            raise _wrong_build(fault, major, cards)


def check_triton() -> str:
    """Tries the compiler and the headers with which Triton builds a Python extension. Returns the compiler."""
    if importlib.util.find_spec("triton") is None:
        raise SetupError(f"Triton is not installed. Reinstall torch {torch.__version__}, which brings its own version.")
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if (compiler := next(filter(None, map(shutil.which, names)), None)) is None:
        raise SetupError(
            f"Triton needs a C compiler, and there is no {' or '.join(names)}. Install gcc, set CC, "
            "or use --device cpu."
        )
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include', 'posix_prefix')}", "-xc", "-"]
    trial = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True)
    if trial.returncode:
        raise SetupError(
            f"Triton needs Python's headers, and {compiler} cannot compile Python.h. Install them "
            f"(python{sysconfig.get_python_version()}-dev on Debian and Ubuntu), or use --device cpu. "
            f"It said: {trial.stderr.strip()}"
        )
    return compiler


def _runs_on(card: Card, code: str) -> bool:
    """Machine code, such as sm_80, runs on the later cards of its generation. PTX, such as compute_80, on all later."""
    kind, _, number = code.partition("_")
    capability = int(number.rstrip("af"))
    return capability <= card.capability and (kind == "compute" or capability // 10 == card.capability // 10)


def _wrong_build(fault: str, driver_cuda: int, cards: list[Card]) -> SetupError:
    """The error for a torch that does not suit the machine, with the driver and the build that would."""
    opening = f"torch {torch.__version__} {fault}."
    needs = {name: cuda for name, (cuda, known) in _BUILDS.items() if all(card.capability in known for card in cards)}
    if not needs:
        return SetupError(f"{opening} Leave out that card with CUDA_VISIBLE_DEVICES, or use --device cpu.")
    build = next((name for name, cuda in needs.items() if cuda <= driver_cuda), None) or next(iter(needs))
    steps = []
    if needs[build] > driver_cuda:
        steps.append(f"upgrade the driver to {_FIRST_DRIVERS[needs[build]]} or later")
    if f"cu{torch.version.cuda}".replace(".", "") != build or not steps:
        steps.append(
            f"run `pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}+{build} --index-url URL`,"
            f" where URL is the index on PyTorch's install page that ends in /{build} (for the image, TORCH_INDEX_URL)"
        )
    return SetupError(f"{opening} To use the GPU, {', and '.join(steps)}. Or use --device cpu.")
