"""Collects the signs that a runtime such as CUDA has started in this process. The binary judges them."""

from __future__ import annotations

import itertools
import json
import os
import sys

FRAMEWORK = "torch.cuda"
NO_ACCELERATORS = ("/dev/null", "/dev/pts/", "/dev/ptmx", "/dev/tty", "/dev/shm/", "/dev/urandom")
CUDA_SUCCESS = 0

# Each sign, oldest first, with the variables that were in force when it appeared.
_signs: dict[str, dict[str, str]] = {}


def look() -> None:
    """Notes the new signs. Call this before each change of os.environ, under the lock that guards those."""
    present = _open_device_files()
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    is_initialized = getattr(torch_cuda, "is_initialized", None)
    if is_initialized and is_initialized() is True:
        present.add(FRAMEWORK)

    for sign in _signs.keys() - present:
        del _signs[sign]
    if new := present - _signs.keys():
        variables = dict(os.environ)
        _signs.update((sign, variables) for sign in new)


def report() -> str:
    """The line of JSON that `devagent internal-lease` reads."""
    sightings = []
    for variables, group in itertools.groupby(list(_signs.items()), key=lambda item: item[1]):
        signs = [_valid(sign) for sign, _ in group]
        sightings.append({"files": signs, "framework": FRAMEWORK in signs, "variables": _valid_items(variables)})

    with open("/proc/self/maps", "rb") as file:
        maps = file.read()
    observations = {"sightings": sightings, "cuda": _cuda_uuids(maps), "nvml": b"/libnvidia-ml.so" in maps}
    return json.dumps(observations) + "\n"


def _valid(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")


def _valid_items(variables: dict[str, str]) -> dict[str, str]:
    return {_valid(name): _valid(value) for name, value in variables.items()}


def _open_device_files() -> set[str]:
    files = set()
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            file = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue  # It has been closed since.
        if "/dev/" in file and not file.startswith(NO_ACCELERATORS):
            files.add(file)
    return files


def _cuda_uuids(maps: bytes) -> list[str]:
    """The devices that the CUDA driver lists. This neither loads the driver nor starts it."""
    position = maps.find(b"/libcuda.so")
    if position < 0:
        return []
    mapping = maps[maps.rfind(b"\n", 0, position) + 1 : maps.find(b"\n", position)]
    path = os.fsdecode(mapping[mapping.index(b"/") :])

    import ctypes

    try:
        # A file that an upgrade has replaced is found only by its soname.
        driver = ctypes.CDLL(path if os.path.exists(path) else "libcuda.so.1", os.RTLD_NOLOAD)
        get_count, get_device = driver.cuDeviceGetCount, driver.cuDeviceGet
        # Only the second version, from CUDA 11.4, tells MIG instances apart.
        get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    except (OSError, AttributeError):
        return []  # The other signs still count.

    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if get_count(ctypes.byref(count)) != CUDA_SUCCESS:
        return []
    uuids = []
    for ordinal in range(count.value):
        is_known = get_device(ctypes.byref(device), ordinal) == CUDA_SUCCESS and get_uuid(uuid, device) == CUDA_SUCCESS
        uuids.append(uuid.raw.hex() if is_known else "unknown")
    return uuids
