"""Things that happened to a run from outside its checks. `verdict/` words them as findings."""

from typing import Literal

from msgspec import Struct

from stress.schema.facts import Failure

# How a crash was traced: by the thread that got the signal, by being the only model in a call, or
# by being the only one in the process.
Trace = Literal["thread", "only caller", "only model"]


class Hang(Struct, frozen=True):
    model: str
    failure: Failure
    seconds: float
    limit_flag: str


class LateReturn(Struct, frozen=True):
    """A call outlasted the timeout, and returned before the watchdog saw it."""

    model: str
    seconds: float


class Silence(Struct, frozen=True):
    """An engine made no progress, and was in none of a model's calls."""

    model: str | None
    seconds: float
    limit_flag: str


class HangAtExit(Struct, frozen=True):
    pass


class Crash(Struct, frozen=True):
    model: str | None
    failure: Failure
    ending: str  # "SIGSEGV" or "status 3"
    out_of_memory: bool
    trace: Trace | None
    suspects: tuple[str, ...]


class RejectedAgain(Struct, frozen=True):
    """A replayed input makes the model return an error."""

    model: str
    reason: str


class GpuThrottled(Struct, frozen=True):
    gpu: int
    reason: str


class GpuMemoryErrors(Struct, frozen=True):
    gpu: int
    corrected: bool
    count: int  # since the run began
    in_use: bool


class HostLost(Struct, frozen=True):
    host: str
    reason: str


class SharedMachine(Struct, frozen=True):
    hosts: tuple[str, ...]


class UncomparedHosts(Struct, frozen=True):
    models: tuple[str, ...]


class UnprovenHosts(Struct, frozen=True):
    models: tuple[str, ...]


Incident = (
    Hang
    | LateReturn
    | Silence
    | HangAtExit
    | Crash
    | RejectedAgain
    | GpuThrottled
    | GpuMemoryErrors
    | HostLost
    | SharedMachine
    | UncomparedHosts
    | UnprovenHosts
)


def identity(incident: Incident) -> object:
    """An incident with the same identity as an earlier one is an update of it."""
    match incident:
        case Hang(model) | LateReturn(model):
            return Hang, model
        case GpuMemoryErrors(gpu, corrected):
            return GpuMemoryErrors, gpu, corrected
    return incident
