"""Try the first steps of an episode on the throwaway session."""

from itertools import islice

import numpy as np
from msgspec.structs import replace

from stress.engine.throwaway import Tryout
from stress.samples.choose import Rejected, Sample
from stress.samples.episodes import Stepper
from stress.samples.wiring import Signature, misfit
from stress.schema.errors import InputError
from stress.schema.facts import Origin
from stress.schema.units import MB
from stress.system.status import NO_SAMPLE
from stress.tensors.differences import size_of
from stress.tensors.types import Values
from stress.workload.episodes import Step, unrolled

KEPT_STATE = 4 * MB  # over all steps of an episode. A larger one is carried from step to step


class Misfit(InputError):
    """An output turned out not to fit the input that it was fed back to."""


class EpisodeTrial:
    def __init__(self, stepper: Stepper, signature: Signature, tryout: Tryout) -> None:
        self.stepper, self.signature, self.tryout = stepper, signature, tryout
        self.steps: list[Step] = []  # of the last episode that ran
        self.state_bytes = 0.0  # the most that all steps of one episode would take together

    def run(self, origin: Origin, sample: Values) -> Values:
        """Up to the first step that is fed back a state of its own file's making."""
        stepper, steps, before = self.stepper, [], Step(NO_SAMPLE, {})
        length = stepper.length(sample)
        for step in islice(unrolled(stepper, sample, NO_SAMPLE), 2 + stepper.wiring.has_encoder):
            try:
                step.baseline = self.tryout.run(origin, step)
            except Rejected as error:
                self.require_fit(before)
                raise Rejected(f"at {step.title}, {error}" if step.number else error) from None
            steps.append(before := step)
        self.steps = steps
        self.state_bytes = max(self.state_bytes, length * self.mean_state_bytes(before, length))
        return stepper.record([step.baseline for step in steps])

    def require_fit(self, step: Step) -> None:
        """For a step after which the next one failed."""
        inputs, outputs = ({spec.name: spec for spec in side} for side in self.signature)
        wiring = self.stepper.wiring
        for output, into in wiring.pairs.items() if step.baseline and not wiring.decodes else ():
            made, taken = np.shape(step.baseline[output]), np.shape(step.inputs[into])  # type: ignore[arg-type]
            if made != taken:
                found = misfit(
                    replace(outputs[output], shape=made), replace(inputs[into], shape=taken)
                )
                raise Misfit(found)

    def mean_state_bytes(self, step: Step, length: int) -> float:
        pairs = self.stepper.wiring.pairs
        fed = {output: step.inputs[into] for output, into in pairs.items() if into in step.inputs}
        made = {output: step.baseline.get(output) for output in fed}
        growth = sum(max(0, size_of({n: v}) - size_of({n: fed[n]})) for n, v in made.items())
        return size_of(fed) + growth * length / 2

    @property
    def carries(self) -> bool:
        return self.state_bytes > KEPT_STATE

    def as_samples(self, origin: Origin) -> list[Sample]:
        return [Sample(origin, step.inputs, step.baseline) for step in self.steps]
