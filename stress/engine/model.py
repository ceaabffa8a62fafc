"""A model's life cycle: initial, loaded, started, and back."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stress.beacons import Beacon, Phase
from stress.engine.baseline import BaselineTaker, NoBaseline, weaknesses
from stress.engine.checker import Checker
from stress.engine.context import Context
from stress.engine.cpus import ALL_CPUS, release_freed_memory, running_on
from stress.engine.failures import FailureLog
from stress.engine.prepare import Prepared, prepare
from stress.engine.record import save_baselines, save_samples
from stress.errors import InputError, accessing
from stress.facts import SessionInfo
from stress.machine import CAN_PIN, cpu_budget
from stress.messages import Interval, Started
from stress.plan import Action
from stress.runtime.providers import CPU, ONE_RUN_AT_A_TIME, find_provider
from stress.runtime.session import Session, Settings, open_or_refuse
from stress.tensors.compare import digest

TRANSITIONS = {
    "choose": ("new", "initial"),
    "load": ("initial", "loaded"),
    "start": ("loaded", "started"),
    "stop": ("started", "loaded"),
    "unload": ("loaded", "initial"),
}


class Model:
    prepared: Prepared
    settings: Settings

    def __init__(self, context: Context, index: int) -> None:
        self.context, self.index, self.plan = context, index, context.plan.models[index]
        self.first_worker = context.plan.first_worker(index)
        self.beacons = context.beacons[self.first_worker : self.first_worker + self.plan.workers]
        self.cpus = self.plan.pin or ALL_CPUS
        self.state = "new"
        self.failures = FailureLog(context, index)
        self.sessions: list[Session | None] = []
        self.opened: list[bool] = []  # per session: whether it has been called yet
        self.checker: Checker | None = None
        self.content: bytes | None = None
        self.load_ms = 0.0
        self.calls = self.last_sample = 0

    def advance(self, action: Action) -> None:
        """Repeating a step does nothing, skipping one is refused, and a failed one is final."""
        before, after = TRANSITIONS[action]
        if self.state == after:
            return
        if self.state != before:
            raise InputError(f"{self.plan.name}: cannot {action} a model that is {self.state}.")
        self.state = "in error"
        getattr(self, action)()
        self.state = after

    def choose(self) -> None:
        plan = self.context.plan
        try:
            provider = find_provider(self.plan)
        except InputError as error:
            raise InputError(f"{self.plan.name}: {error}") from None
        if self.plan.pin and not (CAN_PIN and set(self.plan.pin) <= set(ALL_CPUS)):
            usable = ", ".join(map(str, ALL_CPUS)) if CAN_PIN else "none on this platform"
            raise InputError(f"{self.plan.name}: cannot pin to those CPUs. Usable ones: {usable}.")
        cpus, threads = cpu_budget(), self.plan.intra_threads
        if threads is None:  # a pinned worker is meant to keep its work on its CPU
            threads = 1 if self.plan.pin else max(1, cpus // plan.threads_at_once)
        spin = threads * plan.threads_at_once <= cpus  # true for 0, the runtime's own defaults
        self.settings = Settings(provider, threads, spin, bool(plan.shmsize), plan.verbose)
        self.prepared = prepare(self.context, self.index, provider, self.beacons[0])
        release_freed_memory()
        if plan.save_samples and not plan.measures:  # for a cluster's hosts to run
            inputs = self.prepared.samples if plan.compare else self.prepared.source.given
            save_samples(
                Path(plan.save_samples, self.plan.folder_name), inputs, self.prepared.references
            )

    def load(self) -> None:
        apart = self.plan.reload_every or self.settings.provider in ONE_RUN_AT_A_TIME
        own = self.plan.sessions == "own" or (self.plan.sessions is None and apart)
        if self.plan.reload_from == "memory":
            with accessing(self.plan.path):
                self.content = Path(self.plan.path).read_bytes()
        for _ in range(self.plan.workers if own else 1):
            started = time.perf_counter()
            with self.loading(self.beacons[0]):
                self.sessions.append(open_or_refuse(self.plan, self.settings))
            self.load_ms = 1000 * (time.perf_counter() - started)
        self.opened = [False] * len(self.sessions)

    def start(self) -> None:
        """Take the baselines. Later starts are held to those of the first."""
        if self.checker:
            return
        session, plan = self.session_of(0), self.context.plan
        on_device = self.settings.provider != CPU
        taker = BaselineTaker(session, self.prepared, self.failures, self.beacons[0], on_device)
        with suppress(NoBaseline):
            self.checker = taker.take(self.cpus, plan.compare)
        self.opened[0], self.calls, self.last_sample = True, taker.calls, taker.last_sample
        failures, errors = dict(taker.failures), dict(taker.errors)
        self.context.send(Interval(self.index, 0, None, failures=failures, errors=errors))
        if not (checker := self.checker):
            return
        compared = list(map(checker.compared, checker.baselines))
        given = [] if self.plan.test_case or self.plan.cpu_reference else self.prepared.references
        if any(given) and not any(map(checker.compared, given)):
            raise InputError(
                f"{self.plan.name}: its reference cannot be checked, since those outputs are "
                "random. Give inputs that turn the randomness off, or drop --reference."
            )
        if plan.save_samples:
            folder = Path(plan.save_samples, self.plan.folder_name)
            save_samples(folder, self.prepared.samples, compared if plan.compare else [])
        if self.context.folder and plan.compare:
            save_baselines(self.context.folder / "baselines" / self.plan.folder_name, compared)
        info = SessionInfo(
            provider=self.settings.provider,
            nodes_by_provider=session.nodes_by_provider(),
            intra_threads=self.settings.intra_threads,
            sessions=len(self.sessions),
            deterministic=self.plan.deterministic,
            load_ms=self.load_ms,
            solo_ms=taker.solo_ms(),
            preallocated=self.prepared.bindable and plan.compare and not checker.excused,
            excused=tuple(sorted(checker.excused)),
            weaknesses=tuple(weaknesses(checker)) if plan.compare else (),
            baseline_sha256=digest(compared) if plan.compare else "",
        )
        self.context.send(Started(self.index, info))

    def stop(self) -> None:
        """Workers and their buffers end with the load, so a stopped model holds only sessions."""

    def unload(self) -> None:
        with self.beacons[0].showing(Phase.CLEAN_UP):
            self.sessions.clear()
            self.content = None
            release_freed_memory()

    def count_calls(self, calls: int) -> None:
        with self.failures.lock:
            self.calls += calls

    def session_of(self, worker: int) -> Session:
        session = self.sessions[worker % len(self.sessions)]
        assert session
        return session

    @contextmanager
    def loading(self, beacon: Beacon) -> Iterator[None]:
        # A session's own threads inherit the CPUs of the thread that creates it.
        with beacon.showing(Phase.LOADING), running_on(self.cpus):
            yield

    def open_session(self, beacon: Beacon, settings: Settings) -> Session:
        with self.loading(beacon):
            return Session(self.plan, settings, self.content)

    def reload(self, worker: int) -> tuple[int, int]:
        """Replace a worker's session. Returns the nanoseconds taken to unload and to load."""
        beacon, started = self.beacons[worker], time.perf_counter_ns()
        with beacon.showing(Phase.CLEAN_UP):
            self.sessions[worker] = None
        unloaded = time.perf_counter_ns()
        release_freed_memory()
        trimmed = time.perf_counter_ns()
        self.sessions[worker] = self.open_session(beacon, self.settings)
        self.opened[worker] = False
        first = self.failures.first_mismatch
        if first and first.worker == worker:
            self.failures.note(reloaded=True)
        return unloaded - started, time.perf_counter_ns() - trimmed
