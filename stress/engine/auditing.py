"""Audit a model that has its baselines, and explain one that the runtime refuses."""

import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import onnx
from msgspec.structs import replace

from stress.audit.auditor import Auditor
from stress.audit.findings import Case
from stress.audit.layers import rank_layers
from stress.audit.schedule import deep_audit, further_audit, quick_audit
from stress.audit.subject import Subject
from stress.engine.audit_cases import Cases
from stress.engine.cache_audit import CacheAudit
from stress.engine.context import Context
from stress.graph.mapped import read_if_large
from stress.graph.pieces import Scope
from stress.graph.proto import read_model_file
from stress.runtime.ort_format import is_ort_format
from stress.runtime.providers import without_graph_capture
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.samples.decoding import Decoder
from stress.samples.streams import Stream
from stress.schema.audits import AuditInfo
from stress.schema.errors import own_fault
from stress.schema.facts import Failure, Phase
from stress.schema.messages import Audited
from stress.schema.units import MB
from stress.system.status import NO_SAMPLE
from stress.workload.episodes import Workload
from stress.workload.failures import FailureLog

QUICK_S, LEAST_QUICK_S = 1.0, 0.1  # for all models together, and for each
# More inputs get this share of a deep audit's budget, or of a soak's length.
FURTHER_SHARE, SOAK_SHARE, MOST_SOAK_S = 0.1, 0.02, 10.0
OPEN_ENDED_S = 25.0  # somebody is waiting for such a run to begin
TELL_EVERY_S = 0.1
LAYERS_S, LAYER_SAMPLES = 2.0, 8
DEEP_EPISODES = 4  # whose caches a deep audit looks at
WRITTEN_PER_S = 300 * MB  # to trace a model, its weights are saved and read again


class ModelAudit:
    def __init__(
        self,
        context: Context,
        index: int,
        workload: Workload,
        settings: SessionSettings,
        log: FailureLog,
    ) -> None:
        self.context, self.index, self.workload, self.log = context, index, workload, log
        self.status = context.statuses[context.plan.first_worker(index)]
        self.sample, self.title = NO_SAMPLE, ""  # of the case under way
        own = settings._replace(
            throwaway=True, shared_arena=False, graph_capture=None, layouts={}, counts_nodes=False
        )
        model = without_graph_capture(context.plan.models[index])
        self.subject = Subject(model, own, self.calling, self.loading)
        self.parts = range(1 + len(model.decoders))
        self.cases = Cases(workload, hard_inputs=not context.plan.replay)
        self.done, self.started, self.solo_s = AuditInfo(), time.monotonic(), 0.0

    def calling(self) -> AbstractContextManager[None]:
        if self.context.halted:
            raise Halted
        return self.status.showing(Phase.AUDIT, 0, self.sample)

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self.calling(), self.status.compiling():
            yield

    def auditor(self, part: int, path: str | None = None) -> Auditor | None:
        """None for an .ort file, whose graph has been optimized already."""
        own, content = (
            self.subject.model.part(part),
            None if part or path else self.workload.content,
        )
        subject, file = self.subject._replace(model=own), Path(path or own.path)
        if not (model := None if content else read_if_large(file)):
            if is_ort_format(data := content or read_model_file(file)):
                return None
            model = onnx.ModelProto.FromString(data)
        root = Scope(model, model.graph, file.parent)
        root.content = content
        auditor = Auditor(subject, root, self.log.new_bundle, partial(self.send, part))
        auditor.has_random_outputs = bool(self.workload.random_outputs)
        auditor.on_case = self.note_case
        return auditor

    def send(self, part: int, failure: Failure) -> None:
        assert failure.diagnosis
        position = (part + failure.diagnosis.position) / len(self.parts)
        diagnosis = replace(failure.diagnosis, position=position)
        self.log.send(replace(failure, diagnosis=diagnosis, step=self.title, part=part))

    def run(self, session: Session, load_s: float, solo_s: float) -> None:
        """A graph that is too much for us must not end a soak. The verdict then says so."""
        self.solo_s = solo_s
        try:
            with suppress(Halted):
                self.audit_cache(session)
                for part in self.parts:
                    self.audit(part, load_s / len(self.parts))
                self.compare_layers()
        except Exception as error:
            self.done = AuditInfo(skipped=own_fault(error))
        self.tell(self.done)
        self.log.hold_for_a_crash(None)

    def audit_cache(self, session: Session) -> None:
        workload, decoder = self.workload, self.workload.stepper
        if not (isinstance(decoder, Decoder) and decoder.roles.has_cache):
            return
        episodes = sorted(workload.rotated, key=lambda each: -decoder.context(each.sample, 0))
        self.sample = episodes[0].steps[0].sample
        outcome = "not audited: it is random, or its baselines are in doubt"
        if not (self.log.first_mismatch or workload.content or workload.random_outputs):
            chosen = episodes[: DEEP_EPISODES if self.context.plan.audit_s else 1]
            outcome = CacheAudit(workload, decoder, self.subject).run(session, chosen, self.log)
        self.done = replace(self.done, cache=outcome)

    def audit(self, part: int, load_s: float) -> None:
        before, told = self.done, 0.0
        if not (auditor := self.auditor(part)):
            self.done = replace(before, skipped="an .ort file does not hold the original graph")
            return
        try:
            for _ in self.steps(auditor, part, load_s):
                if time.monotonic() > told + TELL_EVERY_S:
                    told = time.monotonic()
                    self.tell(added(before, auditor.coverage.info()))
        finally:
            self.done = added(before, auditor.coverage.info())

    def steps(self, auditor: Auditor, part: int, load_s: float) -> Iterator[None]:
        plan, scope, started = self.context.plan, auditor.model.scope, time.monotonic()
        is_steady = not self.log.first_mismatch
        cases = self.cases.ordinary(part, is_steady)
        if plan.audit_s and cases:
            budget_s = plan.audit_s / len(plan.models) / len(self.parts)
            yield from deep_audit(auditor, cases, partial(self.cases.hard, part), budget_s, load_s)
            further_s = min(FURTHER_SHARE * budget_s, started + budget_s - time.monotonic())
        elif all(auditor.plain.is_opaque(scope, node) and not node.bodies for node in scope.nodes):
            return
        else:
            trace_s = load_s + self.workload.info.size / len(self.parts) / WRITTEN_PER_S
            yield from quick_audit(auditor, cases, self.quick_budget_s() / len(self.parts), trace_s)
            further_s = self.soak_budget_s() / len(self.parts)
        each_s = (time.monotonic() - started) / max(1, auditor.coverage.inputs)
        deadline = time.monotonic() + further_s
        # A user's files and a stream's steps get time in any run.
        if self.workload.source.given or isinstance(self.workload.stepper, Stream):
            further_s = max(further_s, QUICK_S / len(plan.models))
        left = (case for case in cases if case.label not in auditor.audited)
        anchors = itertools.chain(left, self.cases.middle_steps(part, is_steady))
        yield from further_audit(auditor, anchors, further_s, each_s)
        new_inputs = self.cases.more_new_inputs(part)
        yield from further_audit(auditor, new_inputs, deadline - time.monotonic(), each_s)

    def soak_budget_s(self) -> float:
        """A long soak can afford a longer audit."""
        plan = self.context.plan
        counted_s = plan.count and plan.count * self.solo_s
        lengths = list(filter(None, (plan.duration_s, counted_s))) or [OPEN_ENDED_S]
        return min(MOST_SOAK_S, SOAK_SHARE * min(lengths)) / len(plan.models)

    def compare_layers(self) -> None:
        if not (path := self.subject.model.compared_with) or self.workload.content:
            return
        first, second, deadline = (
            self.auditor(0, path),
            self.auditor(0),
            time.monotonic() + LAYERS_S,
        )
        if first and second:
            cases = enumerate(self.cases.ordinary(0, False)[:LAYER_SAMPLES])
            samples = (case.inputs for n, case in cases if not n or time.monotonic() < deadline)
            sides = ((each.plain, each.model.scope) for each in (first, second))
            self.done = replace(self.done, layers=rank_layers(next(sides), next(sides), samples))

    def quick_budget_s(self) -> float:
        """Copies of one file share their time."""
        plan = self.context.plan
        copies = sum(model.path == self.subject.model.path for model in plan.models)
        return max(QUICK_S / len(plan.models), LEAST_QUICK_S / copies)

    def note_case(self, case: Case) -> None:
        self.sample, self.title = NO_SAMPLE if case.sample is None else case.sample, case.step
        self.log.hold_for_a_crash(case.inputs if case.sample is None else None)

    def tell(self, info: AuditInfo) -> None:
        seconds = round(time.monotonic() - self.started, 3)
        self.context.send(Audited(self.index, replace(info, seconds=seconds)))

    def blames_the_optimizer(self) -> bool:
        """For a model that the runtime refuses. If so, that has been reported as a failure."""
        with suppress(Halted):
            for part in self.parts:
                auditor = self.auditor(part)
                for case in self.cases.without_baselines(part) if auditor else ():
                    self.title = case.step
                    if auditor and auditor.explain_error(case):
                        return True
        return False


def added(before: AuditInfo, part: AuditInfo) -> AuditInfo:
    sums = (
        "nodes",
        "against_plain",
        "locally",
        "against_reference",
        "inputs",
        "hard_inputs",
        "errors",
    )
    return replace(before, **{key: getattr(before, key) + getattr(part, key) for key in sums})


class Halted(BaseException):
    """Not an Exception, which an experiment would take for the runtime's."""
