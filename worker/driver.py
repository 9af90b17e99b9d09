"""What NVIDIA's driver says of itself and its cards. It is asked directly, so it answers where torch cannot use it."""

import ctypes
from pathlib import Path
from typing import NamedTuple

from ..protocol.errors import SetupError

LIBRARY = "libcuda.so.1"

MOUNTED_LIBRARIES = Path("/usr/local/nvidia/lib64")
"""Where GKE mounts the driver's libraries in a container. It does not tell the dynamic linker."""

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of cuda.h's CUdevice_attribute


class Card(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    memory_bytes: int


class Driver:
    """The driver's library, loaded."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @property
    def cuda_version(self) -> tuple[int, int]:
        """The newest CUDA that it supports."""
        self._call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
        return version.value // 1000, version.value % 1000 // 10

    def cards(self) -> list[Card]:
        """The cards within CUDA_VISIBLE_DEVICES. Raises `SetupError` if there is none, with the driver's reason."""
        self._call("cuInit", 0)
        self._call("cuDeviceGetCount", ctypes.byref(count := ctypes.c_int()))
        return [self._card(index) for index in range(count.value)]

    def _card(self, index: int) -> Card:
        device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGet", ctypes.byref(device), index)
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
        self._call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, device)
        self._call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        return Card(name.value.decode(errors="replace"), 10 * major.value + minor.value, memory.value)

    def _call(self, function: str, *arguments: object) -> None:
        if status := self._library[function](*arguments):
            self._library.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
            reason = text.value.decode(errors="replace") if text.value else f"error {status}"
            raise SetupError(
                f"NVIDIA's driver offers no GPU: {reason}. Check CUDA_VISIBLE_DEVICES and nvidia-smi, "
                "or use --device cpu."
            )


def find_driver() -> Driver | None:
    """The driver, or None if there is none. Raises `SetupError` if it is mounted where the linker does not look."""
    try:
        return Driver(ctypes.CDLL(LIBRARY))
    except OSError as error:
        if not (MOUNTED_LIBRARIES / LIBRARY).exists():
            return None
        raise SetupError(
            f"NVIDIA's driver is mounted in {MOUNTED_LIBRARIES}, as on GKE, but cannot be loaded ({error}). Add that "
            "folder to LD_LIBRARY_PATH, or use --device cpu."
        ) from error
