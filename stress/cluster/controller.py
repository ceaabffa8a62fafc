"""Run one plan on every host, and stay in touch with each until it ends or drops out."""

import signal
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import distributed
import msgspec
from msgspec.structs import replace

from stress.cluster import host
from stress.cluster.collect import Collector
from stress.cluster.connect import Cluster
from stress.cluster.payload import choosing_plan, pack_payload
from stress.cluster.state import ClusterState
from stress.schema.incidents import SharedMachine, UncomparedHosts, UnprovenHosts
from stress.schema.plan import Plan
from stress.schema.report import Report, Snapshot
from stress.schema.units import MB
from stress.storage.folder import RunFolder
from stress.supervisor.clock import LONGEST_TICK_S
from stress.supervisor.run import Supervisor
from stress.system.sensors import describe_machine

CHUNK = 16 * MB
CHUNK_TIMEOUT_S = 600
LOOK_S = 0.25
SILENT_S = 20.0  # and four updates
START_S = 120.0  # for a host to unpack the files and send its first update
STOP_S = 15.0
HOSTS_PER_SECOND = 100  # updates that the controller takes


class Controller:
    def __init__(self, plan: Plan, folder: RunFolder, cluster: Cluster) -> None:
        self.plan, self.folder, self.cluster, self.client = plan, folder, cluster, cluster.client
        self.hosts = {each.identity.name: each for each in cluster.hosts}
        self.state = ClusterState(plan, list(self.hosts), describe_machine(), str(folder.path))
        self.collector = Collector(plan, folder)
        self.run_id = f"modelstress-{uuid.uuid4().hex}"
        self.period_s = max(1.0, len(self.hosts) / HOSTS_PER_SECOND)
        self.orders = host.Orders()
        self.user_signals: list[int] = []
        self.updates: dict[str, bytes] = {}
        self.registered = {each.address for each in cluster.hosts}
        self.silent_s = dict.fromkeys(self.hosts, -START_S)
        self.choosing: Supervisor | None = None
        self.nudge, self.over = threading.Event(), False
        self.began = time.monotonic()
        for incident in shared_machines(cluster):
            self.state.add_incident(incident)
        self.latest = self.state.snapshot(0.0, self.collector.disagreement)

    @property
    def t(self) -> float:
        return time.monotonic() - self.began

    def snapshot(self) -> Snapshot:
        return self.latest

    def pause(self, row: int, paused: bool) -> None:
        index, model = divmod(row, len(self.plan.models))
        name = self.cluster.hosts[index].identity.name
        models = set(self.orders.paused.get(name, ())) - {model} | ({model} if paused else set())
        self.orders.paused = self.orders.paused | {name: sorted(models)}
        self.nudge.set()

    def stop(self, signal_number: int) -> None:
        self.user_signals.append(int(signal_number))
        self.orders.signals = list(self.user_signals)
        if self.choosing:
            self.choosing.stop(signal_number)

    def run(self) -> Report:
        self.publish()
        try:
            if plan := self.prepare():
                self.follow(self.submit(plan))
        except OSError as error:
            self.lose_all(f"the link to the scheduler failed ({error or type(error).__name__})")
        finally:
            self.over = True
            with suppress(Exception):
                self.client.close(timeout=3)
        self.state.end(next(iter(self.user_signals), None))
        self.collector.final = True
        self.publish()
        for doubt, models in (
            (UncomparedHosts, self.collector.unsettled),
            (UnprovenHosts, self.collector.unproven),
        ):
            if models:
                self.state.add_incident(doubt(tuple(sorted(models))))
                self.publish()
        return self.latest.report

    def prepare(self) -> Plan | None:
        """Choose the samples here, and send every file to every host."""
        with tempfile.TemporaryDirectory() as scratch:
            samples, archive = Path(scratch, "samples"), Path(scratch, "payload.zip")
            self.choosing = Supervisor(choosing_plan(self.plan, samples), None)
            chosen = self.choosing.run()
            self.state.take_choice(chosen)
            if chosen.verdict != "pass":
                return None
            self.publish()
            shipped = pack_payload(
                self.plan, chosen.models, self.choosing.state.blueprints(), samples, archive
            )
            with archive.open("rb") as file:
                for chunk in iter(partial(file.read, CHUNK), b""):
                    if self.user_signals:
                        return None
                    self.send(chunk)
        return shipped

    def send(self, chunk: bytes) -> None:
        active = [self.hosts[name] for name in self.state.active]
        answers = self.cluster.call(
            host.receive, self.run_id, chunk, on=active, timeout_s=CHUNK_TIMEOUT_S
        )
        for each in active:
            if (problem := answers.get(each.address, "no answer")) is not None:
                self.state.hosts[each.identity.name].lose(
                    f"it did not take the files ({problem})", self.t
                )

    def submit(self, plan: Plan) -> dict[str, Any]:
        self.client.subscribe_topic(self.run_id, lambda event: self.updates.update([event[1]]))
        threading.Thread(target=self.keep_in_touch, daemon=True).start()
        assignment = msgspec.json.encode(
            host.Assignment(self.run_id, plan, self.period_s, self.state.points)
        )
        # Tied to one address, a task can never be run again on another host.
        tied = {"allow_other_workers": False, "pure": False, "retries": 0}
        return {
            name: self.client.submit(
                host.run_host, assignment, each.identity.worker_id, workers=[each.address], **tied
            )
            for name, each in self.hosts.items()
            if self.state.hosts[name].active
        }

    def keep_in_touch(self) -> None:
        dask: Any = distributed
        variable = dask.Variable(self.run_id, client=self.client)
        while not self.over:
            self.orders.beat += 1
            with suppress(Exception):  # then the hosts fall silent, and are reported
                variable.set(msgspec.json.encode(self.orders))
                self.registered = set(self.client.nthreads())
            self.nudge.wait(host.POLL_S)
            self.nudge.clear()

    def follow(self, futures: dict[str, Any]) -> None:
        looked, published, stopping_s = self.t, 0.0, 0.0
        while active := self.state.active:
            time.sleep(LOOK_S)
            passed, looked = min(self.t - looked, LONGEST_TICK_S), self.t
            for name in active:
                self.silent_s[name] += passed
                self.look_at(name, futures[name])
                if not self.state.hosts[name].active:
                    futures[name].release()  # a host that is still out there takes this as a stop
            if looked - published >= self.period_s - LOOK_S / 2:
                published = looked
                self.publish()
            failed = self.plan.fail_fast and self.latest.report.verdict == "fail"
            if (failed or self.state.ending.refusal) and not self.orders.signals:
                self.orders.signals = [int(signal.SIGTERM)]
            stopping_s += passed * bool(self.user_signals)
            if len(self.user_signals) > 1:
                return
            if stopping_s > STOP_S + self.period_s:
                self.lose_all("it did not stop when told to")

    def look_at(self, name: str, future: Any) -> None:
        remote = self.state.hosts[name]
        if update := self.updates.pop(name, None):
            remote.update(host.unpack(update))
            self.silent_s[name] = 0.0
        if future.done():
            try:
                last, files = future.result(timeout=SILENT_S + CHUNK_TIMEOUT_S / 10)
            except BaseException as error:  # cancellation is not an Exception
                remote.lose(f"{type(error).__name__}: {error}"[:300], self.t)
            else:
                self.finish(name, host.unpack(last), files)
        elif self.hosts[name].address not in self.registered:
            remote.lose("its worker left the cluster", self.t)
        elif self.silent_s[name] > SILENT_S + 4 * self.period_s:
            remote.lose("it stopped answering", self.t)

    def finish(self, name: str, last: Snapshot, files: bytes) -> None:
        remote = self.state.hosts[name]
        report = self.collector.collect(name, last.report, files, self.state.described)
        remote.finish(replace(last, report=report))
        if report.verdict == "error":
            self.state.refuse(f"host {name}: {report.reason}")
        elif report.stopped_by and not self.orders.signals:
            remote.lose("it lost touch with the controller, and stopped", self.t)

    def lose_all(self, why: str) -> None:
        for name in self.state.active:
            self.state.hosts[name].lose(why, self.t)

    def publish(self) -> None:
        self.latest = self.state.snapshot(self.t, self.collector.disagreement)
        if self.latest.report.complete or self.t >= self.folder.next_line_s - LOOK_S / 2:
            self.folder.record(self.latest)


def shared_machines(cluster: Cluster) -> list[SharedMachine]:
    machines = defaultdict(list)
    for each in cluster.hosts:
        machines[each.identity.machine].append(each.identity.name)
    return [SharedMachine(tuple(names)) for names in machines.values() if len(names) > 1]
