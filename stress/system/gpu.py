"""NVIDIA GPUs' sensors, where a driver is present."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from stress.schema.facts import Device
from stress.schema.incidents import GpuMemoryErrors, GpuThrottled
from stress.schema.report import Usage

THROTTLES = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
CORRECTED, UNCORRECTED = 0, 1
VOLATILE, CORE_SENSOR = 0, 0  # errors since the driver was loaded; the chip's own temperature


class Gpus:
    """A reading that fails, for whatever reason, is a reading that is left out."""

    def __init__(self, nvml: Any) -> None:
        self.nvml = nvml
        numbers = range(self.ask("GetCount") or 0)
        self.handles = {n: h for n in numbers if (h := self.ask("GetHandleByIndex", n)) is not None}
        self.used: set[int] = set()
        self.first_ecc: dict[tuple[int, int], int] = {}
        for number, kind in itertools.product(self.handles, (CORRECTED, UNCORRECTED)):
            self.new_ecc_errors(number, kind)

    @classmethod
    def find(cls) -> "Gpus | None":
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            return cls(pynvml)
        return None

    def ask(self, query: str, *arguments: object) -> Any:
        with suppress(Exception):
            return getattr(self.nvml, f"nvmlDevice{query}")(*arguments)
        return None

    def use(self, device: Device) -> None:
        """In a container the driver knows the engine by another process id, but not its GPU."""
        if device.bus_id:
            handle = self.ask("GetHandleByPciBusId", device.bus_id)
            self.used |= {self.ask("GetIndex", handle)} & self.handles.keys()
        elif len(self.handles) == 1 and re.search(r"NVIDIA|10de", device.name):
            self.used.update(self.handles)

    def new_ecc_errors(self, number: int, kind: int) -> int:
        count: int | None = self.ask("GetTotalEccErrors", self.handles[number], kind, VOLATILE)
        return 0 if count is None else count - self.first_ecc.setdefault((number, kind), count)

    def extend(self, usage: Usage, pid: int) -> Usage:
        """Add the memory that this process holds, and the state of the GPUs in use."""
        held = {}
        for number, handle in self.handles.items():
            computing = self.ask("GetComputeRunningProcesses", handle) or []
            drawing = self.ask("GetGraphicsRunningProcesses", handle) or []
            if sizes := [p.usedGpuMemory or 0 for p in (*drawing, *computing) if p.pid == pid]:
                held[number] = max(sizes)
        self.used.update(held)
        handles = [self.handles[number] for number in self.used]
        heat = [self.ask("GetTemperature", handle, CORE_SENSOR) for handle in handles]
        milliwatts = [self.ask("GetPowerUsage", handle) for handle in handles]
        return replace(
            usage,
            gpu_memory_bytes=sum(held.values()) or None,
            gpu_temperature_c=max(filter(None, heat), default=None),
            gpu_power_w=sum(filter(None, milliwatts)) / 1000 or None,
        )

    def incidents(self) -> Iterator[GpuThrottled | GpuMemoryErrors]:
        for number in sorted(self.used):
            reasons = self.ask("GetCurrentClocksThrottleReasons", self.handles[number]) or 0
            for reason in {name for bit, name in THROTTLES.items() if reasons & bit}:
                yield GpuThrottled(number, reason)
        for number, kind in itertools.product(self.handles, (CORRECTED, UNCORRECTED)):
            if (new := self.new_ecc_errors(number, kind)) > 0:
                yield GpuMemoryErrors(number, kind == CORRECTED, new, number in self.used)
