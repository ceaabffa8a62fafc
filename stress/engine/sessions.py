"""A model's sessions: one that its workers share, or one for each."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from time import perf_counter_ns as now

from msgspec.structs import replace

from stress.runtime.model_file import ModelFiles
from stress.runtime.opening import open_or_refuse
from stress.runtime.plain_process import PlainProcess
from stress.runtime.releases import WEIGHTS_BESIDE_MEMORY, require
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.schema.errors import accessing
from stress.schema.facts import Phase
from stress.schema.plan import ModelPlan
from stress.system.cpus import running_on
from stress.system.memory import release_freed_memory
from stress.system.status import WorkerStatus
from stress.tensors.types import Values
from stress.workload.failures import CallId


class Sessions:
    def __init__(
        self,
        model: ModelPlan,
        files: ModelFiles,
        settings: SessionSettings,
        cpus: tuple[int, ...],
        statuses: list[WorkerStatus],
        with_fixed_noise: bytes | None,
    ) -> None:
        self.model, self.settings, self.cpus, self.statuses = model, settings, cpus, statuses
        self.files = files
        self.with_fixed_noise = self.content = with_fixed_noise
        self.plain: PlainProcess | None = None
        self.plain_lock = threading.Lock()
        self.open: list[Session | None] = []
        self.load_ms = 0.0

    def __len__(self) -> int:
        return len(self.open)

    def of(self, worker: int) -> Session:
        session = self.open[worker % len(self.open)]
        assert session
        return session

    def load(self) -> None:
        must_be_apart = self.model.reload_every or not self.settings.allows_concurrent_runs
        apart = self.model.sessions == "own" or (self.model.sessions is None and must_be_apart)
        if self.model.reload_from == "memory" and not self.content:
            if self.files.info.external_data:
                require(
                    WEIGHTS_BESIDE_MEMORY,
                    f"{self.model.name}: --reload-from memory with external weights",
                )
            with accessing(self.model.path):
                self.content = Path(self.model.path).read_bytes()
        for number in range(self.model.workers if apart else 1):
            takes_baselines = not (number or self.load_ms)
            settings = self.settings._replace(counts_nodes=takes_baselines and self.model.on_device)
            started = time.perf_counter()
            with self.loading(0):
                self.open.append(open_or_refuse(self.model, settings, self.with_fixed_noise))
            self.load_ms = 1000 * (time.perf_counter() - started)

    def unload(self) -> None:
        with self.statuses[0].showing(Phase.CLEAN_UP):
            self.open.clear()
            self.content = self.with_fixed_noise
            self.close_plain()
            release_freed_memory()

    def reload(self, worker: int) -> tuple[int, int]:
        """Replace a worker's session. Returns the nanoseconds taken to unload and to load."""
        started = now()
        with self.statuses[worker].showing(Phase.CLEAN_UP):
            self.open[worker] = None
        unload_ns = now() - started
        release_freed_memory()
        started = now()
        self.open[worker] = self.fresh(worker, self.settings)
        return unload_ns, now() - started

    def open_plain(self, call: CallId) -> PlainProcess:
        model = replace(self.model, optimization="none", cpu_reference=False)
        if self.model.cpu_reference and call.phase == Phase.BASELINE:  # it makes the references
            model = self.model
        threads, size = self.settings.intra_threads, self.files.info.size
        with self.loading(call.worker) if not self.plain else nullcontext(), self.plain_lock:
            self.plain = self.plain or PlainProcess(model, threads, self.with_fixed_noise, size)
        return self.plain

    def close_plain(self) -> None:
        if self.plain:
            self.plain.close()
        self.plain = None

    def second_opinion(self, call: CallId) -> Values | None:
        """What an unoptimized CPU session makes of a new input; None if it rejects it."""
        plain, step = self.open_plain(call), call.step
        with (
            self.plain_lock,
            self.statuses[call.worker].showing(Phase.TRIAGE, call.number, step.sample),
        ):
            return plain.run(step.inputs, step.part)

    def fresh(self, worker: int, settings: SessionSettings) -> Session:
        with self.loading(worker):
            return Session(self.model, settings, self.content)

    @contextmanager
    def loading(self, worker: int) -> Iterator[None]:
        # A session's own threads inherit the CPUs of the thread that creates it.
        with self.statuses[worker].showing(Phase.LOADING), running_on(self.cpus):
            try:
                yield
            finally:  # another model's answers, or its half-written file, are no fault of this one
                if self.content and self.open:
                    self.require_same_weights()
                else:
                    self.files.require_unchanged()

    def require_same_weights(self) -> None:
        """A session may map its external weights, and then follows what is written to them."""
        if self.files.info.external_data:
            self.files.require_unchanged()
