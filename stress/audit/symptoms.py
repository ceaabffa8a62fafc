"""Experiments on a piece as a model of its own. A finding stands only on one of these."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from stress.audit.plain import Plain
from stress.audit.reference import Reference
from stress.audit.rounding import Dispute, Judge, is_close, precision_of
from stress.audit.subject import Subject, content_of
from stress.graph.pieces import Piece, PlacedNode, Scope
from stress.runtime.ort import error_text
from stress.schema.audits import Symptom
from stress.schema.errors import InputError
from stress.system.memory import FILLS, new_memory_filled_with
from stress.tensors.differences import differences, names_with_nan
from stress.tensors.types import Values, copy_of

PLAIN = "each node alone on the CPU"
REFERENCE = "onnx.reference"
MOST_REFERENCE_NODES, REFERENCE_NODE_S = 32, 5.0
MOST_REPEATS, CRASH_S = 2000, 60.0


class Observed(NamedTuple):
    symptom: Symptom
    dispute: Dispute = Dispute([], {}, {}, {})  # `expected` is empty where nobody has an answer
    right: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    text: str = ""  # the error, or how the process ended


# From who is tested, a piece and its inputs, to what was seen.
Experiment = Callable[[Subject, Piece, Values], Observed | None]


class Experiments:
    def __init__(self, plain: Plain, judge: Judge, reference: Reference) -> None:
        self.plain, self.judge, self.reference = plain, judge, reference
        self.by_reference = reference.correcting(plain, REFERENCE_NODE_S)

    def wrong_answer(self, subject: Subject, piece: Piece, inputs: Values) -> Observed | None:
        try:
            actual = subject.open(piece, inputs)(inputs)
        except Exception:
            return None
        return self.weigh(piece, inputs, actual)

    def weigh(self, piece: Piece, inputs: Values, actual: Values) -> Observed | None:
        """The reference outranks the plain CPU, which shares the runtime's kernels."""
        if not (opinions := self.opinions(piece, inputs)):
            return None
        *_, expected = opinions.values()
        method = self.by_reference if len(opinions) > 1 else None
        if not (dispute := self.judge.dispute(piece, inputs, expected, actual, method)):
            return None
        right = [who for who, answer in opinions.items() if self.agree(piece, expected, answer)]
        wrong = [
            who for who in opinions if who not in right and self.agree(piece, actual, opinions[who])
        ]
        return Observed("wrong", dispute, tuple(right), tuple(wrong))

    def opinions(self, piece: Piece, inputs: Values) -> dict[str, Values]:
        if any(self.plain.is_opaque(piece.scope, node) for node in piece.nodes):
            return {}
        found = {}
        with suppress(Exception):
            found[PLAIN] = self.plain.evaluate(piece, inputs)
            if len(piece.nodes) <= MOST_REFERENCE_NODES:
                self.reference.has_answered.clear()
                answer = self.plain.evaluate(piece, inputs, self.by_reference)
                if asked := len(self.reference.has_answered.intersection(piece.nodes)):
                    found[REFERENCE + " (in part)" * (asked < len(piece.nodes))] = answer
        return found

    def agree(self, piece: Piece, one: Values, other: Values) -> bool:
        if not differences(one, other, None):
            return True
        precision = precision_of(piece.scope, piece.nodes, one.values(), self.judge.on_device)
        return names_with_nan(one) == names_with_nan(other) and all(
            is_close(value, other[name], precision) for name, value in one.items()
        )

    def error(self, subject: Subject, piece: Piece, inputs: Values) -> Observed | None:
        """The runtime fails on a piece that somebody else can run."""
        if (text := error_of(subject, piece, inputs)) is None:
            return None
        opinions: dict[str, Values] = {}
        with suppress(Exception):
            unoptimized = subject.with_plan(optimization="none")
            opinions["the runtime unoptimized"] = unoptimized.open(piece, inputs)(inputs)
        if not opinions and not subject.settings.on_device:  # a device may lack operators
            opinions = self.answer_despite_refusals(piece, inputs)
        if not opinions:
            return None
        expected = next(iter(opinions.values()))
        opinions |= self.opinions(piece, inputs)
        right = tuple(
            who for who, answer in opinions.items() if self.agree(piece, expected, answer)
        )
        return Observed("error", Dispute([], expected, {}, {}), right, text=text)

    def answer_despite_refusals(self, piece: Piece, inputs: Values) -> dict[str, Values]:
        """The reference stands in for each kernel that refuses inputs which are valid."""
        stood_in = []

        def by_either(scope: Scope, node: PlacedNode, arguments: Values) -> Values:
            try:
                return self.plain.alone(scope, node, arguments)
            except Exception:
                stood_in.append(node)
                return self.reference.valid_results(scope, node, arguments, REFERENCE_NODE_S)

        with suppress(Exception):
            answer = self.plain.evaluate(piece, inputs, by_either)
            return {REFERENCE: answer} if stood_in and not names_with_nan(answer) else {}
        return {}

    def crash(self, subject: Subject, piece: Piece, inputs: Values) -> Observed | None:
        if not (crash := subject.apart(content_of(piece, inputs), [inputs], CRASH_S).crash):
            return None
        with suppress(Exception):  # the plain CPU might crash too
            expected = self.reference.evaluate(piece, inputs, REFERENCE_NODE_S)
            return Observed("crash", Dispute([], expected, {}, {}), (REFERENCE,), text=crash)
        return Observed("crash", text=crash)

    def unset_memory(self, subject: Subject, piece: Piece, inputs: Values) -> Observed | None:
        """The result follows what lay in memory, time after time."""
        answers = []
        try:
            run = subject.with_settings(reuses_memory=False).open(piece, inputs)
            run(inputs)  # a session's first call is a question of its own
            for fill in FILLS * 2:
                with new_memory_filled_with(fill):
                    answers.append(run(inputs))
        except Exception:
            return None
        one, other, *again = answers
        if differences(one, again[0], None) or differences(other, again[1], None):
            return None
        return self.unsteady("unset", piece, inputs, one, other, subject)

    def varies(
        self,
        seconds: float,
        others: Sequence[Values],
        subject: Subject,
        piece: Piece,
        inputs: Values,
    ) -> Observed | None:
        """One input gives two results, in a fresh session that also runs the `others`."""
        between = [piece.inputs_from(other) for other in others if piece.can_run_on(other)]
        with suppress(Exception):
            run = subject.open(piece, inputs)
            first, deadline = copy_of(run(inputs)), time.monotonic() + seconds
            for number, other in zip(range(MOST_REPEATS), itertools.cycle([None, *between])):
                if other:
                    run(other)
                if found := self.unsteady("varies", piece, inputs, first, run(inputs), subject):
                    return found
                if number > len(between) and time.monotonic() > deadline:
                    break
        return None

    def unsteady(
        self,
        symptom: Symptom,
        piece: Piece,
        inputs: Values,
        one: Values,
        other: Values,
        subject: Subject,
    ) -> Observed | None:
        if not (found := differences(one, other, subject.model.run_tolerance)):
            return None
        if wrong := self.weigh(piece, inputs, other) or self.weigh(piece, inputs, one):
            return wrong._replace(symptom=symptom, wrong=())
        return Observed(symptom, Dispute(found, one, other, {}))


def error_of(subject: Subject, piece: Piece, inputs: Values) -> str | None:
    """Only an error that comes twice."""
    text = None
    for _ in range(2):
        try:
            subject.open(piece, inputs)(inputs)
        except InputError:  # a device took none of these nodes
            return None
        except Exception as error:
            text = error_text(error)
        else:
            return None
    return text
