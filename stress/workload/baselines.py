"""Take each step's baseline, alone, and learn how far the model repeats itself."""

import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np

from stress.runtime.ort import error_text
from stress.runtime.session import Session
from stress.schema.facts import Difference, Phase
from stress.system.cpus import running_on
from stress.system.status import WorkerStatus
from stress.tensors.differences import same_bits
from stress.tensors.types import Value, Values, copy_of
from stress.workload.checker import Checker, Fault
from stress.workload.episodes import Episode, Step, Workload
from stress.workload.failures import CallId, FailureLog
from stress.workload.sequence import shuffles

ROUNDS = 3
RANDOM_ROUNDS = 24  # an output that is rarely random must get the chance to vary
BUDGET_S = 3.0
TRIES = 3
CPU_BOUND_SHARE = 0.8


class Result(NamedTuple):
    call: CallId
    outputs: Values
    seconds: float
    damage: list[Difference]  # to its inputs


class ThrowawayFaults(NamedTuple):
    """Of the throwaway session's calls, which are the process's first."""

    errors: list[tuple[CallId, str]]  # for inputs that then ran
    results: list[tuple[CallId, Values]]  # each to be held to its step's baseline


class NoBaseline(Exception):
    """A sample that the CPU accepted fails every time here."""


class BaselineTaker:
    def __init__(
        self,
        session: Session,
        workload: Workload,
        log: FailureLog,
        status: WorkerStatus,
    ) -> None:
        self.session, self.workload, self.log, self.status = session, workload, log, status
        self.results: dict[Step, list[Result]] = {step: [] for step in workload.steps}
        self.calls = self.last_sample = 0
        self.is_cpu_bound, self.budget_s = False, BUDGET_S
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()

    def take(
        self, cpus: tuple[int, ...], checks_outputs: bool, doubt: Callable[[str, str], None]
    ) -> Checker:
        with running_on(cpus[:1]):
            for episode in self.workload.episodes:
                self.run_first(episode)
            if checks_outputs:
                self.repeat()
        if checks_outputs:
            self.visit(cpus[1:])
        excused = set(filter(self.varies, self.workload.random_outputs))
        checker = Checker(self.workload, excused, doubt)
        with running_on(cpus[:1]):
            chosen = {step: self.consensus(step, checker) for step in self.results}
        own_faults = {step: checker.set_baseline(step, chosen[step].outputs) for step in chosen}
        for step, baseline in chosen.items():
            self.record(baseline, own_faults[step], checker)
            for result in self.results[step]:
                if result.damage:
                    self.record(
                        result, [Fault("mismatch", result.damage, step.baseline, True)], checker
                    )
                elif result.outputs is not baseline.outputs:
                    self.record(result, checker.faults(step, result.outputs), checker)
        return checker

    def repeat(self) -> None:
        """Each round has another order, so that no baseline owes anything to the call before."""
        deadline, episodes = time.monotonic() + self.budget_s, self.workload.episodes
        rng = np.random.default_rng(self.workload.source.key)
        order = [*reversed(range(len(episodes) - 1)), len(episodes) - 1]
        for turn in range(1, RANDOM_ROUNDS):
            all_varied = all(map(self.varies, self.workload.random_outputs))
            if turn >= ROUNDS and (all_varied or time.monotonic() > deadline):
                return
            for position, number in enumerate(order):
                if time.monotonic() < deadline or (turn, position) == (1, 0):
                    self.run(episodes[number], deadline)
            order = shuffles(len(episodes), len(episodes), order[-1], rng)[: len(episodes)]

    def consensus(self, step: Step, checker: Checker) -> Result:
        """The first result or, after a dispute, what the step gives when it follows itself."""
        results = self.results[step]
        if not all(checker.agree(results[0].outputs, later.outputs) for later in results[1:]):
            for _ in range(3):
                self.attempt(step)
            if checker.agree(results[-2].outputs, results[-1].outputs):
                return results[-1]
        return results[0]

    def take_throwaways(self, calls: ThrowawayFaults, checker: Checker) -> None:
        """A fault that every session has was counted in this one, and is not counted again."""
        for call, text in calls.errors if not self.errors else ():
            self.errors[self.log.error(call, text)] += 1
        if not self.failures["mismatch"]:
            for call, outputs in calls.results:
                if wrong := checker.mismatches(call.step, outputs):
                    self.log.note(in_throwaway=True)
                    faults = [Fault("mismatch", wrong, call.step.baseline)]
                    self.record(Result(call, outputs, 0.0, []), faults, checker)

    def visit(self, cpus: tuple[int, ...]) -> None:
        """One episode on each other CPU, so that even a run of one inference has seen them all."""
        deadline = time.monotonic() + self.budget_s
        for cpu, episode in zip(cpus, cycle(self.workload.episodes)):
            if time.monotonic() > deadline:
                return
            with running_on([cpu]):
                self.run(episode, deadline)

    def run_first(self, episode: Episode) -> None:
        self.run_step(*episode.steps)

    def run(self, episode: Episode, deadline: float) -> None:
        """Its first step runs whatever the time."""
        for step in episode.steps:
            self.run_step(step)
            if time.monotonic() > deadline:
                return

    def run_step(self, step: Step) -> None:
        returned = any(self.attempt(step) for _ in range(TRIES))
        if not returned and not self.results[step]:
            raise NoBaseline

    def on_error(self, call: CallId, text: str) -> None:
        self.errors[self.log.error(call, text)] += 1

    def attempt(self, step: Step) -> bool:
        results = self.results[step]
        self.calls, self.last_sample = self.calls + 1, step.sample
        call = CallId(Phase.BASELINE, self.calls, 0, step, opens_session=self.calls == 1)
        session, inputs = self.session.part(step.part), step.whole_feed()
        started, cpu_started = time.perf_counter(), time.thread_time()
        try:
            with self.status.showing(Phase.BASELINE, self.calls, step.sample):
                returned = session.run(inputs)
        except Exception as error:
            self.on_error(call, error_text(error))
            return False
        seconds = time.perf_counter() - started
        self.is_cpu_bound |= time.thread_time() - cpu_started > CPU_BOUND_SHARE * seconds
        if results and same_bits(list(results[0].outputs.values()), list(returned.values())):
            outputs = results[0].outputs  # equal results share one copy
        else:
            outputs = copy_of(returned)
        session.spoil(returned.values())
        results.append(Result(call, outputs, seconds, step.repair_inputs()))
        return True

    def varies(self, output: str) -> bool:
        """Whether an output differs in repeat after repeat. A single odd result is a fault."""
        runs = [[result.outputs.get(output) for result in each] for each in self.results.values()]
        odd, repeats = sum(map(odd_ones_out, runs)), sum(len(values) - 1 for values in runs)
        # A slow model may have had time for only one repeat.
        return odd >= 2 or odd == repeats == 1

    def record(self, result: Result, faults: list[Fault], checker: Checker) -> None:
        if faults:
            self.failures.update(fault.kind for fault in faults)
            if self.log.wrong(result.call, faults, result.outputs):
                self.log.note(holds_sample=checker.held_sample(result.call.step, result.outputs))

    def solo_times_ms(self) -> list[float]:
        """Each step's fastest call."""
        return [1000 * min(result.seconds for result in each) for each in self.results.values()]


def odd_ones_out(values: list[Value]) -> int:
    """How many values differ from the first; but one, if only the first differs from the rest."""
    first, *later = values
    differing = sum(not same_bits(first, value) for value in later)
    later_agree = all(same_bits(later[0], value) for value in later)
    return min(differing, 1) if later_agree else differing
