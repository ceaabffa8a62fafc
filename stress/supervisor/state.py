"""The one owner of a run's state: events go in, and snapshots come out.

It is told the time, and touches no process or file. Any thread may call it.
"""

import threading

from msgspec.structs import replace

from stress.schema.incidents import Crash, Hang, Incident, identity
from stress.schema.messages import Hello, Interval, ModelEvent, Refused
from stress.schema.plan import Plan, Stage
from stress.schema.report import Environment, Finding, Memory, ModelReport, Snapshot, Usage
from stress.schema.series import Series, average
from stress.schema.units import timestamp
from stress.supervisor.events import (
    CutShort,
    EngineGone,
    Exiting,
    Greeted,
    Measured,
    RunEnded,
    RunningOn,
    Signalled,
    StageBegan,
    StageEnded,
    SupervisorEvent,
)
from stress.supervisor.progress import progress
from stress.supervisor.totals import ModelTotals, SavedFailure
from stress.supervisor.trends import Trends
from stress.system.sensors import total_usage
from stress.verdict.judge import Observations, judge
from stress.verdict.limits import is_crowded
from stress.verdict.outcome import Ending, Heading

POINT_S = 1.0
DOING = {
    "choose": "choosing samples for",
    "load": "loading",
    "start": "taking baselines of",
    "audit": "auditing",
    "explain": "explaining the mismatch in",
    "recheck": "rechecking",
    "stop": "stopping",
    "unload": "unloading",
}
MEMORY_AFTER = {"choose": "before_loading", "start": "after_loading", "run": "after_running"}

RunEvent = Refused | ModelEvent | SupervisorEvent | Incident


class RunState:
    def __init__(self, plan: Plan, environment: Environment, folder: str | None) -> None:
        self._lock = threading.Lock()
        self._plan, self._heading = plan, Heading(plan, environment, folder, timestamp())
        self._models = {model.name: ModelTotals(model) for model in plan.models}
        self._totals = list(self._models.values())
        self._trends: Trends | None = None  # of the run stage that is under way
        self._past_trends: list[Finding] = []
        self._incidents: dict[object, tuple[Incident, float]] = {}
        self._ending, self._memory, self._has_gil = Ending(), Memory(), True
        self._activity, self._read_gpu_memory = "starting", False
        self._stage_start: list[ModelReport] = []
        self._stage_throughputs: list[dict[str, float]] = []
        self._usage: Series[Usage] = Series()
        self._readings: list[Usage] = []
        self._latest: Usage | None = None
        self._next_point = 0.0

    @property
    def ending(self) -> Ending:
        return self._ending

    def model(self, index: int) -> ModelReport:
        with self._lock:
            return self._model(index)

    def wants_more_calls(self, t: float) -> bool:
        with self._lock:
            return bool(self._trends and self._trends.wants_more_calls(t))

    def unused_names(self) -> list[dict[str, str]]:
        with self._lock:
            return [totals.unused_names for totals in self._totals]

    def saved_failures(self) -> list[SavedFailure]:
        with self._lock:
            return [saved for n, totals in enumerate(self._totals) for saved in totals.bundled(n)]

    def blueprints(self) -> list[bytes]:
        with self._lock:
            return [totals.blueprint for totals in self._totals]

    def snapshot(self, t: float) -> Snapshot:
        with self._lock:
            seen = Observations(
                self._heading,
                t,
                tuple(map(self._model, range(len(self._totals)))),
                [totals.failed_calls() for totals in self._totals],
                list(self._incidents.values()),
                [*self._past_trends, *(self._trends.findings(False) if self._trends else ())],
                self._ending,
                self._has_gil,
                self._read_gpu_memory,
            )
            usage, legs = tuple(self._usage.rows), tuple(self._stage_throughputs)
            report = replace(judge(seen), memory=self._memory, usage=usage, legs=legs)
            recent = tuple(tuple(totals.recent) for totals in self._totals)
            done, left_s = progress(self._plan, report.models)
            return Snapshot(report, recent, self._latest, done, left_s, self._activity)

    def apply(self, event: RunEvent, t: float) -> None:
        with self._lock:
            if isinstance(event, ModelEvent):
                self._totals[event.model].take(event, t)
                if isinstance(event, Interval) and event.state and self._trends:
                    self._trends.add(event, t)
            elif isinstance(event, Incident):
                self._take_incident(event, t)
            else:
                self._take_run_event(event, t)

    def _take_run_event(self, event: Refused | SupervisorEvent, t: float) -> None:
        ending = self._ending
        match event:
            case Greeted(engine, hello):
                self._greet(engine, hello)
            case StageBegan(stage):
                self._begin(stage)
            case StageEnded(stage, memory, peaks):
                self._take_peaks(peaks)
                self._end(stage, memory)
            case Measured(usage, peaks, all_waiting):
                self._take_peaks(peaks)
                self._take_usage(usage, t, all_waiting)
            case RunningOn() if self._trends:
                self._activity = "running on, to see whether memory and speed settle"
                self._trends.run_on(t)
            case EngineGone(engine):
                self._lose(engine)
            case Refused(reason):
                self._ending = replace(ending, refusal=ending.refusal or reason)
            case Signalled(number):
                self._ending = replace(ending, signal=ending.signal or number)
            case CutShort():
                self._ending = replace(ending, cut_short=True)
            case Exiting(memory):
                self._activity = "cleaning up"
                self._note_memory("after_cleanup", memory)
            case RunEnded():
                for engine in self._plan.engines:
                    self._lose(engine)
                self._close_trends()
                self._close_point(t)
                self._activity = "finished"
                self._ending = replace(ending, over=True)

    def _greet(self, engine: int, hello: Hello) -> None:
        for index in self._plan.models_in(engine):
            self._totals[index].versions = hello.versions
        if engine == 0:  # the run's own versions are those of its first model
            environment = self._heading.environment.running(hello.versions)
            self._heading, self._has_gil = (
                self._heading._replace(environment=environment),
                hello.gil,
            )

    def _take_incident(self, incident: Incident, t: float) -> None:
        _, since = self._incidents.get(key := identity(incident), (incident, t))
        self._incidents[key] = incident, since
        if isinstance(incident, Crash | Hang) and incident.model is not None:
            self._models[incident.model].take_fatal(incident.failure)

    def _begin(self, stage: Stage) -> None:
        first = self._plan.models[stage.models[0]].name
        self._activity = "running" if stage.action == "run" else f"{DOING[stage.action]} {first}"
        self._stage_start = list(map(self._model, stage.models))
        for index in stage.models:
            self._totals[index].begin(stage.action)
        if stage.action == "run":
            models = dict(zip(stage.models, self._stage_start, strict=True))
            self._trends = Trends(self._plan, self._heading.environment, models)

    def _end(self, stage: Stage, memory: dict[int, int]) -> None:
        for index in stage.models:
            self._totals[index].end(memory.get(self._plan.engine_of(index), 0))
            if stage.action == "audit" and self._plan.audit_s:
                self._totals[index].was_only_audited = True
        self._close_trends()
        if stage.action == "run" and self._plan.script:
            pairs = zip(self._stage_start, map(self._model, stage.models), strict=True)
            self._stage_throughputs.append(
                {
                    b.name: (b.inferences - a.inferences) / (b.seconds - a.seconds or 1)
                    for a, b in pairs
                }
            )
        if stage.action in MEMORY_AFTER:
            self._note_memory(MEMORY_AFTER[stage.action], memory)

    def _note_memory(self, moment: str, memory: dict[int, int]) -> None:
        """Where models take turns, the largest reading stands."""
        if used := sum(memory.values()):
            used = max(used, getattr(self._memory, moment) or 0)
            self._memory = replace(self._memory, **{moment: used})

    def _close_trends(self) -> None:
        if trends := self._trends:
            for index in trends.drifts:
                self._totals[index].trends_judged |= trends.judged(index)
            self._past_trends += trends.findings(ended=True)
        self._trends = None

    def _take_peaks(self, peaks: dict[int, int]) -> None:
        for engine, peak in peaks.items():
            for index in self._plan.models_in(engine):
                self._totals[index].take_peak(peak)

    def _take_usage(self, usage: dict[int, Usage], t: float, all_waiting: bool) -> None:
        if usage:
            self._readings.append(total := total_usage(list(usage.values())))
            self._read_gpu_memory |= bool(total.gpu_memory_bytes)
            crowded = is_crowded(total, self._heading.environment.cpus)
            if self._trends:
                self._trends.observe(usage, t, crowded, all_waiting)
            for index, totals in enumerate(self._totals):
                if reading := usage.get(self._plan.engine_of(index)):
                    totals.take_usage(reading, crowded)
        if t >= self._next_point:
            self._close_point(t)

    def _close_point(self, t: float) -> None:
        """Add a point to each chart."""
        self._next_point = t + POINT_S - 0.05
        for totals in self._totals:
            totals.close_window(t)
        if self._readings:
            self._latest, self._readings = average(self._readings), []
            self._usage.add(self._latest)

    def _lose(self, engine: int) -> None:
        if self._trends:
            self._trends.lose(engine)
        for index in self._plan.models_in(engine):
            self._totals[index].engine_gone = True

    def _model(self, index: int) -> ModelReport:
        return self._totals[index].report()
