"""What a worker does when one of its calls goes wrong."""

from time import perf_counter_ns as now

from stress.engine.meter import Meter
from stress.engine.model import Model
from stress.engine.triage import first_look
from stress.tensors.types import Values
from stress.workload.checker import Checker
from stress.workload.failures import CallId

GIVE_UP_AFTER = 1000  # errors in a row


class Responder:
    def __init__(self, model: Model, checker: Checker, meter: Meter) -> None:
        self.model, self.checker, self.meter = model, checker, meter
        self.errors_in_a_row = self.last_error = 0
        self.gave_up = False
        self.has_news = False  # a model's first failure is reported at once, in case of a crash
        self.triage_ns = 0  # time taken since the worker last asked

    def is_wrong(self, call: CallId, actual: Values) -> bool:
        if not (faults := self.checker.faults(call.step, actual)):
            return False
        started = now()
        self.model.sessions.require_same_weights()
        self.meter.failures.update(fault.kind for fault in faults)
        self.halt_if_asked({fault.kind for fault in faults})
        if self.model.failures.wrong(call, faults, actual):
            self.has_news = True
            first_look(self.model, call, actual)
            self.triage_ns += now() - started
        return True

    def on_error(self, call: CallId, text: str, inputs: Values) -> None:
        self.meter.unchecked += 1
        self.errors_in_a_row = self.errors_in_a_row + 1 if call.number == self.last_error + 1 else 1
        self.last_error = call.number
        self.gave_up |= self.errors_in_a_row >= GIVE_UP_AFTER
        self.count_error(call, text, inputs)

    def on_failed_reload(self, call: CallId, text: str) -> None:
        self.gave_up = True
        self.count_error(call, f"cannot reload: {text}", call.step.inputs)

    def count_error(self, call: CallId, text: str, inputs: Values) -> None:
        self.has_news |= not self.model.failures.messages
        self.meter.errors[self.model.failures.error(call, text, inputs)] += 1
        self.halt_if_asked({"error"})

    def halt_if_asked(self, kinds: set[str]) -> None:
        if self.model.context.plan.fail_fast and kinds - set(self.model.plan.allow):
            self.model.context.halted = True
