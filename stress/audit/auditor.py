"""Audit one model's answers to one input at a time."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress

from stress.audit.coverage import Coverage
from stress.audit.cures import Cure, no_cure
from stress.audit.findings import Case, Findings, NewBundle
from stress.audit.plain import Plain
from stress.audit.reference import Reference
from stress.audit.rounding import Judge, is_close, precision_of
from stress.audit.shrinking import Shown, runnable
from stress.audit.subject import Runner, Subject
from stress.audit.survey import Survey, Surveyor, Suspect
from stress.audit.symptoms import Experiments, Observed
from stress.graph.pieces import Piece, PlacedNode, Scope
from stress.schema.facts import Failure
from stress.schema.units import MB
from stress.system.memory import available_memory
from stress.tensors.differences import differences
from stress.tensors.types import Value, Values

SEGMENT_BYTES = 400 * MB  # of weights and tensors. Tracing holds about four times that
MOST_FALSE_LEADS = 4
ONLY_AS_GIVEN = "A fresh session on these nodes, without the model's shape annotations, is right."


class Auditor:
    def __init__(
        self, subject: Subject, root: Scope, new_bundle: NewBundle, send: Callable[[Failure], None]
    ) -> None:
        self.subject, self.plain, reference = subject, Plain(subject), Reference()
        self.model = Piece(root, root.nodes, root.outputs, is_the_model=True)
        self.judge = Judge(self.plain, subject.settings.on_device)
        self.coverage = Coverage(root, self.plain)
        self.surveyor = Surveyor(self.plain, self.judge, reference, self.coverage)
        self.experiments = Experiments(self.plain, self.judge, reference)
        self.findings = Findings(self.experiments, self.surveyor, new_bundle, send)
        self.trace_until = 0.0  # after that, only a suspicion is traced
        self.false_leads = 0
        self.audited: set[str] = set()  # the cases' labels
        self.has_random_outputs = self.traces_in_parts = False
        self.on_case: Callable[[Case], None] = lambda case: None
        self.run_model: Runner | None = None
        self.trace_model: Runner | None = None

    def audit(self, case: Case) -> bool:
        """Returns whether the runtime takes this input."""
        self.on_case(case)
        self.audited.add(case.label)
        self.surveyor.kinds_seen.clear()
        if (answers := case.answers) is None:
            try:
                self.run_model = self.run_model or self.subject.open(self.model, case.inputs)
                answers = self.run_model(case.inputs)
            except Exception:
                self.explain_error(case)
                return False
        self.judge.undecided.clear()
        self.examine(self.model, case.inputs, answers, case)
        self.coverage.close_input(self.judge.undecided)
        self.coverage.inputs += 1
        self.coverage.hard_inputs += case.is_hard
        return True

    def explain_error(self, case: Case) -> bool:
        """Returns whether the runtime is to blame."""
        if observed := self.experiments.error(self.subject, self.model, case.inputs):
            values = self.plain.all_tensors(self.model, case.inputs)
            shown = Shown(self.model, observed)
            self.findings.report(self.subject, self.experiments.error, shown, values, case)
        return bool(observed)

    def audit_with(self, subject: Subject, case: Case) -> None:
        """Under other settings, end to end."""
        wrong_answer = self.experiments.wrong_answer
        if observed := wrong_answer(subject, self.model, case.inputs):
            values = self.plain.all_tensors(self.model, case.inputs)
            self.findings.confirm(subject, wrong_answer, Shown(self.model, observed), values, case)

    def explain_crash(self, case: Case, ending: str) -> None:
        """Nodes run here only once they are known to lie before the one that crashes."""
        scope, crash = self.model.scope, self.experiments.crash
        if "crash" in self.findings.symptoms:
            return

        def shows(count: int) -> Observed | None:
            piece = scope.cut(scope.nodes[:count])
            return (
                crash(self.subject, piece, case.inputs)
                if runnable(scope, set(piece.nodes), case.inputs)
                else None
            )

        counts = range(1, len(scope.nodes) + 1)
        sound = bisect_left(counts, True, key=lambda count: bool(shows(count)))
        if sound == len(counts) or not (observed := shows(sound + 1)):
            shown = Shown(self.model, Observed("crash", text=ending))
            self.findings.save(self.subject, shown, case.inputs, Cure("kernel"), case)
            return
        values = self.plain.all_tensors(Piece(scope, scope.nodes[:sound], []), case.inputs)
        shown = Shown(scope.cut(scope.nodes[: sound + 1]), observed)
        if (alone := runnable(scope, {scope.nodes[sound]}, values)) and (
            observed := crash(self.subject, alone, alone.inputs_from(values))
        ):
            shown = Shown(alone, observed)
        self.findings.report(self.subject, crash, shown, values, case)

    def examine(self, piece: Piece, inputs: Values, answers: Values, case: Case) -> None:
        """`answers` are the runtime's, for a piece that it has run as it is."""
        survey = self.surveyor.end_to_end(piece, inputs)
        self.follow_up(survey.suspects, case)
        ours = {name: survey.values[name] for name in answers if name in survey.values}
        whole = Piece(piece.scope, piece.scope.leading_to(ours), list(ours))
        self.coverage.compared.update(self.coverage.places_in(piece.scope, whole.nodes))
        has_time = time.monotonic() < self.trace_until
        in_doubt = self.is_in_doubt(whole, inputs, ours, answers, has_time)
        is_complete = len(survey.sizes) == len(piece.nodes)
        bodies, traced = survey.bodies, dict[str, Value]()
        if in_doubt or has_time or not is_complete:
            traced, reached = self.trace(piece, inputs, survey, case)
            bodies = bodies if is_complete else reached
        self.examine_bodies(bodies, case)
        # If the trace gave these very bits, every step on the way to them has been judged.
        is_traced = answers.keys() <= traced.keys() and not differences(answers, traced, None)
        if in_doubt and not self.findings.found and (self.false_leads or not is_traced):
            self.judge_whole(whole, inputs, ours, answers, case)

    def is_in_doubt(
        self, whole: Piece, inputs: Values, ours: Values, answers: Values, has_time: bool
    ) -> bool:
        precision = precision_of(whole.scope, (), ours.values(), self.judge.on_device)
        if all(is_close(value, answers[name], precision) for name, value in ours.items()):
            return False
        if has_time or not self.judge.on_device:
            return True
        # A trace would compile the model again, so noise gets the first word.
        return bool(self.judge.dispute(whole, inputs, ours, answers) or self.judge.undecided)

    def examine_bodies(self, bodies: list[Suspect], case: Case) -> None:
        for body, values in bodies:
            if time.monotonic() < max(self.trace_until, self.surveyor.deadline):
                with suppress(KeyError):  # an input that is left out
                    self.examine(body, body.inputs_from(values), {}, case)

    def trace(
        self, piece: Piece, inputs: Values, first: Survey, case: Case
    ) -> tuple[Values, list[Suspect]]:
        """Returns the outputs that the traced runtime gave, and the bodies that were reached."""
        values, bodies = dict(inputs), list[Suspect]()
        parts = list(segments(piece, first.sizes))
        self.traces_in_parts |= piece.is_the_model and len(parts) > 1
        for number, part in enumerate(parts):
            seen: Values = {}
            if part.can_run_on(values) or part is piece:
                with suppress(Exception):
                    seen = self.tracer(part, values)(values)
            given = {name: values[name] for name in part.inputs if name in values}
            survey = self.surveyor.locally(part, given, seen, len(first.sizes) < len(piece.nodes))
            self.follow_up(survey.suspects, case)
            bodies += survey.bodies
            needed = {
                *piece.outputs,
                *(name for later in parts[number + 1 :] for name in later.taken),
            }
            values = {n: v for n, v in (values | survey.values).items() if n in needed}
        return values if seen else {}, bodies

    def tracer(self, piece: Piece, values: Values) -> Runner:
        if not piece.is_the_model:
            return self.subject.tracer(piece, values)
        self.trace_model = self.trace_model or self.subject.tracer(piece, values)
        return self.trace_model

    def follow_up(self, suspects: list[Suspect], case: Case) -> None:
        """After many false leads, a suspect of several nodes is tried without its neighbours."""
        for suspect in suspects:
            widens = self.false_leads < MOST_FALSE_LEADS or len(suspect.piece.nodes) == 1
            if not self.findings.follow_up(self.subject, suspect, case, widens):
                self.false_leads += 1
                self.judge.undecided.update(() if widens else suspect.piece.nodes)

    def judge_whole(
        self, piece: Piece, inputs: Values, ours: Values, answers: Values, case: Case
    ) -> None:
        """For a fault that tracing hides, or that only the session under test has."""
        # A trace in parts need not give the same bits, so its steps stand by themselves.
        traced = (node for node in piece.nodes if node.place in self.coverage.compared_locally)
        settled = set(traced) - self.judge.undecided if self.traces_in_parts else set()
        if not piece.nodes or not self.judge.dispute(piece, inputs, ours, answers):
            self.judge.undecided -= settled
            return
        suspect = Suspect(piece, self.plain.all_tensors(piece, inputs))
        for experiment in (self.experiments.wrong_answer, self.findings.repeats):
            if self.findings.pursue(self.subject, experiment, suspect, case):
                return
        if case.is_hard:  # the model's annotations may rightly rule such an input out
            self.judge.undecided.update(piece.nodes)
        elif observed := self.experiments.weigh(piece, inputs, answers):
            shown = Shown(piece, observed._replace(text=ONLY_AS_GIVEN))
            cure = no_cure(self.subject)
            self.findings.save(self.subject, shown, piece.inputs_from(inputs), cure, case)


def segments(piece: Piece, sizes: dict[PlacedNode, int]) -> Iterator[Piece]:
    """Runs of nodes that are small enough to trace."""
    scope, limit = piece.scope, min(SEGMENT_BYTES, available_memory() // 16)
    has_external_weights = any(tensor.external_data for tensor in scope.constants.values())
    if sum(sizes.values()) <= limit and not (piece.is_the_model and has_external_weights):
        yield piece
        return
    nodes: list[PlacedNode] = []
    size = 0
    for node in piece.nodes:
        if nodes and size + sizes.get(node, 0) > limit:
            yield scope.cut(nodes)
            nodes, size = [], 0
        nodes.append(node)
        size += sizes.get(node, 0)
    yield scope.cut(nodes)
