"""The names and drivers of a machine's GPUs and other accelerators."""

import ctypes
import platform
import sys
from contextlib import suppress
from pathlib import Path

from stress.schema.facts import Device

TEXT_BYTES = 256


def cuda_device(number: int) -> Device | None:
    """CUDA numbers the GPUs otherwise than the driver's sensors do, so CUDA itself is asked."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    handle, version = ctypes.c_int(), ctypes.c_int()
    name, bus_id = (ctypes.create_string_buffer(TEXT_BYTES) for _ in range(2))
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(handle), number):
        return None
    cuda.cuDeviceGetName(name, TEXT_BYTES, handle)
    cuda.cuDeviceGetPCIBusId(bus_id, TEXT_BYTES, handle)
    cuda.cuDriverGetVersion(ctypes.byref(version))
    driver = f"{nvidia_driver()} for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    return Device(name.value.decode(errors="replace"), driver.strip(), bus_id.value.decode())


def nvidia_driver() -> str:
    with suppress(Exception):  # boards may have CUDA without this library
        import pynvml

        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return ""


def driver_of(bus_id: str) -> str:
    return driver_at(Path("/sys/bus/pci/devices", bus_id.lower())) if bus_id else ""


def driver_at(card: Path) -> str:
    """A driver that has no version of its own came with the kernel."""
    version = setting(card / "driver/module/version") or platform.release()
    return f"{(card / 'driver').resolve().name} {version}" if (card / "driver").exists() else ""


def all_cards() -> Device | None:
    """On Linux, for a provider that does not say which of them it uses."""
    links = (*Path("/sys/class/drm").glob("renderD*"), *Path("/sys/class/accel").glob("accel*"))
    cards = [link / "device" for link in links]
    names = sorted(f"{setting(card / 'vendor')}:{setting(card / 'device')}" for card in cards)
    drivers = sorted(set(map(driver_at, cards)))
    return Device(" or ".join(names), ", ".join(drivers)) if cards else None


def setting(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
