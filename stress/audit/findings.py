"""From a suspect to a failure: confirm it, shrink it, find its cure and save its evidence."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stress.audit.cures import Cure, find_cure, no_cure
from stress.audit.evidence import sketches, write_evidence
from stress.audit.plain import arguments_of
from stress.audit.shrinking import LARGEST_WEIGHTS, Shown, shrink, widenings
from stress.audit.subject import Subject
from stress.audit.survey import Surveyor, Suspect, bodies_run
from stress.audit.symptoms import REFERENCE, Experiment, Experiments, Observed, error_of
from stress.graph.pieces import Piece
from stress.schema.audits import Diagnosis, Symptom
from stress.schema.facts import Failure, FailureKind, Phase
from stress.schema.units import timestamp
from stress.tensors.differences import tensors_in
from stress.tensors.types import Values

MOST_FINDINGS = 3
SHRINK_S, REPEATS_S = 25.0, 0.5
STEADY_RUNS = 3
SEEN_ONCE = "A fresh session gave it, and it did not come again."
# Saves the model's inputs, and returns the bundle's name and folder.
NewBundle = Callable[[FailureKind, Values], tuple[str, Path] | None]
WithValues = tuple[Shown, Values]


class Case(NamedTuple):
    """One input of the whole model."""

    label: str
    inputs: Values
    sample: int | None = None
    answers: Values | None = None  # the runtime's first, if it has given them
    is_hard: bool = False
    is_required: bool = False  # in a quick audit, whatever the budget
    step: str = ""  # where in an episode it stands


class Findings:
    def __init__(
        self,
        experiments: Experiments,
        surveyor: Surveyor,
        new_bundle: NewBundle,
        send: Callable[[Failure], None],
    ) -> None:
        self.experiments, self.surveyor = experiments, surveyor
        self.new_bundle, self.send = new_bundle, send
        self.repeats: Experiment = partial(experiments.varies, REPEATS_S, ())
        self.found: set[frozenset[str]] = set()  # the operators of each
        self.symptoms: set[Symptom] = set()

    @property
    def is_full(self) -> bool:
        return len(self.found) >= MOST_FINDINGS

    def is_known(self, piece: Piece) -> bool:
        """One fault shows in every layer that has the same operators."""
        operators = {node.op for node in piece.nodes}
        return self.is_full or any(known <= operators for known in self.found)

    def follow_up(self, subject: Subject, suspect: Suspect, case: Case, widens: bool) -> bool:
        """A tensor inside an optimized graph may rightly differ, so the piece itself must fail."""
        if self.is_known(suspect.piece):
            return True
        experiments, (piece, values) = self.experiments, suspect
        if self.pursue(subject, experiments.unset_memory, suspect, case):
            return True
        is_opaque = partial(experiments.plain.is_opaque, piece.scope)
        return any(
            self.pursue(subject, experiments.wrong_answer, Suspect(wider, values), case)
            for wider in (widenings(piece, values, is_opaque) if widens else [piece])
        )

    def pursue(
        self, subject: Subject, experiment: Experiment, suspect: Suspect, case: Case
    ) -> bool:
        piece, values = suspect
        if not (observed := experiment(subject, piece, piece.inputs_from(values))):
            return False
        self.confirm(subject, experiment, Shown(piece, observed), values, case)
        return True

    def confirm(
        self, subject: Subject, experiment: Experiment, shown: Shown, values: Values, case: Case
    ) -> None:
        """A wrong answer that comes and goes needs another experiment to be shrunk with."""
        (piece, observed), inputs = shown, shown.piece.inputs_from(values)
        again = (experiment(subject, piece, inputs) for _ in range(STEADY_RUNS - 1))
        if observed.symptom != "wrong" or all(again):
            self.report(subject, experiment, shown, values, case)
        elif varying := self.repeats(subject, piece, inputs):
            self.report(subject, self.repeats, Shown(piece, varying), values, case)
        elif not (case.is_hard and is_unspecified(shown, values)):
            shown = Shown(piece, observed._replace(text=SEEN_ONCE))
            self.save(subject, shown, inputs, Cure("nondeterministic"), case)

    def report(
        self, subject: Subject, experiment: Experiment, shown: Shown, values: Values, case: Case
    ) -> None:
        """The fault is confirmed, so nothing that goes wrong in explaining it may lose it."""

        def is_news() -> bool:
            return not (
                self.is_known(least.piece) or (case.is_hard and is_unspecified(least, inner))
            )

        least, inner, cure = shown, values, no_cure(subject)
        with suppress(Exception):
            least, inner = self.smallest(subject, experiment, shown, values)
            if is_news():
                least, inner, cure = self.cured(
                    subject, experiment, (shown, values), (least, inner)
                )
        if is_news():
            self.save(subject, least, least.piece.inputs_from(inner), cure, case)

    def cured(
        self, subject: Subject, experiment: Experiment, whole: WithValues, smallest: WithValues
    ) -> tuple[Shown, Values, Cure]:
        (shown, values), (least, inner) = whole, smallest

        def cures(piece: Piece, values: Values, other: Subject) -> bool:
            inputs = piece.inputs_from(values)
            is_shown = shown.observed.symptom != "error" and experiment(other, piece, inputs)
            return not (is_shown or error_of(other, piece, inputs))

        def with_the_same_cure(subject: Subject, piece: Piece, inputs: Values) -> Observed | None:
            observed = experiment(subject, piece, inputs)
            return (
                observed if observed and cure.cured and cures(piece, inputs, cure.cured) else None
            )

        symptom, cures_it_all = shown.observed.symptom, partial(cures, shown.piece, values)
        cure = find_cure(subject, symptom, partial(cures, least.piece, inner))
        # Shrinking can slip from one fault to another, whose cure would not help this model.
        has_slipped = cure.cured and not cures_it_all(cure.cured)
        if has_slipped and (better := find_cure(subject, symptom, cures_it_all)).cured:
            cure = better
            least, inner = self.smallest(subject, with_the_same_cure, shown, values)
        return least, inner, cure

    def smallest(
        self, subject: Subject, experiment: Experiment, shown: Shown, values: Values
    ) -> WithValues:
        """It goes on into a subgraph or function, if that shows the fault too."""

        def test(piece: Piece) -> Observed | None:
            return experiment(subject, piece, piece.inputs_from(values))

        if shown.piece.is_the_model and (observed := test(piece := shown.piece.scope.whole())):
            shown = Shown(piece, observed)
        shown = shrink(shown, values, test, SHRINK_S)
        (node, *others), scope = shown.piece.nodes, shown.piece.scope
        if others or shown.observed.symptom == "crash":
            return shown, values
        with suppress(Exception):
            arguments = arguments_of(scope, node, values)
            given = shown.piece.inputs_from(values)
            for body, inputs in bodies_run(self.experiments.plain, scope, node, given, arguments):
                if observed := experiment(subject, body, body.inputs_from(inputs)):
                    inner = self.experiments.plain.all_tensors(body, inputs)
                    return self.smallest(subject, experiment, Shown(body, observed), inner)
        return shown, values

    def save(self, subject: Subject, shown: Shown, inputs: Values, cure: Cure, case: Case) -> None:
        piece, observed = shown
        self.found.add(frozenset(node.op for node in piece.nodes))
        self.symptoms.add(observed.symptom)
        kind = kind_of(observed)
        weight_bytes = piece.scope.constant_bytes(piece.taken)
        bundle, listing = self.new_bundle(kind, case.inputs), ""
        if bundle and weight_bytes <= LARGEST_WEIGHTS:
            with suppress(Exception):  # a full disk costs the evidence, not the finding
                listing = write_evidence(bundle[1], subject, shown, inputs)
        diagnosis = Diagnosis(
            observed.symptom,
            cure.cause,
            case.label,
            sketches(piece),
            tuple(dict.fromkeys(node.op for node in piece.nodes)),
            len(piece.nodes),
            self.surveyor.coverage.position(piece.nodes[-1]),
            observed.right,
            observed.wrong,
            cure.flags,
            cure.optimizer,
            bool(listing),
            weight_bytes,
            listing,
        )
        self.send(
            Failure(
                kind,
                Phase.AUDIT.label,
                0,
                0,
                case.sample,
                timestamp("milliseconds"),
                text=observed.text,
                differences=tuple(observed.dispute.differences),
                bundle=bundle and bundle[0],
                diagnosis=diagnosis,
            )
        )


def is_unspecified(shown: Shown, values: Values) -> bool:
    """What comes of an empty tensor is often left open, so the CPU's choice binds nobody."""
    has_empty = any(not array.size for array in tensors_in(shown.piece.inputs_from(values)))
    is_about_values = shown.observed.symptom not in ("error", "crash")
    return has_empty and is_about_values and REFERENCE not in shown.observed.right


def kind_of(observed: Observed) -> FailureKind:
    if observed.symptom in ("error", "crash"):
        return "error" if observed.symptom == "error" else "crash"
    return "incorrect" if observed.right else "mismatch"
