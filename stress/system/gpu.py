"""NVIDIA GPUs' sensors, where nvidia-ml-py and a driver are present."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from stress.schema.incidents import GpuMemoryErrors, GpuThrottled
from stress.schema.report import Usage

THROTTLES = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
CORRECTED, UNCORRECTED = 0, 1


class Gpus:
    def __init__(self, nvml: Any) -> None:
        self.nvml = nvml
        self.devices = [
            nvml.nvmlDeviceGetHandleByIndex(n) for n in range(nvml.nvmlDeviceGetCount())
        ]
        self.first_ecc = {key: self.ecc_errors(*key) for key in self.ecc_counters()}
        self.used: set[int] = set()
        self.watched: set[int] = set()

    @classmethod
    def find(cls) -> "Gpus | None":
        try:
            import pynvml
        except ImportError:
            return None
        try:
            pynvml.nvmlInit()
            return cls(pynvml)
        except pynvml.NVMLError:
            return None

    def ask(self, query: Callable[..., Any], index: int, *arguments: int) -> Any:
        try:
            return query(self.devices[index], *arguments)
        except self.nvml.NVMLError:
            return None

    def ecc_counters(self) -> list[tuple[int, int]]:
        return [(i, kind) for i in range(len(self.devices)) for kind in (CORRECTED, UNCORRECTED)]

    def ecc_errors(self, index: int, kind: int) -> int:
        volatile = self.nvml.NVML_VOLATILE_ECC
        return self.ask(self.nvml.nvmlDeviceGetTotalEccErrors, index, kind, volatile) or 0

    def extend(self, usage: Usage, pid: int) -> Usage:
        """Add the memory that this process holds, and the state of the GPUs that it holds it on."""
        nvml, held = self.nvml, {}
        for index in range(len(self.devices)):
            computing = self.ask(nvml.nvmlDeviceGetComputeRunningProcesses, index) or []
            drawing = self.ask(nvml.nvmlDeviceGetGraphicsRunningProcesses, index) or []
            if sizes := [p.usedGpuMemory or 0 for p in (*drawing, *computing) if p.pid == pid]:
                held[index] = max(sizes)
        self.used.update(held)
        # In a container the driver may know the process by another number.
        watched = held or range(len(self.devices))
        heat = [
            self.ask(nvml.nvmlDeviceGetTemperature, i, nvml.NVML_TEMPERATURE_GPU) for i in watched
        ]
        milliwatts = [self.ask(nvml.nvmlDeviceGetPowerUsage, index) for index in watched]
        self.watched = set(watched)
        return replace(
            usage,
            gpu_memory_bytes=sum(held.values()) or None,
            gpu_temperature_c=max(filter(None, heat), default=None),
            gpu_power_w=sum(filter(None, milliwatts)) / 1000 or None,
        )

    def incidents(self) -> Iterator[GpuThrottled | GpuMemoryErrors]:
        for index in sorted(self.watched | self.used):
            reasons = self.ask(self.nvml.nvmlDeviceGetCurrentClocksThrottleReasons, index) or 0
            for reason in {name for bit, name in THROTTLES.items() if reasons & bit}:
                yield GpuThrottled(index, reason)
            in_use = index in self.used or len(self.devices) == 1
            for kind in (CORRECTED, UNCORRECTED):
                if (new := self.ecc_errors(index, kind) - self.first_ecc[index, kind]) > 0:
                    yield GpuMemoryErrors(index, kind == CORRECTED, new, in_use)
