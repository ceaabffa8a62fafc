"""What the supervisor and an engine say to each other, as lines of JSON."""

from typing import Literal

from msgspec import Struct

from stress.schema.audits import AuditInfo
from stress.schema.facts import Evidence, Failure, ModelInfo, Origin, SampleInfo, SessionInfo
from stress.schema.histogram import Histogram
from stress.schema.plan import Plan, Stage


class Message(Struct, frozen=True, tag=True):
    pass


class Setup(Message, frozen=True):
    plan: Plan
    folder: str | None
    status_file: str


class Do(Message, frozen=True):
    stage: Stage


class Pause(Message, frozen=True):
    model: int
    paused: bool


class Halt(Message, frozen=True):
    """Stop the workers now. The stages that follow still run."""


class Go(Message, frozen=True):
    """Every engine is Ready."""

    run_on: bool = False  # make extra calls, until the next Halt or Enough


class Enough(Message, frozen=True):
    """Stop the workers of this stage only."""


class Exit(Message, frozen=True):
    pass


Command = Setup | Do | Pause | Halt | Go | Enough | Exit


class Hello(Message, frozen=True):
    versions: dict[str, str]
    gil: bool


class Described(Message, frozen=True):
    model: int
    info: ModelInfo


class Trying(Message, frozen=True):
    """A candidate sample is about to run on the throwaway session."""

    model: int
    origin: Origin


class Chosen(Message, frozen=True):
    model: int
    info: SampleInfo
    origins: tuple[Origin, ...]
    unused_names: dict[str, str]  # shared names that this model lacks, with what it has instead
    blueprint: bytes = b""  # of its new inputs; only `samples` reads it


class Started(Message, frozen=True):
    model: int
    info: SessionInfo


# The first two of a decoder's shape labels. The others are bands of context lengths.
ENCODER, PROMPT = 0, 1
WorkerState = Literal["running", "paused", "done", "gave up"]


class Interval(Message, frozen=True, omit_defaults=True):
    """One worker's results on one model since its last interval."""

    model: int
    worker: int
    state: WorkerState | None  # None: failures seen while the baselines were taken
    seconds: float = 0.0
    inferences: int = 0
    checked: int = 0  # the first call of a new input counts when its second has been compared
    new_inputs: int = 0
    invalid: dict[str, int] = {}  # new inputs, by the kind of failure
    by_shape: dict[int, Histogram] = {}
    first_tokens: Histogram | None = None  # a decoder's time to each, with its encoder's call
    prompt_checks_ns: int = 0
    failures: dict[str, int] = {}  # by kind, errors aside
    errors: dict[str, int] = {}  # by message
    service: Histogram | None = None
    queued: Histogram | None = None  # from when each request was due
    cpu_ns: int = 0  # of the worker's thread
    waited_ns: int | None = None  # by that thread for a CPU, where the system says
    turn_waits_ns: int = 0  # waiting for its turn, which is counted into its calls
    extra: bool = False  # the calls came after those that are measured
    dropped: int = 0
    late: int = 0
    backlog: int = 0
    loads: Histogram | None = None
    unloads: Histogram | None = None
    reloads: Histogram | None = None  # each unload and load together


class Failed(Message, frozen=True):
    model: int
    failure: Failure  # one with the bundle and time of an earlier one corrects it


class Explained(Message, frozen=True):
    model: int
    evidence: Evidence


class Audited(Message, frozen=True):
    """So far."""

    model: int
    info: AuditInfo


class Rechecked(Message, frozen=True):
    model: int
    answers: int
    shortfall: str  # why it left some out


class Doubted(Message, frozen=True):
    """A check was too weak for its result to count."""

    model: int
    reason: str
    remedy: str


class Refused(Message, frozen=True):
    reason: str
    input_rejected: bool = False
    is_in_log: bool = False  # the runtime's log may have the cause


class Ready(Message, frozen=True):
    """The workers wait for Go: after their warm-up, and again when they have finished."""

    finished: bool


class Done(Message, frozen=True):
    pass


ModelEvent = (
    Described
    | Trying
    | Chosen
    | Started
    | Interval
    | Failed
    | Explained
    | Audited
    | Rechecked
    | Doubted
)
Event = Hello | ModelEvent | Refused | Ready | Done
