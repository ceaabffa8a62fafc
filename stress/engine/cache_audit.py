"""Hold a decoder's steps to one pass over the whole text, which has no use for the cache."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from stress.audit.cures import find_cure
from stress.audit.rounding import SINGLE, is_close, relative_error
from stress.audit.subject import Subject
from stress.runtime.session import Session
from stress.samples.decoding import Decoder
from stress.samples.roles import growing_axis
from stress.schema.facts import Difference, Failure, Phase
from stress.schema.units import timestamp
from stress.tensors.differences import difference
from stress.tensors.types import Array, Values, copy_of
from stress.workload.episodes import Episode, Workload
from stress.workload.failures import FailureLog
from stress.workload.rollout import Rollout, fresh_steps

# Where rounding is coarse, a position is judged by its relative error as a whole. It may be this
# much, and this many times what the prompt's own positions move when more text follows them.
# Since rounding has outliers, it must also last, or be that many times larger again.
LEAST_ERROR = {"half": 0.05, "quantized": 0.2}
MARGIN, NO_BOUND, LASTING = 4.0, 0.9, 3


class Unjudged(Exception):
    pass


def along(name: str, axis: int, outputs: Values) -> Array:
    return np.moveaxis(np.asarray(outputs[name]), axis, 0)


def same_end(one: Array, other: Array) -> tuple[Array, Array]:
    """The positions that both have, where a sliding window has dropped the earliest."""
    count = min(len(one), len(other))
    return one[len(one) - count :], other[len(other) - count :]


def errors_of(expected: Array, actual: Array) -> Array:
    return np.array(list(map(relative_error, *same_end(expected, actual))))


class CacheAudit:
    def __init__(self, workload: Workload, decoder: Decoder, subject: Subject) -> None:
        self.workload, self.decoder, self.subject = workload, decoder, subject
        self.format = workload.number_format
        if self.format == "single" and subject.settings.on_device:
            self.format = "half"

    def run(self, session: Session, episodes: Sequence[Episode], log: FailureLog) -> str:
        """Returns what came of it, in words."""
        for episode in episodes:
            outputs = [step.baseline for step in episode.steps]
            try:
                found = self.first_difference(session, episode, outputs)
            except Unjudged as reason:
                return f"not audited: {reason}"
            if found:
                self.report(episode, *found, log)
                return "it disagrees with one pass over the whole text"
        return "it agrees with one pass over the whole text"

    def first_difference(
        self, session: Session, episode: Episode, outputs: list[Values]
    ) -> tuple[int, Difference] | None:
        """The step at which the two part, and how."""
        decoder, sample = self.decoder, episode.sample
        if len(outputs) <= decoder.first + 1:
            raise Unjudged("with one new token, no step reads it")
        if changed := self.first_change(sample, outputs):
            return changed
        tokens, first = decoder.tokens(outputs)[:, :-1], episode.steps[decoder.first]
        inputs = decoder.in_one_pass(sample, tokens, first.inputs)
        try:
            with self.subject.calling():
                whole = session.part(first.part).run(copy_of(inputs))
        except Exception:
            raise Unjudged("the model does not take the whole text at once") from None
        found, stepwise = [], decoder.record(outputs)
        for name, rows in self.by_position(sample).items():
            count = min(len(rows(whole)), len(rows(stepwise)))
            if self.is_padded(sample):  # what stands at a padded position means nothing
                count = min(count, decoder.wiring.steps)
            expected, actual = rows(whole)[-count:], rows(stepwise)[-count:]
            steps = np.arange(-count, 0) + len(outputs)  # both end at the last step
            # From the prompt's own step, which no fault of the cache can have reached.
            noise = errors_of(expected[steps <= decoder.first], rows(outputs[decoder.first]))
            row = self.first_wrong(expected, actual, noise.max(initial=0))
            if row is not None and (wrong := difference(name, expected[row], actual[row], None)):
                found.append((max(decoder.first, int(steps[row])), wrong))
        return min(found, key=lambda pair: pair[0], default=None)

    def first_change(self, sample: Values, outputs: list[Values]) -> tuple[int, Difference] | None:
        """However coarse a model is, later steps must hand on the prompt's part of the cache."""
        first = self.decoder.first
        caches = self.by_position(sample)
        del caches[self.decoder.roles.logits]

        def change_at(number: int) -> tuple[int, Difference] | None:
            for name, rows in caches.items():
                old, new = same_end(rows(outputs[first]), rows(outputs[number])[: first - number])
                row = self.first_wrong(old, new, 0)
                if row is not None and (wrong := difference(name, old[row], new[row], None)):
                    return number, wrong
            return None

        later = range(first + 1, len(outputs))
        return change_at(later[-1]) and next(filter(None, map(change_at, later)))

    def is_padded(self, sample: Values) -> bool:
        mask = sample.get(self.decoder.roles.mask, 1)
        return not self.decoder.first and not np.all(np.asarray(mask))

    def by_position(self, sample: Values) -> dict[str, Callable[[Values], Array]]:
        """For each output that has positions, what puts them along its first axis."""
        decoder, roles = self.decoder, self.decoder.roles
        specs = {spec.name: spec for spec, role in roles.inputs[-1] if role == "cache"}
        found = {roles.logits: lambda outputs: np.moveaxis(decoder.logits(outputs), 1, 0)}
        for output, into in decoder.wiring.pairs.items() if not self.is_padded(sample) else ():
            if into in specs and "encoder" not in into and (axis := growing_axis(specs[into])):
                found[output] = partial(along, output, axis)
        return found

    def first_wrong(self, expected: Array, actual: Array, noise: float) -> int | None:
        if self.format == "single":
            rows = enumerate(zip(expected, actual, strict=True))
            return next((n for n, row in rows if not is_close(row[0], row[1], SINGLE)), None)
        errors, own = errors_of(expected, actual), noise if self.format == "quantized" else 0
        if (bound := max(LEAST_ERROR[self.format], MARGIN * own)) > NO_BOUND:
            raise Unjudged("its quantization moves the results too far")
        for row in np.flatnonzero(errors > bound).tolist():
            lasts = len(errors) - row >= LASTING and np.median(errors[row:]) > bound
            if lasts or errors[row] > MARGIN * bound:
                return int(row)
        return None

    def report(self, episode: Episode, number: int, found: Difference, log: FailureLog) -> None:
        step = episode.steps[number]
        bundle = log.new_bundle("incorrect", episode.sample)
        failure = Failure(
            "incorrect",
            Phase.AUDIT.label,
            0,
            0,
            step.sample,
            timestamp("milliseconds"),
            text=step.title,
            differences=(found,),
            bundle=bundle and bundle[0],
        )
        log.send(failure)  # at once, since looking for a cure could crash
        cure = find_cure(self.subject, "wrong", partial(self.agrees, episode))
        log.send(replace(failure, cure=(cure.cause, cure.flags)))

    def agrees(self, episode: Episode, subject: Subject) -> bool:
        """Under other settings."""
        steps = fresh_steps(self.workload, episode.sample)
        rollout = Rollout(self.workload, episode.sample, steps)
        try:
            session = subject.load(self.workload.content)
            for step in steps:
                rollout.begin(step)
                with subject.calling():
                    rollout.keep(step, copy_of(session.part(step.part).run(step.whole_feed())))
            rollout.close()
            again = episode._replace(steps=tuple(steps))
            return not self.first_difference(session, again, [step.baseline for step in steps])
        except Exception:
            return False
