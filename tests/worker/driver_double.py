"""Builds a stand-in for NVIDIA's driver: a real shared library, which describes the cards that it is told to."""

import subprocess

_SOURCE = """
#include <stdio.h>
static const char *names[] = {NAMES 0};
static const int capabilities[] = {CAPABILITIES 0};
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return COUNT ? 0 : 100; }
int cuGetErrorString(int status, const char **text) { *text = "no CUDA-capable device is detected"; return 0; }
int cuDeviceGetCount(int *count) { *count = COUNT; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "%s", names[device]); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80ULL << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10;
    return attribute != 75 && attribute != 76;
}
"""
CAPABILITIES = {"K80": 37, "V100": 70, "L4": 89, "H100": 90, "B200": 100}


def build_driver(folder, cuda="13.0", cards=("H100",)):
    """Returns the path of a libcuda.so.1 in `folder`, for that version of CUDA."""
    major, minor = map(int, cuda.split("."))
    macros = {
        "VERSION": 1000 * major + 10 * minor,
        "COUNT": len(cards),
        "NAMES": "".join(f'"{card}",' for card in cards),
        "CAPABILITIES": "".join(f"{CAPABILITIES[card]}," for card in cards),
    }
    command = ["gcc", "-shared", "-fPIC", *(f"-D{name}={value}" for name, value in macros.items())]
    subprocess.run([*command, "-o", folder / "libcuda.so.1", "-xc", "-"], input=_SOURCE, text=True, check=True)
    return folder / "libcuda.so.1"
