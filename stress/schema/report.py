"""The Report: everything that a run found. Every output is a pure function of it."""

from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from stress.schema.answers import Agreement, Capacity
from stress.schema.audits import AuditInfo
from stress.schema.facts import Device, Failure, ModelInfo, SampleInfo, SessionInfo
from stress.schema.histogram import Histogram, Latency
from stress.schema.plan import ModelPlan, Plan

SCHEMA = 1
Verdict = Literal["pass", "fail", "error", "interrupted"]
Kind = Literal[
    "mismatch",
    "reference",
    "incorrect",
    "nonfinite",
    "error",
    "crash",
    "hang",
    "leak",
    "slowdown",
    "threshold",
    "weak-check",
]
Cause = Literal[
    "transient",
    "stale",
    "first-run",
    "nondeterministic",
    "session-state",
    "concurrency",
    "core",
    "host",
    "history",
    "overwrite",
    "threads",
    "unset-memory",
    "optimization",
    "kernel",
    "provider",
    "unknown",
]
# These were shown on a quiet machine.
OWN_CAUSES = ("first-run", "nondeterministic", "core", "history", "threads", "unset-memory")
ALONE_PHASES = ("choosing samples", "first inference", "baseline", "audit")
State = Literal[
    "waiting",
    "loading",
    "baseline",
    "audit",
    "running",
    "paused",
    "triage",
    "done",
    "stopped",
    "gave up",
    "hung",
    "crashed",
    "lost",
]


ENDED_STATES: tuple[State, ...] = ("done", "stopped", "gave up", "hung", "crashed", "lost")


def label_of(model: str | None, host: str | None) -> str:
    return "@".join(filter(None, (model, host)))


class Finding(Struct, frozen=True):
    """Something that went wrong, with its repeats grouped. `model` is null if none is to blame."""

    kind: Kind
    severity: Literal["fail", "warn"]
    model: str | None
    message: str
    cause: Cause | None = None
    evidence: str = ""
    next_step: str = ""
    count: int = 1
    time_s: float = 0.0
    host: str | None = None
    figures: dict[str, float] = {}
    failure: Failure | None = None  # the first one
    cure: str | None = None  # flags that were tried, and worked
    provisional: bool = False  # in a live run: it would fail if the run ended now, but may recover
    unjudged: bool = False  # something that was asked could not be judged, which rules out a pass
    allowed: bool = False  # it is a warning because of --allow
    op_types: tuple[str, ...] = ()  # of the nodes that an audit found at fault


class Point(Struct, frozen=True):
    """A model's speed around `t` seconds into the run."""

    t: float
    throughput_per_s: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    failures: int


class Usage(Struct, frozen=True, omit_defaults=True):
    """What the engines use. A sensor that cannot be read is left out."""

    t: float
    memory_bytes: float
    cpu_percent: float
    threads: float
    open_files: float
    other_cpu_percent: float = 0.0
    allocated_bytes: float | None = None  # without mapped files, and with what was swapped out
    temperature_c: float | None = None
    clock_mhz: float | None = None
    gpu_memory_bytes: float | None = None
    gpu_temperature_c: float | None = None
    gpu_power_w: float | None = None
    address_space_bytes: float | None = None
    mappings: float | None = None
    child_processes: float | None = None


class WorkerReport(Struct, frozen=True):
    inferences: int
    seconds: float
    throughput_per_s: float
    latency_ms: Latency
    reloads: int
    reload_ms: Latency


class ShapeReport(Struct, frozen=True):
    """The calls on inputs of one shape or band of sizes. Latency leaves any queue out."""

    label: str
    inferences: int
    latency_ms: Latency
    cache_bytes: int | None = None  # these two are a decoder's, at the band's longest context
    memory_bytes: int | None = None


class Generation(Struct, frozen=True):
    """A language model's figures, which leave any queue out, and its first anchor's tokens."""

    tokens: int
    tokens_per_s: float  # of those after each first one, in the time that prompts did not take
    ttft_ms: Latency  # the time to a first token
    itl_ms: Latency  # the time between tokens
    prompts: int
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    prompt: str | None
    text: str | None


class Pacing(Struct, frozen=True):
    """For a model with a request queue, whose `latency_ms` counts from when a request was due."""

    rate_per_s: float | None
    service_ms: Latency
    dropped: int
    backlog: int
    late: int = 0  # requests that waited too long, served or not


class Reloads(Struct, frozen=True):
    count: int
    load_ms: Latency
    unload_ms: Latency


class ModelReport(Struct, frozen=True):
    name: str
    state: State
    inferences: int = 0
    checked: int = 0
    mismatches: int = 0
    errors: int = 0
    seconds: float = 0.0
    throughput_per_s: float = 0.0
    latency_ms: Latency = Latency()
    host: str | None = None
    peak_memory_bytes: int = 0  # of the process that the model ran in, from loading on
    running_memory_bytes: int | None = None  # the most that it held between loading and unloading
    other_cpu_percent: float = 0.0  # what other programs took meanwhile, in percent of one CPU
    disturbed: bool = False  # they took enough to affect the latency and the throughput
    trends_judged: tuple[str, ...] = ()  # of "leak" and "slowdown": those that had enough data
    pacing: Pacing | None = None
    reloads: Reloads | None = None
    workers: tuple[WorkerReport, ...] = ()
    info: ModelInfo | None = None
    samples: SampleInfo | None = None
    session: SessionInfo | None = None
    histogram: Histogram | None = None
    series: tuple[Point, ...] = ()
    distinct_inputs: int = 0  # different inputs whose outputs were compared
    invalid_inputs: int = 0  # new ones that a plain CPU session also rejects, or turns into NaN
    shapes: tuple[ShapeReport, ...] = ()
    runtime_version: str | None = None
    versions: dict[str, str] = {}  # in the environment that it ran in
    audit: AuditInfo | None = None
    rechecked: int = 0  # answers that were held to those of a fresh process, after the run
    recheck_shortfall: str = ""  # why the fresh process gave fewer than it was asked for
    generation: Generation | None = None

    @property
    def label(self) -> str:
        return label_of(self.name, self.host)

    @property
    def device(self) -> Device | None:
        return self.session.device if self.session else None

    @property
    def service_ms(self) -> Latency:
        """The time of the call itself, without any wait in a queue."""
        return self.pacing.service_ms if self.pacing else self.latency_ms


class RequirementResult(Struct, frozen=True):
    model: str
    requirement: str
    observed: float | None
    shown: str
    met: bool
    host: str | None = None
    judged: bool = True
    settled: bool = True  # false while the rest of the run could still change `met`

    @property
    def state(self) -> str:
        if not self.judged:
            return "not judged" if self.settled else "not judged yet"
        return ("met" if self.met else "NOT MET") + ("" if self.settled else " so far")


class Memory(Struct, frozen=True):
    """Resident bytes of all engines together; null for a moment that was not reached."""

    before_loading: int | None = None
    after_loading: int | None = None
    after_running: int | None = None
    after_cleanup: int | None = None


class Environment(Struct, frozen=True):
    versions: dict[str, str]
    system: str
    cpu: str
    cpus: int
    memory_bytes: int

    def running(self, versions: dict[str, str]) -> "Environment":
        return replace(self, versions=self.versions | versions)


class HostReport(Struct, frozen=True):
    name: str
    verdict: Verdict
    environment: Environment
    memory: Memory


class Report(Struct, frozen=True):
    """What one run of modelstress found. `complete` is false in a checkpoint of a live run."""

    schema: int
    verdict: Verdict
    exit_code: int
    reason: str
    complete: bool
    seed: int
    started: str
    seconds: float
    models: tuple[ModelReport, ...]
    findings: tuple[Finding, ...]
    environment: Environment
    plan: Plan
    folder: str | None = None
    stopped_by: int | None = None  # a signal's number
    requirements: tuple[RequirementResult, ...] = ()
    notes: tuple[str, ...] = ()
    memory: Memory = Memory()
    usage: tuple[Usage, ...] = ()
    legs: tuple[dict[str, float], ...] = ()  # with a script: the throughputs in each run stage
    hosts: tuple[HostReport, ...] = ()  # on a cluster
    combined: tuple[ModelReport, ...] = ()  # on a cluster: each model over all hosts
    capacity: Capacity | None = None
    agreement: tuple[Agreement, ...] = ()  # of the second model's outputs with the first's


class Snapshot(Struct, frozen=True):
    """A run as it stands."""

    report: Report
    recent: tuple[tuple[Point, ...], ...]  # each model's last minute
    usage: Usage | None
    progress: float | None  # from 0 to 1; None for an open-ended run
    left_s: float | None
    activity: str  # what is going on, in words


class Run(Protocol):
    """A run on this machine or on a cluster. `run` blocks a thread; any other may call the rest."""

    def run(self) -> Report: ...

    def snapshot(self) -> Snapshot: ...

    def pause(self, row: int, paused: bool, /) -> None: ...

    def stop(self, signal_number: int) -> None: ...


class Bundle(Struct, frozen=True):
    """failure.json: one saved failure, and what it takes to run it again."""

    schema: int
    model: str
    failure: Failure
    cause: Cause | None
    evidence: str
    model_file: str | None  # a copy inside the bundle
    model_sha256: str | None
    intra_threads: int | None
    seed: int
    environment: Environment
    plan: Plan
    inferences: int = 0  # that the model had made by then
    device: Device | None = None

    @property
    def is_its_own(self) -> bool:
        """Whether it was shown alone and unpaced, so that nothing around the model had a part."""
        failure = self.failure
        return (
            failure.phase in ALONE_PHASES or failure.kind == "reference" or self.cause in OWN_CAUSES
        )

    @property
    def company(self) -> tuple[ModelPlan, ...]:
        """The other models, if they were running and may have had a part in the failure."""
        others = tuple(model for model in self.plan.models if model.name != self.model)
        return () if self.is_its_own or self.plan.schedule == "ordered" else others
