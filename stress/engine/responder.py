"""What a worker does when one of its calls goes wrong."""

from time import perf_counter_ns as now

from stress.engine.meter import Meter
from stress.engine.model import Model
from stress.engine.triage import first_look
from stress.schema.facts import Difference, FailureKind
from stress.tensors.types import Values
from stress.workload.call import Call
from stress.workload.checker import Checker, Fault, nonfinite_faults
from stress.workload.episodes import Step
from stress.workload.failures import CallId

GIVE_UP_AFTER = 1000  # errors in a row


class Responder:
    def __init__(self, model: Model, checker: Checker, meter: Meter) -> None:
        self.model, self.checker, self.meter = model, checker, meter
        self.checks_outputs = model.context.plan.checks_outputs
        self.errors_in_a_row = self.last_error = 0
        self.gave_up = False
        self.has_news = False  # a model's first failure is reported at once, in case of a crash
        # The time taken since the worker last asked, and the part of that which may keep recurring.
        self.triage_ns = self.opinions_ns = 0

    def faults_in(self, call: Call) -> list[Fault]:
        """For a call whose outputs, or the bytes around them, are not its baseline's."""
        step, actual = call.step, call.outputs()
        if self.checks_outputs:
            faults = self.checker.faults(step, actual)
        else:
            faults = [] if step.baseline_is_faulty else nonfinite_faults(step, actual, set(actual))
        # With a tolerance, most calls come here. Damage stays, and is looked for now and then.
        is_exact = self.checks_outputs and not (self.checker.tolerance or self.checker.excused)
        return (overwrites(step, call.repair()) if faults or is_exact else []) or faults

    def report(self, call: CallId, faults: list[Fault], actual: Values) -> None:
        started = now()
        self.model.sessions.require_same_weights()
        self.meter.failures.update(fault.kind for fault in faults)
        self.halt_if_asked({fault.kind for fault in faults})
        if self.model.failures.wrong(call, faults, actual):
            self.has_news = True
            first_look(self.model, call, actual)
            self.triage_ns += now() - started

    def second_opinion(self, call: CallId) -> Values | None:
        started = now()
        self.model.sessions.open_plain(call)
        opened, outputs = now(), self.model.sessions.second_opinion(call)
        self.opinions_ns += now() - opened
        self.triage_ns += now() - started
        return outputs

    def follows_an_error(self, call: CallId) -> bool:
        return self.errors_in_a_row > 0 and call.number == self.last_error + 1

    def on_error(self, call: CallId, text: str) -> None:
        self.errors_in_a_row = self.errors_in_a_row + 1 if self.follows_an_error(call) else 1
        self.last_error = call.number
        self.gave_up |= self.errors_in_a_row >= GIVE_UP_AFTER
        self.count_error(call, text)

    def on_invalid(self, call: CallId, kind: FailureKind, text: str) -> None:
        self.meter.invalid[kind] += 1
        self.model.failures.invalid(call, kind, text)

    def on_failed_reload(self, call: CallId, text: str) -> None:
        self.gave_up = True
        self.count_error(call, f"cannot reload: {text}")

    def count_error(self, call: CallId, text: str) -> None:
        self.has_news |= not self.model.failures.messages
        self.meter.errors[self.model.failures.error(call, text)] += 1
        self.halt_if_asked({"error"})

    def halt_if_asked(self, kinds: set[str]) -> None:
        if self.model.context.plan.fail_fast and kinds - set(self.model.plan.allow):
            self.model.context.halted = True


def overwrites(step: Step, damage: list[Difference]) -> list[Fault]:
    return [Fault("mismatch", damage, step.baseline, is_overwrite=True)] if damage else []
