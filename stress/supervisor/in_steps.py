"""A run that is made of several, one after another."""

from stress.schema.plan import Plan
from stress.schema.report import Report, Snapshot
from stress.storage.folder import RunFolder
from stress.supervisor.run import Supervisor
from stress.supervisor.state import RunState
from stress.system.sensors import describe_machine


class RunInSteps:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self.plan, self.folder = plan, folder
        self.current: Supervisor | None = None
        self.signals: list[int] = []

    def step(self, plan: Plan, folder: RunFolder | None) -> Report:
        self.current = Supervisor(plan, folder)
        for number in self.signals[:1]:
            self.current.stop(number)
        return self.current.run()

    def snapshot(self) -> Snapshot:
        return self.current.snapshot() if self.current else first_snapshot(self.plan)

    def pause(self, row: int, paused: bool) -> None:
        """Nothing that shows such a run offers it."""

    def stop(self, signal_number: int) -> None:
        self.signals.append(signal_number)
        if self.current:
            self.current.stop(signal_number)


def first_snapshot(plan: Plan) -> Snapshot:
    return RunState(plan, describe_machine(), None).snapshot(0)
