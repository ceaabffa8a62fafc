"""Audit a model that has its baselines, and explain one that the runtime refuses."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import onnx

from stress.audit.auditor import Auditor
from stress.audit.findings import Case
from stress.audit.schedule import deep_audit, quick_audit
from stress.audit.subject import Subject
from stress.engine.context import Context
from stress.graph.noise import with_noise_offset
from stress.graph.pieces import Scope
from stress.graph.proto import read_model_file
from stress.runtime.ort_format import is_ort_format
from stress.runtime.providers import without_graph_capture
from stress.runtime.settings import SessionSettings
from stress.schema.audits import AuditInfo
from stress.schema.errors import own_fault
from stress.schema.facts import BATCH_PLACES, FIRST_NEW, Phase, sample_name
from stress.schema.messages import Audited
from stress.schema.units import MB
from stress.system.status import NO_SAMPLE
from stress.tensors.types import Values
from stress.workload.episodes import Workload, steps_of
from stress.workload.failures import FailureLog

QUICK_S, LEAST_QUICK_S = 1.0, 0.1  # for all models together, and for each
NEW_INPUTS = 2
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
        self.sample = NO_SAMPLE
        own = settings._replace(
            throwaway=True, shared_arena=False, graph_capture=None, layouts={}, counts_nodes=False
        )
        model = without_graph_capture(context.plan.models[index])
        self.subject = Subject(model, own, self.calling, self.loading)

    def calling(self) -> AbstractContextManager[None]:
        if self.context.halted:
            raise Halted
        return self.status.showing(Phase.AUDIT, 0, self.sample)

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self.calling(), self.status.compiling():
            yield

    def auditor(self) -> Auditor | None:
        """None for an .ort file, whose graph has been optimized already."""
        path, content = Path(self.subject.model.path), self.workload.content
        if is_ort_format(data := content or read_model_file(path)):
            return None
        model = onnx.ModelProto.FromString(data)
        root = Scope(model, model.graph, path.parent)
        root.content = content
        auditor = Auditor(self.subject, root, self.log.new_bundle, self.log.send)
        auditor.has_random_outputs = bool(self.workload.random_outputs)
        return auditor

    def run(self, load_s: float) -> None:
        """A graph that is too much for us must not end a soak. The verdict then says so."""
        try:
            self.audit(load_s)
        except Exception as error:
            self.tell(AuditInfo(skipped=own_fault(error)))
        self.log.hold_for_a_crash(None)

    def audit(self, load_s: float) -> None:
        plan, started = self.context.plan, time.monotonic()
        if not (auditor := self.auditor()):
            self.tell(AuditInfo(skipped="an .ort file does not hold the original graph"))
            return
        scope, cases = auditor.model.scope, list(self.ordinary_cases(has_baselines=True))
        if plan.audit_s:
            steps = deep_audit(
                auditor, cases, self.hard_round, plan.audit_s / len(plan.models), load_s
            )
        elif all(auditor.plain.is_opaque(scope, node) and not node.bodies for node in scope.nodes):
            steps = iter(())
        else:
            steps = quick_audit(
                auditor,
                cases,
                self.quick_budget_s(),
                load_s + self.workload.info.size / WRITTEN_PER_S,
            )
        auditor.on_case = self.note_case
        with suppress(Halted):
            for _ in steps:
                self.tell(auditor.coverage.info(time.monotonic() - started))
        self.tell(auditor.coverage.info(time.monotonic() - started))

    def quick_budget_s(self) -> float:
        """Copies of one file share their time."""
        plan = self.context.plan
        copies = sum(model.path == self.subject.model.path for model in plan.models)
        return max(QUICK_S / len(plan.models), LEAST_QUICK_S / copies)

    def note_case(self, case: Case) -> None:
        self.sample = NO_SAMPLE if case.sample is None else case.sample
        self.log.hold_for_a_crash(case.inputs if case.sample is None else None)

    def tell(self, info: AuditInfo) -> None:
        self.context.send(Audited(self.index, info))

    def ordinary_cases(self, has_baselines: bool) -> Iterator[Case]:
        """A new input comes early, since only those use all of 8 bits."""
        workload, steady = self.workload, has_baselines and not self.log.first_mismatch
        anchors = [
            self.case(sample_name(s.sample), s.inputs, s.sample, s.baseline if steady else None)
            for s in steps_of(workload.rotated)
        ]
        yield anchors[0]._replace(is_required=True)
        if workload.first_rejected is not None:
            yield self.case("the first input that was generated", workload.first_rejected)._replace(
                is_required=True
            )
        for place in range(NEW_INPUTS) if workload.new_inputs else ():
            assert workload.new_inputs
            sample = FIRST_NEW + (1 + place) * BATCH_PLACES
            case = self.case(sample_name(sample), workload.new_inputs.build(sample), sample)
            has_bytes = any(spec.dtype in ("int8", "uint8") for spec in workload.info.inputs)
            yield case._replace(is_required=has_bytes and not place)
        yield from anchors[1:]

    def hard_round(self, number: int) -> list[Case]:
        if self.context.plan.replay or not self.workload.hard_inputs:
            return []
        return [
            self.case(f"an input with {label}", inputs)._replace(is_hard=True)
            for label, inputs in self.workload.hard_inputs.round(number)
        ]

    def case(
        self, label: str, inputs: Values, sample: int | None = None, answers: Values | None = None
    ) -> Case:
        return Case(
            label, with_noise_offset(inputs) if self.workload.content else inputs, sample, answers
        )

    def blames_the_optimizer(self) -> bool:
        """For a model that the runtime refuses. If so, that has been reported as a failure."""
        if not (auditor := self.auditor()):
            return False
        with suppress(Halted):
            for case in self.ordinary_cases(has_baselines=False):
                if auditor.explain_error(case):
                    return True
        return False


class Halted(BaseException):
    """Not an Exception, which an experiment would take for the runtime's."""
