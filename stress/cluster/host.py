"""What runs on each Dask worker: the ordinary supervisor, and its link to the controller."""

import platform
import shutil
import signal
import threading
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from stress import __version__
from stress.cluster.payload import localized
from stress.schema.plan import Plan
from stress.schema.report import Run, Snapshot
from stress.schema.series import Series
from stress.schema.units import MB
from stress.storage.folder import RunFolder
from stress.supervisor.run import Supervisor

POLL_S = 0.5
ORPHANED_S = 120.0
RUNNING = ("executing", "long-running")
SMALL_BASELINES = 2 * MB


class Identity(NamedTuple):
    name: str
    worker_id: str
    machine: str
    versions: dict[str, str]


class Orders(msgspec.Struct):
    """The controller's wishes. `beat` changes for as long as it lives."""

    beat: int = 0
    signals: list[int] = []
    paused: dict[str, list[int]] = {}


class Assignment(msgspec.Struct, frozen=True):
    run_id: str
    plan: Plan
    period_s: float  # between updates
    points: int  # per model, in the final report


def identify(dask_worker: Any) -> Identity:
    machine = platform.node()
    with suppress(OSError):  # boards cloned from one image share a name
        machine += Path("/proc/sys/kernel/random/boot_id").read_text()
    python = ".".join(platform.python_version_tuple()[:2])
    versions = {"modelstress": __version__, "Python": python, "distributed": version("distributed")}
    name, worker_id = (getattr(dask_worker, key, "") for key in ("name", "id"))
    return Identity(str(name), worker_id, machine, versions)


def receive(run_id: str, chunk: bytes, dask_worker: Any) -> None:
    folder = Path(dask_worker.local_directory, run_id)
    folder.mkdir(exist_ok=True)
    with (folder / "payload.zip").open("ab") as file:
        file.write(chunk)


def run_host(assignment_json: bytes, worker_id: str) -> tuple[bytes, bytes]:
    """Returns the last snapshot, and a zip of the files worth bringing back."""
    import distributed

    dask: Any = distributed
    worker, assignment = dask.get_worker(), msgspec.json.decode(assignment_json, type=Assignment)
    if worker.id != worker_id:
        raise RuntimeError("the worker was restarted")
    root = Path(worker.local_directory, assignment.run_id)
    try:
        with zipfile.ZipFile(root / "payload.zip") as payload:
            payload.extractall(root)
        (root / "payload.zip").unlink()
        folder = RunFolder(str(root / "run"))
        run = Supervisor(localized(assignment.plan, root), folder)
        link = Link(
            run, assignment, worker, dask.Variable(assignment.run_id, client=dask.get_client())
        )
        snapshot = link.accompany()
        folder.finish(snapshot.report, {})
        return pack(snapshot, assignment.points), evidence(folder.path, assignment.plan)
    finally:
        shutil.rmtree(root, ignore_errors=True)


class Link:
    def __init__(self, run: Run, assignment: Assignment, worker: Any, variable: Any) -> None:
        self.run, self.assignment, self.worker, self.variable = run, assignment, worker, variable
        self.orders, self.heard = Orders(-1), time.monotonic()
        self.over = threading.Event()

    def accompany(self) -> Snapshot:
        # Listening has a thread of its own, since it blocks when the scheduler is gone.
        threading.Thread(target=self.listen, daemon=True).start()
        task, orphaned = self.worker.get_current_task(), False
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(self.run.run)
            result.add_done_callback(lambda _: self.over.set())
            while not self.over.wait(self.assignment.period_s):
                # The scheduler cancels the tasks of a client that has gone.
                wanted = getattr(self.worker.state.tasks.get(task), "state", "") in RUNNING
                if not orphaned and (not wanted or time.monotonic() - self.heard > ORPHANED_S):
                    orphaned = True
                    self.run.stop(signal.SIGTERM)
                with suppress(Exception):
                    update = [str(self.worker.name), pack(self.run.snapshot(), 0)]
                    self.worker.log_event(self.assignment.run_id, update)
        return replace(self.run.snapshot(), report=result.result())

    def listen(self) -> None:
        while not self.over.is_set():
            with suppress(Exception):
                self.obey(msgspec.json.decode(self.variable.get(timeout=10), type=Orders))
            self.over.wait(max(POLL_S, self.assignment.period_s / 4))

    def obey(self, orders: Orders) -> None:
        if orders.beat != self.orders.beat:
            self.heard = time.monotonic()
        for number in orders.signals[len(self.orders.signals) :]:
            self.run.stop(number)
        was, now = (
            set(each.paused.get(str(self.worker.name), ())) for each in (self.orders, orders)
        )
        for model in was ^ now:
            self.run.pause(model, model in now)
        self.orders = orders


def pack(snapshot: Snapshot, points: int) -> bytes:
    """A snapshot without what the controller has already, and with few enough points."""
    models = []
    for model in snapshot.report.models:
        series: Series[Any] = Series(points)
        for point in model.series if points else ():
            series.add(point)
        samples = model.samples and replace(model.samples, recipes=())
        models.append(replace(model, series=tuple(series.rows), info=None, samples=samples))
    report = replace(snapshot.report, models=tuple(models), usage=(), plan=Plan(()))
    recent = tuple(each[-12:] for each in snapshot.recent)
    return zlib.compress(msgspec.msgpack.encode(replace(snapshot, report=report, recent=recent)), 1)


def unpack(update: bytes) -> Snapshot:
    return msgspec.msgpack.decode(zlib.decompress(update), type=Snapshot)


def evidence(folder: Path, plan: Plan) -> bytes:
    files = [
        *folder.glob("failures/*/*.*"),
        *folder.glob("failures/*/before/*"),
        *folder.glob("runtime.log"),
    ]
    for model in plan.models:
        baselines = sorted(folder.glob(f"baselines/{model.folder_name}/*"))
        is_small = sum(file.stat().st_size for file in baselines) <= SMALL_BASELINES
        if is_small or model.run_tolerance or model.on_device:
            files += baselines
    with zipfile.ZipFile(archive := BytesIO(), "w") as target:
        for file in files:
            target.write(file, file.relative_to(folder))
    return archive.getvalue()
