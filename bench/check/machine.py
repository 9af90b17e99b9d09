"""Describes the software, the CPU, the driver, the cards and the compiler. A fault is described too, and not raised."""

import importlib.metadata
import platform
from collections import Counter
from collections.abc import Iterator

import torch

from ...protocol.errors import SetupError
from ...worker.driver import LIBRARY, Card, find_driver
from ...worker.machine import available_bytes, format_bytes, usable_cores
from ...worker.ops.cuda.device import DeviceProperties
from ...worker.ops.cuda.requirements import check_triton


def describe_machine() -> Iterator[tuple[str, str]]:
    """Yields a label and a line for each thing that it finds."""
    versions = {"Tokenyard": _version("tokenyard"), "Python": platform.python_version(), "torch": torch.__version__}
    versions |= {"Triton": _version("triton"), "transformers": _version("transformers")}
    yield "Software", ", ".join(f"{name} {version}" for name, version in versions.items())
    kind = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    yield "CPU", f"{usable_cores()} cores, {kind}, {format_bytes(available_bytes())} free"
    try:
        if (driver := find_driver()) is None:
            yield "GPU", f"none: there is no NVIDIA driver ({LIBRARY})"
            return
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no GPU"
        yield "Driver", "supports CUDA {}.{}, and torch is built for {}".format(*driver.cuda_version, build)
        for card, count in Counter(driver.cards()).items():
            yield "GPU", f"{count} x {_describe_card(card)}"
    except SetupError as error:
        yield "GPU", str(error)
        return
    try:
        yield "Compiler", f"{check_triton()}, with Python's headers"
    except SetupError as error:
        yield "Compiler", str(error)


def _describe_card(card: Card) -> str:
    properties = DeviceProperties(card.name, card.capability, 0, card.memory_bytes)
    types = {"float16": True, "bfloat16": properties.is_modern, "FP8": properties.converts_fp8}
    return (
        f"{card.name}, {format_bytes(card.memory_bytes)}, compute capability {card.capability / 10}, "
        f"with {', '.join(filter(types.get, types))}"
    )


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
