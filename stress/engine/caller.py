"""The measuring loop that every kind of run goes through."""

import sys
from functools import partial
from time import perf_counter_ns as now

from stress.engine.meter import Meter
from stress.engine.model import Model
from stress.engine.responder import Responder, overwrites
from stress.engine.round import Round
from stress.engine.sizing import batch_size, calls_per_new_input
from stress.runtime.model_file import FileReplaced
from stress.runtime.ort import error_text
from stress.samples.decoding import Decoder
from stress.schema.facts import BATCH_PLACES, Phase
from stress.system.status import BATCH, NUMBER, PHASE, SAMPLE
from stress.workload.call import Call
from stress.workload.episodes import Step
from stress.workload.failures import CallId
from stress.workload.sequence import CallSequence

INSPECT_EVERY_NS = 250_000_000
OR_EARLIER = ", whose cache an earlier step had damaged"


class Caller:
    """Makes and times one worker's calls to one model, on a session that it may reload."""

    def __init__(self, model: Model, worker: int, quota: int) -> None:
        assert model.checker
        self.model, self.worker, self.status = model, worker, model.statuses[worker]
        self.checks_outputs, self.quota = model.context.plan.checks_outputs, quota
        self.meter = Meter(isinstance(model.workload.stepper, Decoder))
        self.responder = Responder(model, model.checker, self.meter)
        size, self.calls_per_input = batch_size(model, quota), calls_per_new_input(model)
        self.sequence = CallSequence(
            model.checker,
            worker,
            size,
            self.calls_per_input - 2,
            self.meter.shapes.append,
            self.meter.check_prompt,
        )
        self.round: Round | None = None
        self.phase, self.number = Phase.WARM_UP, 0
        self.ended = 0  # when the last call returned
        self.next_inspection = now() + INSPECT_EVERY_NS
        self.opening: int | None = None  # the number of the call that is its session's first
        self.bind(0)
        self.sequence.follow(model.last_baseline_sample)
        self.sequence.start_anchors()

    @property
    def pending(self) -> int:
        """First outputs of new inputs that have yet to be compared."""
        return len(self.sequence.unrepeated()) if self.round else 0

    def bind(self, done: int) -> None:
        session = self.model.sessions.of(self.worker)
        self.sequence.bind(session, done)
        if self.sequence.own_baselines and not session.gave_baselines:
            self.sequence.own_baselines.expect_new_session()
        self.opening = None if session.has_run else self.number + 1
        session.has_run = True
        if self.round and self.opening:
            self.round.openings.add(self.opening)

    def end_warm_up(self) -> None:
        self.settle()
        self.opening = 1 if self.opening == self.number + 1 else None
        self.phase, self.number = Phase.INFERENCE, 0
        if self.sequence.batch or self.model.workload.stepper:
            self.start_round()

    def settle(self) -> None:
        """An episode stops midway, so no later step will check the rest of its cache."""
        carrier = self.sequence.maker.carrier
        if carrier.is_unsettled and self.sequence.done:
            carrier.is_unsettled = False
            self.look_into(self.number, self.sequence.last_call())

    def call(self, most: int, until: int) -> None:
        """Make up to `most` calls, stopping early at the time `until`, a reload or a failure."""
        if every := self.model.plan.reload_every:
            if (self.number + 1) % every == 0 and not self.reload():
                return
            most = min(most, every - (self.number + 1) % every)
        self.measure(most, until)
        if self.sequence.is_spent:  # now, so that a paced request does not have to wait for it
            self.next_part()

    def next_part(self) -> None:
        sequence = self.sequence
        if self.round and sequence.part == "firsts" and self.checks_outputs:
            if not self.round.find_damage():
                sequence.start_repeats()
                return
            self.meter.unchecked += sequence.count  # nobody knows what those calls were given
            self.round = None
        self.close_round()
        if now() >= self.next_inspection:
            self.inspect_anchors()
        self.start_round()

    def start_round(self) -> None:
        sequence, left = self.sequence, self.quota - self.number
        count = min(
            sequence.batch_size, left // self.calls_per_input if self.checks_outputs else left
        )
        if not sequence.batch or count < 1 or self.phase == Phase.WARM_UP:
            sequence.start_anchors()
            return
        batch = self.status.cells[BATCH] = next(self.model.batches[self.worker])
        sequence.start_firsts(self.model.sessions.of(self.worker), batch, count)
        number, step = self.number + 1, sequence.batch.steps[0]
        first = CallId(self.phase, number, self.worker, step, number == self.opening)
        self.round = Round(self.responder, sequence, batch, first)

    def close_round(self) -> None:
        sequence, ending, self.round = self.sequence, self.round, None
        if ending:
            ending.find_damage()
            count = sequence.done if sequence.part == "firsts" else sequence.count
            self.meter.new_inputs += ending.close(count)
            if ending.other_shapes:
                sequence.stop_binding()

    def finish(self) -> None:
        """Leave nothing unchecked. These calls are not measured."""
        self.settle()
        if self.round and self.checks_outputs:
            self.round.batch.end_firsts()
            phase, self.phase, ended = self.phase, Phase.EXTRA_INFERENCE, self.ended
            self.sequence.start_last_repeats()
            with self.meter.unmeasured():
                while not self.sequence.is_spent:
                    self.measure(BATCH_PLACES + 1, sys.maxsize)
            self.phase, self.ended = phase, ended
        self.close_round()
        self.inspect_anchors()

    def inspect_anchors(self) -> None:
        """An overwritten input may never change an output, so they are looked at now and then."""
        started = now()
        for call in self.sequence.anchor_calls():
            if faults := overwrites(call.step, call.repair()):
                self.responder.report(
                    self.call_id(self.number, call.step), faults, call.step.baseline
                )
        self.next_inspection = now() + max(INSPECT_EVERY_NS, 200 * (now() - started))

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
                self.on_error(number, call, error_text(error))
                break
            end = clock()
            record(end - start)
            if (differs() and self.look_into(number, call)) or end >= until:
                break
        cells[PHASE] = Phase.IDLE
        self.number, self.ended = number, end

    def look_into(self, number: int, call: Call) -> bool:
        """Returns whether the loop must stop: the call was wrong, or the calls were made anew."""
        if self.round and call.step.is_new:
            return self.round.on_difference(call, partial(self.call_id, number, call.step))
        adopted = self.sequence.own_baselines and self.sequence.own_baselines.adopt(call)
        if faults := self.responder.faults_in(call):
            self.responder.report(self.call_id(number, call.step), faults, call.outputs())
        if adopted:
            self.sequence.bind(self.model.sessions.of(self.worker), self.sequence.done)
        return bool(faults or adopted)

    def on_error(self, number: int, call: Call, text: str) -> None:
        call_id = self.call_id(number, call.step)
        if self.round and call.step.is_new:
            self.meter.unchecked += not self.round.on_error(call, call_id, text)
        else:
            self.meter.unchecked += 1
            self.responder.on_error(call_id, text)

    def reload(self) -> bool:
        self.settle()
        model, done = self.model, self.sequence.release()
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
        self.bind(done)
        return True

    def call_id(self, number: int, step: Step) -> CallId:
        previous = self.sequence.previous_step()
        doubt = OR_EARLIER * self.sequence.maker.carrier.was_fed_wrong(step)
        if self.round:
            step, previous = self.round.kept(step), previous and self.round.kept(previous)
        return CallId(
            self.phase, number, self.worker, step, number == self.opening, previous, doubt=doubt
        )
