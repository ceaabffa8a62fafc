"""A model's life cycle: initial, loaded, started, and back."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from stress.engine.answer_store import AnswerStore
from stress.engine.auditing import ModelAudit
from stress.engine.context import Context
from stress.engine.prepare import prepare
from stress.engine.records import record_baselines, record_for_hosts, session_info
from stress.engine.sessions import Sessions
from stress.runtime.model_file import ModelFiles
from stress.runtime.settings import SessionSettings, settings_for
from stress.schema.errors import InputError, RuntimeRefusal
from stress.schema.facts import Phase
from stress.schema.messages import Doubted, Explained, Failed, Interval, Started
from stress.schema.plan import Action, ModelPlan
from stress.system.cpus import ALL_CPUS, running_on
from stress.system.limits import CAN_PIN
from stress.system.memory import release_freed_memory
from stress.workload.baselines import BaselineTaker, NoBaseline, ThrowawayFaults
from stress.workload.checker import Checker
from stress.workload.counting import RepeatedInputs
from stress.workload.episode_baselines import EpisodeBaselineTaker
from stress.workload.episodes import Workload
from stress.workload.failures import FailureLog
from stress.workload.weaknesses import REAL_INPUTS, has_no_finite_value, require_checkable_reference

TRANSITIONS = {
    "choose": ("new", "initial"),
    "load": ("initial", "loaded"),
    "start": ("loaded", "started"),
    "stop": ("started", "loaded"),
    "unload": ("loaded", "initial"),
}


class Model:
    workload: Workload
    sessions: Sessions
    first_calls: ThrowawayFaults
    repeated_inputs: RepeatedInputs

    def __init__(self, context: Context, index: int) -> None:
        self.context, self.index, self.plan = context, index, context.plan.models[index]
        self.first_worker = context.plan.first_worker(index)
        self.statuses = context.statuses[self.first_worker : self.first_worker + self.plan.workers]
        self.cpus = self.plan.pin or ALL_CPUS
        self.state, self.is_given_up = "new", False
        self.failures = FailureLog(
            context.folder, self.plan, lambda failure: context.send(Failed(index, failure))
        )
        self.last_answers = AnswerStore()
        self.checker: Checker | None = None  # None until it has baselines
        # Batches are numbered from 1, through all stages, and each worker has its own numbers.
        self.batches = [itertools.count(n + 1, self.plan.workers) for n in range(self.plan.workers)]
        self.last_baseline_sample, self.solo_ms, self.is_cpu_bound = 0, 0.0, False

    def advance(self, action: Action) -> None:
        """Repeating an action does nothing, skipping one is refused, and a failed one is final."""
        before, after = TRANSITIONS[action]
        if self.state == after:
            return
        if self.state != before:
            raise InputError(f"{self.plan.name}: cannot {action} a model that is {self.state}.")
        self.state = "in error"
        if not self.is_given_up:
            getattr(self, action)()
        self.state = after

    def choose(self) -> None:
        plan = self.context.plan
        try:
            with self.statuses[0].showing(Phase.LOADING):  # a plug-in can block on import
                settings = settings_for(self.plan, plan)._replace(compiling=self.compiling)
        except InputError as error:
            raise InputError(f"{self.plan.name}: {error}") from None
        if self.plan.pin and not (CAN_PIN and set(self.plan.pin) <= set(ALL_CPUS)):
            usable = ", ".join(map(str, ALL_CPUS)) if CAN_PIN else "none on this platform"
            raise InputError(f"{self.plan.name}: cannot pin to those CPUs. Usable ones: {usable}.")
        with running_on(self.cpus):
            try:
                self.workload, self.first_calls = self.prepare(self.plan, settings)
            except RuntimeRefusal as refusal:
                self.workload = self.prepare_unoptimized(refusal, settings)
                self.give_up_or_raise(refusal, settings)
                return
        settings = settings._replace(layouts=self.workload.layouts)
        files = ModelFiles(Path(self.plan.path), self.workload.info)
        self.sessions = Sessions(
            self.plan, files, settings, self.cpus, self.statuses, self.workload.content
        )
        self.repeated_inputs = RepeatedInputs(self.workload)
        release_freed_memory()
        if not plan.takes_baselines:
            record_for_hosts(plan, self.workload)

    def prepare(
        self, plan: ModelPlan, settings: SessionSettings
    ) -> tuple[Workload, ThrowawayFaults]:
        return prepare(self.context, self.index, plan, settings, self.statuses[0])

    def prepare_unoptimized(self, refusal: RuntimeRefusal, settings: SessionSettings) -> Workload:
        if self.plan.optimization != "none":
            with suppress(InputError):
                return self.prepare(replace(self.plan, optimization="none"), settings)[0]
        raise refusal from None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """The threads that a compiler starts would inherit a worker's one CPU."""
        with self.statuses[0].compiling(), running_on(self.cpus):
            yield

    def load(self) -> None:
        try:
            self.sessions.load()
        except RuntimeRefusal as refusal:
            self.give_up_or_raise(refusal, self.sessions.settings)

    def give_up_or_raise(self, refusal: RuntimeRefusal, settings: SessionSettings) -> None:
        """A model that fails only when optimized is the runtime's fault, and not bad input."""
        if not self.new_audit(settings).blames_the_optimizer():
            raise refusal
        self.is_given_up = True
        self.context.send(Interval(self.index, 0, None))

    def new_audit(self, settings: SessionSettings) -> ModelAudit:
        return ModelAudit(self.context, self.index, self.workload, settings, self.failures)

    def audit(self) -> None:
        if self.checker:
            with running_on(self.cpus):
                audit = self.new_audit(self.sessions.settings)
                audit.run(self.sessions.of(0), self.sessions.load_ms / 1000, self.solo_ms / 1000)
            gc.collect()  # its sessions are in cycles
            release_freed_memory()

    def start(self) -> None:
        """Take the baselines. Later starts are held to those of the first."""
        if self.checker:
            return
        session, plan = self.sessions.of(0), self.context.plan
        given = session, self.workload, self.failures, self.statuses[0]
        taker = BaselineTaker(*given)
        if self.workload.stepper:
            taker = EpisodeBaselineTaker(*given, self.sessions.second_opinion)
        with suppress(NoBaseline):
            self.checker = taker.take(self.cpus, plan.checks_outputs, self.doubt)
            taker.take_throwaways(self.first_calls, self.checker)
        if self.checker and session.settings.on_device:
            try:
                session.require_nodes_on_device()
            except InputError as error:
                raise InputError(f"{self.plan.name}: {error}") from None
        self.first_calls = ThrowawayFaults([], [])
        self.sessions.close_plain()
        session.has_run = session.gave_baselines = True
        self.last_baseline_sample = taker.last_sample
        self.failures.count_calls(taker.calls)
        failures, errors = dict(taker.failures), dict(taker.errors)
        self.context.send(Interval(self.index, 0, None, failures=failures, errors=errors))
        if self.failures.first_mismatch:
            self.context.send(Explained(self.index, self.failures.evidence))
        if self.checker:
            require_checkable_reference(self.checker)
            if plan.checks_outputs and has_no_finite_value(self.checker):
                self.doubt("its outputs hold no finite value, so nothing was checked", REAL_INPUTS)
            records = self.workload.records() if plan.checks_outputs else []
            record_baselines(plan, self.context.folder, self.checker, records)
            info = session_info(self.sessions, self.checker, taker, records)
            self.solo_ms, self.is_cpu_bound = info.solo_ms, taker.is_cpu_bound
            self.context.send(Started(self.index, info))

    def doubt(self, reason: str, remedy: str) -> None:
        self.context.send(Doubted(self.index, reason, remedy))

    def stop(self) -> None:
        """Workers and their buffers end with their stage, so a model holds only its sessions."""

    def unload(self) -> None:
        self.sessions.unload()
