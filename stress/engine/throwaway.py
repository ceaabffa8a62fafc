"""Try samples on a throwaway session, so that the one under test starts fresh."""

import time
from contextlib import suppress

import numpy as np

from stress.runtime.ort import error_text
from stress.runtime.session import Session
from stress.runtime.values import can_bind
from stress.samples.choose import Rejected, Sample
from stress.schema.facts import Origin, Phase
from stress.system.status import WorkerStatus
from stress.tensors.differences import same_bits
from stress.tensors.poison import poison_for
from stress.tensors.types import Values, copy_of, shapes_of
from stress.workload.baselines import ThrowawayFaults
from stress.workload.buffers import OutputBuffer
from stress.workload.episodes import Step
from stress.workload.failures import CallId

TRIES, FIRST_TRIES, FIRST_TRIES_S = 2, 32, 1.0
KEPT_CALLS, RECHECK_S, RECHECK_STEPS_S = 8, 3.0, 0.1


class Tryout:
    """Runs candidates, and keeps what the process's first calls gave: they can be wrong too."""

    def __init__(self, session: Session, status: WorkerStatus, limit_s: float) -> None:
        self.session, self.status, self.limit_s = session, status, limit_s
        self.calls = 0
        self.first_rejected: Values | None = None
        self.errors: list[tuple[CallId, str]] = []
        self.first_results: list[tuple[CallId, Origin, Values]] = []

    def run(self, origin: Origin, step: Step) -> Values:
        """A candidate is invalid only if it fails again and again, or runs far too long."""
        errors: list[tuple[CallId, str]] = []
        session, inputs = self.session.part(step.part), step.inputs
        tries, started = TRIES if self.calls else FIRST_TRIES, time.monotonic()
        with (
            self.status.showing(Phase.CHOOSING_SAMPLES),
            session.limited_to(self.limit_s) as expired,
        ):
            while len(errors) < TRIES or (
                len(errors) < tries and time.monotonic() < started + FIRST_TRIES_S
            ):
                self.calls += 1
                call = CallId(Phase.CHOOSING_SAMPLES, self.calls, 0, step)
                try:
                    # The runtime's own outputs would keep all of this session's memory alive.
                    outputs = copy_of(session.run(copy_of(inputs)))
                except Exception as error:
                    errors.append((call, error_text(error)))
                    continue
                self.errors += errors
                if len(self.first_results) < KEPT_CALLS:
                    self.first_results.append((call, origin, outputs))
                return outputs
        if expired.is_set():
            raise Rejected(f"one inference took over {self.limit_s:g} s, half of --timeout.")
        if not self.errors and not self.first_results and self.first_rejected is None:
            self.first_rejected = inputs
        raise Rejected(errors[-1][1].rstrip(".") + ".")

    def faults(self, anchors: dict[Origin, tuple[Step, Values]], alike: bool) -> ThrowawayFaults:
        """If the sessions are `alike`, the baselines judge. Otherwise a second call does."""
        results, deadline = [], time.monotonic() + (RECHECK_S if anchors else RECHECK_STEPS_S)
        numbers = {origin: call.number for call, origin, _ in reversed(self.first_results)}
        for origin, (step, outputs) in anchors.items() if alike else ():
            results.append(
                (CallId(Phase.CHOOSING_SAMPLES, numbers.get(origin, 0), 0, step), outputs)
            )
        for call, origin, outputs in list(self.first_results):
            if not (alike and origin in anchors) and time.monotonic() < deadline:
                with suppress(Rejected):
                    call.step.baseline = self.run(origin, call.step)
                    results.append((call, outputs))
        return ThrowawayFaults(self.errors, results)


def writes_in_place(session: Session, samples: list[Sample]) -> bool:
    """Whether outputs can go to preallocated buffers: their shapes follow from the inputs'."""
    layouts: dict[object, object] = {}
    for _, inputs, outputs in samples:
        if not all(map(can_bind, (*inputs.values(), *outputs.values()))):
            return False
        given, got = (shapes_of(values) for values in (inputs, outputs))
        if layouts.setdefault(given, got) != got:
            return False
    poison = {name: poison_for(np.asarray(value)) for name, value in samples[-1].outputs.items()}
    # Guarded, so that an operator that writes past its output is found later and crashes nothing.
    buffer = OutputBuffer(samples[-1].outputs)
    buffer.poisoner(samples[-1].outputs)()
    buffers = buffer.views
    try:
        session.bound(inputs := copy_of(samples[-1].inputs), buffers)()
    except Exception:
        return False
    # The runtime leaves a bound output untouched when it is also an input.
    return not any(array.size and same_bits(array, buffers[name]) for name, array in poison.items())
