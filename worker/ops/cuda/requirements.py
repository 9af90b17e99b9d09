"""Finds out at start-up what would otherwise fail in the first kernel, and says what to install."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig

import torch

from ....protocol.errors import SetupError


def check_requirements() -> None:
    if torch.version.cuda is None:
        raise SetupError(f"torch {torch.__version__} is built without CUDA. Install a CUDA build, or use --device cpu.")
    if not torch.cuda.is_available():
        raise SetupError(
            f"torch finds no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda} "
            "(nvidia-smi shows its limit), or use --device cpu."
        )
    if importlib.util.find_spec("triton") is None:
        raise SetupError(f"Triton is not installed. Reinstall torch {torch.__version__}, which brings its own version.")
    _check_compiler()


def _check_compiler() -> None:
    """Triton builds a Python extension when it first runs, with the compiler and the headers that are tried here."""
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
