"""The engine processes of one run, and the memory that they share with the supervisor."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from stress.runtime.environments import interpreter_for
from stress.schema.errors import accessing
from stress.schema.messages import Command, Do, Go, Halt, Setup
from stress.schema.plan import Plan, Stage
from stress.supervisor.process import EngineProcess, Inbox
from stress.system.status import ROW_BYTES, open_statuses


class Engines:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.inbox: Inbox = SimpleQueue()
        self.processes: dict[int, EngineProcess] = {}  # by the number of their first model
        self.halted = False
        with accessing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(bytes(ROW_BYTES * plan.first_worker(len(plan.models))))
        self.status_file, self.statuses = file.name, open_statuses(file.name)

    @property
    def alive(self) -> list[EngineProcess]:
        return [engine for engine in self.processes.values() if engine.alive]

    @property
    def busy(self) -> list[EngineProcess]:
        return [engine for engine in self.alive if engine.busy]

    def of(self, model: int) -> EngineProcess:
        return self.processes[self.plan.engine_of(model)]

    def launch(self, folder: Path | None, on_log: Callable[[str], None]) -> None:
        pythons = {runtime: interpreter_for(runtime, on_log) for runtime in self.plan.runtimes}
        for number in self.plan.engines:
            python = pythons[self.plan.models[number].runtime]
            self.processes[number] = EngineProcess(number, python, self.inbox, on_log)
        self.tell_all(
            Setup(self.plan, os.path.abspath(folder) if folder else None, self.status_file)
        )

    def begin(self, stage: Stage) -> None:
        for engine in self.alive:
            if own := tuple(model for model in stage.models if self.of(model) is engine):
                engine.busy, engine.workers_started, engine.silent_s = True, False, 0.0
                engine.send(Do(Stage(stage.action, own)))

    def go(self, run_on: bool) -> None:
        for engine in self.busy:
            engine.ready, engine.workers_started = None, True
            engine.send(Go(run_on))

    def tell_all(self, command: Command) -> None:
        for engine in self.alive:
            engine.send(command)

    def halt(self) -> None:
        if not self.halted:
            self.halted = True
            self.tell_all(Halt())

    def close(self) -> None:
        for engine in self.processes.values():
            engine.kill()
        self.remove_status_file()

    def remove_status_file(self) -> None:
        with suppress(OSError):  # Windows keeps a mapped file
            os.unlink(self.status_file)
