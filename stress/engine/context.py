"""What all models and workers of one engine share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from stress.beacons import Beacon
from stress.messages import Event
from stress.plan import Plan


@dataclass
class Context:
    plan: Plan
    folder: Path | None
    beacons: list[Beacon]
    send: Callable[[Event], None]
    go: threading.Event = field(default_factory=threading.Event)
    halted: bool = False
    paused: set[int] = field(default_factory=set)
