"""What the supervisor itself tells a run's state. The engines' own events are in `messages`."""

from msgspec import Struct

from stress.schema.messages import Hello
from stress.schema.plan import Stage
from stress.schema.report import Usage


class Greeted(Struct, frozen=True):
    engine: int
    hello: Hello


class StageBegan(Struct, frozen=True):
    stage: Stage


class StageEnded(Struct, frozen=True):
    stage: Stage
    memory: dict[int, int]  # resident bytes of each engine
    peaks: dict[int, int]


class Measured(Struct, frozen=True):
    usage: dict[int, Usage]  # of each engine
    peaks: dict[int, int] = {}  # the most memory that each has held since it began to load
    all_waiting: bool = False  # every worker stands at its start or its end


class RunningOn(Struct, frozen=True):
    """The workers make extra calls, to see whether a trend goes on."""


class EngineGone(Struct, frozen=True):
    engine: int


class Signalled(Struct, frozen=True):
    signal: int


class CutShort(Struct, frozen=True):
    """Some of what was asked for was not done, or was not seen to end."""


class Exiting(Struct, frozen=True):
    memory: dict[int, int]


class RunEnded(Struct, frozen=True):
    pass


SupervisorEvent = (
    Greeted
    | StageBegan
    | StageEnded
    | Measured
    | RunningOn
    | EngineGone
    | Signalled
    | CutShort
    | Exiting
    | RunEnded
)
