"""The measuring loop that every kind of run goes through."""

from time import perf_counter_ns as now

from stress.engine.meter import Meter
from stress.engine.model import Model
from stress.engine.responder import Responder
from stress.runtime.model_file import FileReplaced
from stress.runtime.ort import error_text
from stress.schema.facts import Phase
from stress.system.status import NUMBER, PHASE, SAMPLE
from stress.workload.episodes import Step
from stress.workload.failures import CallId
from stress.workload.sequence import CallSequence


class Caller:
    """Makes and times one worker's calls to one model, on a session that it may reload."""

    def __init__(self, model: Model, worker: int) -> None:
        assert model.checker
        self.model, self.worker, self.status = model, worker, model.statuses[worker]
        checks_outputs = model.context.plan.checks_outputs
        self.sequence = CallSequence(model.checker, worker, self.status, checks_outputs)
        self.meter = Meter()
        self.responder = Responder(model, model.checker, self.meter)
        self.phase, self.number = Phase.WARM_UP, 0
        self.ended = 0  # when the last call returned
        self.opening: int | None = None  # the number of the call that is its session's first
        self.bind(model.last_baseline_sample)

    def bind(self, last_sample: int) -> None:
        session = self.model.sessions.of(self.worker)
        self.sequence.bind(session, last_sample)
        self.opening = None if session.has_run else self.number + 1
        session.has_run = True

    def begin_phase(self, phase: Phase) -> None:
        self.opening = 1 if self.opening == self.number + 1 else None
        self.phase, self.number = phase, 0

    def call(self, most: int, until: int) -> None:
        """Make up to `most` calls, stopping early at the time `until`, a reload or a failure."""
        if every := self.model.plan.reload_every:
            if (self.number + 1) % every == 0 and not self.reload():
                return
            most = min(most, every - (self.number + 1) % every)
        self.measure(most, until)

    def measure(self, most: int, until: int) -> None:
        cells, record, clock = self.status.cells, self.meter.service.append, now
        number, end = self.number, self.ended
        numbers = range(number + 1, number + most + 1)
        cells[NUMBER], cells[PHASE] = number + 1, self.phase
        for number, (sample, before, run, differs, call) in zip(numbers, self.sequence.upcoming):  # noqa: B905
            cells[NUMBER] = number
            cells[SAMPLE] = sample
            if before:
                before()
            start = clock()
            try:
                run()
            except Exception as error:
                record((end := clock()) - start)
                inputs = self.sequence.inputs_now(call.step)
                self.responder.on_error(self.call_id(number, call.step), error_text(error), inputs)
                break
            end = clock()
            record(end - start)
            if differs() and self.responder.is_wrong(
                self.call_id(number, call.step), call.outputs()
            ):
                break
            if end >= until:
                break
        cells[PHASE] = Phase.IDLE
        self.number, self.ended = number, end

    def reload(self) -> bool:
        model = self.model
        self.sequence.release()
        try:
            self.meter.add_reload(*model.sessions.reload(self.worker))
        except FileReplaced:
            raise
        except Exception as error:
            call = self.call_id(self.number + 1, self.sequence.episodes[0].steps[0])
            self.responder.on_failed_reload(call, error_text(error))
            return False
        if (first := model.failures.first_mismatch) and first.worker == self.worker:
            model.failures.note(reloaded=True)
        self.bind(self.status.cells[SAMPLE] if self.ended else model.last_baseline_sample)
        return True

    def call_id(self, number: int, step: Step) -> CallId:
        return CallId(self.phase, number, self.worker, step, opens_session=number == self.opening)
