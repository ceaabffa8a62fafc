"""Take each sample's baseline, alone, and learn how far the model repeats itself."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stress.beacons import Beacon, Phase
from stress.engine.checker import Checker, Fault, without
from stress.engine.cpus import running_on
from stress.engine.failures import FailureLog, Place
from stress.engine.prepare import Prepared, nonfinite_names
from stress.runtime.ort import error_text
from stress.runtime.session import Session
from stress.tensors.compare import differences, same_bits, size_of, tensors_in
from stress.tensors.poison import TELLING_BYTES, left_over_from
from stress.tensors.types import Values, copied

ROUNDS = 3
RANDOM_ROUNDS = 24  # a coin must get the chance to land the other way
BUDGET_S = 3.0
TRIES = 3


class Result(NamedTuple):
    place: Place
    outputs: Values
    seconds: float


class NoBaseline(Exception):
    """A sample that the CPU accepted fails every time here."""


class BaselineTaker:
    def __init__(
        self, session: Session, prepared: Prepared, log: FailureLog, beacon: Beacon, on_device: bool
    ) -> None:
        self.session, self.prepared, self.log, self.beacon = session, prepared, log, beacon
        self.model, self.on_device = prepared.source.model, on_device
        self.results: list[list[Result]] = [[] for _ in prepared.samples]
        self.calls = self.last_sample = 0
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()

    def take(self, cpus: tuple[int, ...], compare: bool) -> Checker:
        with running_on(cpus[:1]):
            for sample in range(len(self.results)):
                self.call(sample)
            if compare:
                self.repeat()
        excused = {name for name in self.prepared.random_outputs if self.varies(name)}
        chosen = [self.consensus(results, excused) for results in self.results]
        checker = Checker(self.model, self.prepared, [r.outputs for r in chosen], excused)
        if compare:
            self.visit(cpus[1:])
            for sample, baseline in enumerate(chosen):
                self.record(baseline, checker.baseline_faults[sample], checker)
                for result in self.results[sample]:
                    if result.outputs is not baseline.outputs:
                        self.record(result, checker.judge(sample, result.outputs), checker)
        return checker

    def repeat(self) -> None:
        deadline = time.monotonic() + BUDGET_S
        for turn in range(1, RANDOM_ROUNDS):
            steady = [name for name in self.prepared.random_outputs if not self.varies(name)]
            if turn >= ROUNDS and (not steady or time.monotonic() > deadline):
                return
            for sample, results in enumerate(self.results):
                disputed = results[-1].outputs is not results[0].outputs
                if time.monotonic() < deadline or disputed or (sample, turn) == (0, 1):
                    self.call(sample)

    def visit(self, cpus: tuple[int, ...]) -> None:
        """One call on each other CPU, so that even a run of one inference has seen them all."""
        deadline = time.monotonic() + BUDGET_S
        for turn, cpu in enumerate(cpus):
            if time.monotonic() > deadline:
                return
            with running_on([cpu]):
                self.call(turn % len(self.results))

    def call(self, sample: int) -> None:
        inputs, results = self.prepared.samples[sample], self.results[sample]
        for _ in range(TRIES):
            self.calls, self.last_sample = self.calls + 1, sample
            place = Place(Phase.BASELINE, self.calls, 0, sample, opens_session=self.calls == 1)
            phase = Phase.FIRST_INFERENCE if self.on_device and not results else Phase.BASELINE
            started = time.perf_counter()
            try:
                with self.beacon.showing(phase, self.calls, sample):
                    returned = self.session.run(inputs)
            except Exception as error:
                self.errors[self.log.error(place, error_text(error), inputs)] += 1
                continue
            seconds = time.perf_counter() - started
            if results and same_bits(list(results[0].outputs.values()), list(returned.values())):
                outputs = results[0].outputs
            else:
                outputs = {name: copied(value) for name, value in returned.items()}
            self.session.spoil(returned.values())
            results.append(Result(place, outputs, seconds))
            return
        if not results:
            raise NoBaseline

    def varies(self, name: str) -> bool:
        """Whether an output differs in repeat after repeat. A single odd one out is a fault."""
        odd = repeats = 0
        for first, *later in self.results:
            repeats += len(later)
            wrong = sum(not same_bits(first.outputs[name], r.outputs[name]) for r in later)
            agree = len(later) > 1 and all(
                same_bits(later[0].outputs[name], r.outputs[name]) for r in later
            )
            odd += min(wrong, 1) if agree else wrong
        return odd >= 2 or odd == repeats == 1

    def consensus(self, results: list[Result], excused: set[str]) -> Result:
        """The first output, unless the next two agree that it was wrong."""

        def agree(one: Result, other: Result) -> bool:
            wanted = without(one.outputs, excused)
            return not differences(wanted, other.outputs, self.model.run_tolerance)

        outvoted = len(results) > 2 and agree(*results[1:3]) and not agree(*results[:2])
        return results[1] if outvoted else results[0]

    def record(self, result: Result, faults: list[Fault], checker: Checker) -> None:
        if faults:
            self.failures.update(fault.kind for fault in faults)
            inputs = self.prepared.samples[result.place.sample]
            if self.log.wrong(result.place, faults, inputs, result.outputs):
                self.log.note(
                    holds_sample=held_sample(checker, result.place.sample, result.outputs)
                )

    def solo_ms(self) -> float:
        return 1000 * float(np.median([min(r.seconds for r in each) for each in self.results]))


def held_sample(checker: Checker, sample: int, actual: Values) -> int | None:
    """The other sample whose baseline the wrong values come from, if there is one."""
    expected = checker.baselines[sample]
    for other, baseline in enumerate(checker.baselines):
        if other != sample and left_over_from(baseline, expected, actual, TELLING_BYTES):
            return other
    return None


def weaknesses(checker: Checker) -> Iterator[tuple[str, str]]:
    """Why agreeing with these baselines proves little, and what would help."""
    first, *others = map(checker.compared, checker.baselines)
    real_inputs = "Give realistic inputs with --input or --range."
    if first and not any(map(size_of, (first, *others))):
        yield "its outputs are empty", real_inputs
    elif first and others and not any(differences(first, other, None) for other in others):
        yield "its outputs are the same for every sample", real_inputs
    elif first and others and not any(differences(first, o, checker.tolerance) for o in others):
        yield "one sample's outputs would pass for another's", "Lower --atol or --rtol."
    elif (
        first
        and not others
        and all(a.size > 1 and (a == a.flat[0]).all() for a in tensors_in(first))
    ):
        yield "its outputs hold one constant value", real_inputs
    if names := set().union(*map(nonfinite_names, checker.baselines)):
        yield f"its baseline holds NaN or infinity in {', '.join(sorted(names))}", real_inputs
    if any(checker.excused & reference.keys() for reference in checker.prepared.references):
        yield (
            "its random outputs were not compared with their reference",
            "Turn the randomness off.",
        )
