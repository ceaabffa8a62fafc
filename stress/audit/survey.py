"""Go through a graph node by node, and note where the runtime may be wrong."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stress.audit.coverage import Coverage
from stress.audit.noise import is_quantizer
from stress.audit.plain import Plain, arguments_of, signature, with_spent_tensors
from stress.audit.reference import SMALL_NODE, Reference
from stress.audit.rounding import Judge, is_close, precision_of, relative_error
from stress.graph.pieces import Piece, PlacedNode, Scope
from stress.tensors.differences import size_of
from stress.tensors.types import Value, Values

LEAST_LIMIT_S, LOOP_S = 0.02, 0.2


class OutOfTime(Exception):
    pass


class Suspect(NamedTuple):
    piece: Piece
    values: Values  # its inputs, and maybe those of the nodes around it


@dataclass
class Survey:
    values: Values  # what is left of the piece's tensors: its outputs at least, if all nodes ran
    suspects: list[Suspect] = field(default_factory=list)
    sizes: dict[PlacedNode, int] = field(default_factory=dict)  # with its weights, if it ran
    bodies: list[Suspect] = field(default_factory=list)  # each subgraph or function that ran
    refusal: tuple[PlacedNode, Values] | None = None  # the first node that the plain CPU rejects


class Surveyor:
    def __init__(
        self, plain: Plain, judge: Judge, reference: Reference, coverage: Coverage
    ) -> None:
        self.plain, self.judge, self.reference, self.coverage = plain, judge, reference, coverage
        self.kinds_seen: set[object] = set()
        self.deadline = 0.0  # for the reference, which is slow
        self.node_limit_s, self.give_up_at = 0.0, math.inf
        self.new_kinds_only = True

    def end_to_end(self, piece: Piece, inputs: Values) -> Survey:
        """The plain CPU's own answer, in little memory, with each kernel held to the reference."""
        survey, scope = Survey(dict(inputs)), piece.scope
        for node, spent in with_spent_tensors(piece):
            if results := self.step(scope, node, survey, asks_reference=True):
                survey.sizes[node] = size_of(results) + scope.constant_bytes(node.inputs)
                survey.values |= results
            for name in spent:
                survey.values.pop(name, None)
        return survey

    def locally(self, piece: Piece, inputs: Values, seen: Values, asks_reference: bool) -> Survey:
        """Every tensor that the runtime was `seen` to make replaces ours, so no error adds up."""
        survey, scope = Survey(dict(inputs)), piece.scope
        for node in piece.nodes:
            results = self.step(scope, node, survey, asks_reference) or {}
            survey.values |= results
            if compared := {name: value for name, value in results.items() if name in seen}:
                stretch = Piece(scope, stretch_to(piece, node, seen), list(compared))
                self.compare(stretch, survey, compared, seen)
            survey.values |= {name: seen[name] for name in node.outputs if name in seen}
        return survey

    def compare(self, stretch: Piece, survey: Survey, ours: Values, seen: Values) -> None:
        node, scope, inputs = stretch.nodes[-1], stretch.scope, stretch.inputs_from(survey.values)
        tensors = [*inputs.values(), *ours.values()]
        precision = precision_of(scope, stretch.nodes, tensors, self.judge.on_device)
        steps = int(is_quantizer(node))
        is_fine = all(is_close(value, seen[n], precision, steps) for n, value in ours.items())
        self.judge.undecided.difference_update(stretch.nodes)  # a shorter stretch may settle it
        if not is_fine and self.judge.dispute(stretch, inputs, ours, seen):
            survey.suspects.append(Suspect(scope.cut(stretch.nodes), survey.values))
        self.coverage.compared_locally.update(self.coverage.places_in(scope, stretch.nodes))
        self.coverage.note_error(node, max(relative_error(v, seen[n]) for n, v in ours.items()))

    def step(
        self, scope: Scope, node: PlacedNode, survey: Survey, asks_reference: bool
    ) -> Values | None:
        if time.monotonic() > self.give_up_at and not survey.suspects:
            raise OutOfTime
        if not all(name in survey.values or name in scope.constants for name in node.inputs):
            return None
        arguments = arguments_of(scope, node, survey.values)
        given = {name: value for name, value in arguments.items() if name not in scope.constants}
        with suppress(Exception):
            for body in bodies_run(self.plain, scope, node, given, arguments):
                survey.bodies.append(body)
        if self.plain.is_opaque(scope, node):
            return None
        try:
            results = self.plain.results(scope, node, arguments)
        except Exception:
            survey.refusal = survey.refusal or (node, arguments)
            return None
        if asks_reference and (theirs := self.ask_reference(scope, node, arguments, results)):
            alone = Piece(scope, [node], list(theirs))
            method = self.reference.correcting(self.plain, self.node_limit_s)
            if (on_cpu := self.judge.on_cpu()).dispute(alone, given, theirs, results, method):
                survey.suspects.append(Suspect(scope.cut([node]), given))
            if not on_cpu.undecided:
                self.coverage.against_reference.add(node.place)
            errors = (relative_error(value, results[name]) for name, value in theirs.items())
            self.coverage.note_error(node, max(errors))
        return results

    def ask_reference(
        self, scope: Scope, node: PlacedNode, arguments: Values, results: Values
    ) -> Values | None:
        """Operators and attributes that it has not seen come first."""
        kind, left_s = signature(node, arguments), self.deadline - time.monotonic()
        is_new = kind not in self.kinds_seen
        is_cheap = is_new and size_of(arguments) + size_of(results) < SMALL_NODE
        if not is_cheap and (left_s < LEAST_LIMIT_S or (self.new_kinds_only and not is_new)):
            return None
        limit_s = min(left_s, self.node_limit_s)
        if theirs := self.reference.opinion(scope, node, arguments, results, limit_s):
            self.kinds_seen.add(kind)
        return theirs


def bodies_run(
    plain: Plain, scope: Scope, node: PlacedNode, given: Values, arguments: Values
) -> Iterator[Suspect]:
    """With the inputs that they get; for a scan, those of its first round."""
    if not plain.inner_scopes(scope, node):
        return
    body = plain.body_run(scope, node, arguments)
    taken = [arguments.get(name) for name in node.proto.input]
    if node.op == "Loop":
        yield from loop_rounds(plain, body, given, taken)
        return
    if node.op == "Scan":
        first = len(taken) - node.attribute("num_scan_inputs")
        axes = node.attribute("scan_input_axes", [0] * len(taken))
        taken[first:] = (
            np.take(v, 0, a) for v, a in zip(map(np.asarray, taken[first:]), axes, strict=False)
        )
    elif node.op == "SequenceMap":
        taken = [value[0] if isinstance(value, list) else value for value in taken]
    own = dict(zip((info.name for info in body.graph.input), taken, strict=False))
    if body.nodes:
        yield Suspect(body.whole(), given | own)


def loop_rounds(plain: Plain, body: Scope, given: Values, taken: list[Value]) -> Iterator[Suspect]:
    """Rounds 1, 2, 4 and so on, and the last that a short time reaches."""
    trips, condition, *carried = taken
    names, piece = [info.name for info in body.graph.input], body.whole()
    deadline, number = time.monotonic() + LOOP_S, 0
    most = math.inf if trips is None else np.asarray(trips).item()
    goes_on = most > 0 and (condition is None or np.asarray(condition).all())
    while goes_on and body.nodes:
        own = [np.array(number, np.int64), np.array(True), *carried]
        inputs, number = given | dict(zip(names, own, strict=True)), number + 1
        if is_power_of_two := number.bit_count() == 1:
            yield Suspect(piece, inputs)
        if any(plain.is_opaque(body, node) for node in body.nodes):
            return
        results = plain.evaluate(piece, inputs)
        again, *carried = (results[name] for name in body.outputs[: 1 + len(carried)])
        goes_on = number < most and np.asarray(again).all() and time.monotonic() < deadline
        if not (goes_on or is_power_of_two):
            yield Suspect(piece, inputs)


def stretch_to(piece: Piece, last: PlacedNode, seen: Values) -> list[PlacedNode]:
    """The nodes that lead to this one from the tensors that were seen."""
    found, pending, producers = {last}, [last], piece.scope.producers
    while pending:
        for name in pending.pop().inputs:
            source = None if name in seen else producers.get(name)
            if source and source not in found and source in piece.members:
                found.add(source)
                pending.append(source)
    return sorted(found, key=piece.members.__getitem__)
