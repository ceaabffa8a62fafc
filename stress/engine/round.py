"""One round of new inputs: which of two calls was wrong, and which inputs are just invalid."""

from collections.abc import Callable
from dataclasses import replace

from stress.engine.responder import Responder, overwrites
from stress.runtime.ort import error_text
from stress.schema.facts import BATCH_PLACES, FIRST_NEW, Phase
from stress.system.cpus import current_cpu
from stress.tensors.differences import names_with_infinity, names_with_nan
from stress.tensors.types import Values, copy_of, shapes_of
from stress.workload.batches import BoundBatch
from stress.workload.call import Call
from stress.workload.checker import Fault, nonfinite_faults
from stress.workload.episodes import Step
from stress.workload.failures import CallId
from stress.workload.sequence import CallSequence

OR_LATER = ", or a later step that altered its part of the cache"
SUSPECTS = 64  # windows that are run again, to find the one whose call wrote into their pool


class Round:
    def __init__(
        self, responder: Responder, sequence: CallSequence, batch_number: int, first: CallId
    ) -> None:
        """`first` is the call that the first of the new inputs will have."""
        assert sequence.batch
        self.responder, self.model, self.checker = responder, responder.model, responder.checker
        self.sequence, self.batch = sequence, sequence.batch
        self.batch_number, self.first = batch_number, first._replace(cpu=current_cpu())
        self.openings = {first.number} if first.opens_session else set()
        self.without_baseline: set[int] = set()  # these sets hold places in the batch
        self.reported: set[int] = set()
        self.rejected: set[int] = set()
        self.other_shapes: dict[int, Values] = {}  # outputs that did not fit the buffers

    def kept(self, step: Step) -> Step:
        """A copy under its full number, since the batch's own steps are used again."""
        if not FIRST_NEW <= step.sample < FIRST_NEW + BATCH_PLACES:
            return step
        sample = step.sample + self.batch_number * BATCH_PLACES
        inputs, baseline = copy_of(step.inputs), copy_of(step.baseline)
        return replace(
            step,
            sample=sample,
            inputs=inputs,
            baseline=baseline,
            bands={},
            grown={},
            added=[],
            follows=None,
        )

    def first_call(self, place: int) -> CallId:
        number, steps = self.first.number + place, self.batch.steps
        previous = self.kept(steps[place - 1]) if place else None
        return self.first._replace(
            number=number,
            step=self.kept(steps[place]),
            previous=previous,
            opens_session=number in self.openings,
        )

    def again(self, call: Call, during: CallId) -> Values | None:
        """An extra call, outside the figures. An error in it counts like any other."""
        try:
            with self.model.statuses[during.worker].showing(
                Phase.TRIAGE, during.number, call.step.sample
            ):
                return copy_of(call.make())
        except Exception as error:
            self.responder.count_error(during, error_text(error))
            return None

    def on_difference(self, call: Call, identify: Callable[[], CallId]) -> bool:
        """A new input's second call is not bit for bit its first. Returns whether it failed."""
        place = self.batch.place_of(call.step)
        if call.step.carried and not self.reported.isdisjoint(
            range(place - call.step.number, place)
        ):
            return False  # the steps share one cache, whose fault has been counted
        if place in self.without_baseline:
            second, call_id = copy_of(call.outputs()), identify()
            call_id.step.baseline = second
            third = self.again(call, call_id)
            faults = self.checker.faults(call_id.step, third) if third else []
            return self.report(place, call_id, faults, third or second)
        if not (faults := self.responder.faults_in(call)):
            return False
        second, call_id = copy_of(call.outputs()), identify()
        first = call_id.step.baseline
        if self.was_reloaded_after(place) and self.checker.agree_between_sessions(first, second):
            return False
        if faults[0].kind == "mismatch" and not faults[0].is_overwrite:
            third = self.again(call, call_id)
            if third and self.checker.agree(second, third) and self.is_session_sound(call_id):
                call_id = self.first_call(place)._replace(
                    doubt=OR_LATER * self.is_old_entry(call, faults)
                )
                call_id.step.baseline = second
                if self.was_reloaded_after(place) and not self.model.failures.first_mismatch:
                    self.model.failures.note(found_after_reload=True)
                return self.report(place, call_id, self.checker.faults(call_id.step, first), first)
        return self.report(
            place, call_id, [fault._replace(expected=first) for fault in faults], second
        )

    def is_old_entry(self, call: Call, faults: list[Fault]) -> bool:
        """Whether only a cache differs, which the first run kept only as its last step left it."""
        names = {found.output for found in faults[0].differences}
        return any(
            names <= step.grown.keys()
            for step in self.batch.steps
            if step.sample == call.step.sample
        )

    def was_reloaded_after(self, place: int) -> bool:
        return any(opening > self.first.number + place for opening in self.openings)

    def is_session_sound(self, during: CallId) -> bool:
        """A session that has just gone wrong for good would outvote its own right answer."""
        anchor = next(self.sequence.anchor_calls())
        outputs = self.again(anchor, during)
        self.again(
            self.batch.repeats[0], during
        )  # the anchor may be next, and must not follow itself
        return bool(outputs and not self.checker.mismatches(anchor.step, outputs))

    def report(self, place: int, call: CallId, faults: list[Fault], actual: Values) -> bool:
        if faults:
            self.reported.add(place)
            self.responder.report(call, faults, actual)
        return bool(faults)

    def on_error(self, call: Call, call_id: CallId, text: str) -> bool:
        """Returns whether the call's output could be checked all the same."""
        place, is_first = self.batch.place_of(call.step), self.sequence.part == "firsts"
        if place in self.rejected:
            return False
        if isinstance(self.batch, BoundBatch) and self.has_other_shapes(place, call_id):
            return True
        # Once anchors fail too, the input is not in question.
        if self.responder.follows_an_error(call_id) or self.responder.second_opinion(call_id):
            self.responder.on_error(call_id, text)
        else:
            self.rejected.add(place)
            self.responder.on_invalid(call_id, "error", text)
        if is_first:
            self.without_baseline.add(place)
            if self.model.workload.stepper:
                self.sequence.cut_firsts()
        elif not (place in self.without_baseline or self.responder.gave_up):
            returned = self.again(call, call_id)  # its first output is still unchecked
            if returned and call.differs():
                self.on_difference(call, lambda: call_id)
        return False

    def has_other_shapes(self, place: int, call: CallId) -> bool:
        """The anchors' outputs may agree in shape by chance, and this one not fit the buffers."""
        step, status = call.step, self.model.statuses[call.worker]
        try:
            with status.showing(Phase.TRIAGE, call.number, step.sample):
                session = self.model.sessions.of(call.worker)
                returned = session.runner(step.fed)()  # `run` would use a device's fixed buffers
                outputs = copy_of(dict(zip(session.output_names, returned, strict=True)))
        except Exception:
            return False
        if shapes_of(outputs) == shapes_of(step.baseline):
            return False
        step.baseline = self.other_shapes.setdefault(place, outputs)
        self.without_baseline.add(place)
        self.report(place, call, self.checker.faults(step, outputs), outputs)
        return True

    def find_damage(self) -> bool:
        """Returns whether a call wrote into inputs that later calls of the batch may have read."""
        self.batch.end_firsts()
        if not (found := self.batch.repair(self.sequence.count)):
            return False
        place, damage = found
        if damage[0].is_input and not self.model.failures.first_mismatch:
            for suspect in range(place, max(-1, place - SUSPECTS), -1):
                call = self.batch.repeats[suspect]
                if self.again(call, self.first_call(suspect)) and call.repair():
                    place = suspect
                    break
        call_id = self.first_call(place)
        self.report(place, call_id, overwrites(call_id.step, damage), call_id.step.baseline)
        return damage[0].is_input

    def close(self, count: int) -> int:
        """Look for NaN in outputs that agree with themselves. Returns the inputs to be counted."""
        for place in set(self.batch.not_finite(count)) - self.without_baseline - self.reported:
            baseline = self.batch.steps[place].baseline
            if faults := nonfinite_faults(self.batch.steps[place], baseline, set(baseline)):
                self.explain_nonfinite(self.first_call(place), faults)
        steps = self.batch.steps[:count]
        if self.rejected:
            steps = [step for place, step in enumerate(steps) if place not in self.rejected]
        return self.model.repeated_inputs.count_unseen(steps)

    def explain_nonfinite(self, call: CallId, faults: list[Fault]) -> None:
        step, found = call.step, faults[0].differences[0]
        plain = self.responder.second_opinion(call)
        if plain is not None:
            step.may_be_nan = step.may_be_nan | names_with_nan(plain)
            step.may_be_infinite = step.may_be_infinite | names_with_infinity(plain)
            if unexplained := nonfinite_faults(step, step.baseline, set(step.baseline)):
                self.responder.report(call, unexplained, step.baseline)
                return
        if plain is None or names_with_nan(step.baseline) - self.batch.may_be_nan:
            self.responder.on_invalid(call, "nonfinite", f"output {found.output!r} {found.summary}")
