"""Carry out the supervisor's commands, one stage at a time."""

import os
import platform
import queue
import sys
import threading
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from stress.engine.context import Context
from stress.engine.model import Model
from stress.engine.recheck import recheck
from stress.engine.threads import run_workers
from stress.engine.triage import gather_evidence
from stress.runtime.ort import runtime_versions, share_arena
from stress.runtime.releases import OLDEST, require
from stress.schema.errors import InputError, ProviderRefused, RejectedInput, own_fault
from stress.schema.messages import (
    Command,
    Do,
    Done,
    Enough,
    Event,
    Explained,
    Go,
    Halt,
    Hello,
    Pause,
    Refused,
    Setup,
)
from stress.schema.plan import Stage
from stress.system.memory import release_freed_memory
from stress.system.status import open_statuses


def serve(commands: BinaryIO, events: BinaryIO) -> None:
    lock = threading.Lock()

    def send(event: Event) -> None:
        line = msgspec.json.encode(event) + b"\n"
        with lock:
            events.write(line)
            events.flush()

    if not (first_line := commands.readline()):
        return
    setup = msgspec.json.decode(first_line, type=Setup)
    folder = Path(setup.folder) if setup.folder else None
    context = Context(setup.plan, folder, open_statuses(setup.status_file), send)
    stages: queue.SimpleQueue[Stage | None] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(commands, context, stages), daemon=True).start()
    models: dict[int, Model] = {}
    try:
        greet(context)
        while stage := stages.get():
            for index in set(stage.models) - models.keys():
                models[index] = Model(context, index)
            perform(stage, [models[index] for index in stage.models], context)
            send(Done())
    except InputError as error:
        kind = type(error)
        send(Refused(str(error), kind is RejectedInput, kind is ProviderRefused))
    except Exception as error:
        send(Refused(own_fault(error)))


def greet(context: Context) -> None:
    require(OLDEST, "modelstress")
    versions = runtime_versions() | {
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    if context.plan.shmsize:
        share_arena(context.plan.shmsize)
    context.send(Hello(versions, getattr(sys, "_is_gil_enabled", lambda: True)()))


def listen(commands: BinaryIO, context: Context, stages: "queue.SimpleQueue[Stage | None]") -> None:
    decoder = msgspec.json.Decoder(Command)
    for line in commands:
        match decoder.decode(line):
            case Do(stage):
                stages.put(stage)
            case Pause(model, paused):
                (context.paused.add if paused else context.paused.discard)(model)
            case Halt():
                context.halted = context.enough = True
            case Enough():
                context.enough = True
            case Go(run_on):
                context.run_on, context.enough = run_on, False
                context.go.set()
            case _:
                stages.put(None)
                return
    os._exit(1)  # the supervisor is gone


def perform(stage: Stage, models: list[Model], context: Context) -> None:
    if stage.action == "run":
        run_workers(models, context)
        return
    if stage.action == "recheck":
        recheck(models)
        release_freed_memory()
        return
    for model in models:
        if stage.action == "audit":
            model.audit()
        elif stage.action != "explain":
            model.advance(stage.action)
        elif model.failures.first_mismatch:
            context.send(Explained(model.index, gather_evidence(model)))
