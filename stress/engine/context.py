"""What all models and workers of one engine share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from stress.schema.messages import Event
from stress.schema.plan import Plan
from stress.system.status import WorkerStatus


@dataclass
class Context:
    plan: Plan
    folder: Path | None
    statuses: list[WorkerStatus]
    send: Callable[[Event], None]
    go: threading.Event = field(default_factory=threading.Event)
    halted: bool = False  # for the rest of the plan
    enough: bool = False  # for this stage
    run_on: bool = False
    paused: set[int] = field(default_factory=set)
