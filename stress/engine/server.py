"""Carry out the supervisor's commands, one step at a time."""

import os
import platform
import queue
import sys
import threading
import traceback
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from stress.beacons import open_beacons
from stress.engine.context import Context
from stress.engine.model import Model
from stress.engine.triage import gather_evidence
from stress.engine.workers import run_load
from stress.errors import InputError, RejectedInput
from stress.messages import (
    Command,
    Do,
    Done,
    Event,
    Explained,
    Go,
    Halt,
    Hello,
    Pause,
    Refused,
    Setup,
)
from stress.plan import Step
from stress.runtime.ort import installed_build, ort, share_arena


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
    context = Context(setup.plan, folder, open_beacons(setup.beacons), send)
    steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(commands, context, steps), daemon=True).start()
    models: dict[int, Model] = {}
    try:
        greet(context)
        while step := steps.get():
            for index in set(step.models) - models.keys():
                models[index] = Model(context, index)
            perform(step, [models[index] for index in step.models], context)
            send(Done())
    except InputError as error:
        send(Refused(str(error), isinstance(error, RejectedInput)))
    except Exception:
        send(Refused(f"modelstress itself failed; please report this.\n{traceback.format_exc()}"))


def greet(context: Context) -> None:
    versions = {
        "onnxruntime": ort.__version__,
        "build": installed_build(),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    if context.plan.shmsize:
        share_arena(context.plan.shmsize)
    context.send(Hello(versions, getattr(sys, "_is_gil_enabled", lambda: True)()))


def listen(commands: BinaryIO, context: Context, steps: "queue.SimpleQueue[Step | None]") -> None:
    decoder = msgspec.json.Decoder(Command)
    for line in commands:
        match decoder.decode(line):
            case Do(step):
                steps.put(step)
            case Pause(model, paused):
                (context.paused.add if paused else context.paused.discard)(model)
            case Halt():
                context.halted = True
                context.go.set()
            case Go():
                context.go.set()
            case _:
                steps.put(None)
                return
    os._exit(1)  # the supervisor is gone


def perform(step: Step, models: list[Model], context: Context) -> None:
    if step.action == "run":
        run_load(models, context)
        return
    for model in models:
        if step.action != "explain":
            model.advance(step.action)
        elif model.failures.first_mismatch:
            context.send(Explained(model.index, gather_evidence(model)))
