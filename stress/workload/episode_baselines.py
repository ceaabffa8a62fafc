"""Baselines for episodes, whose steps have no inputs until the steps before them have run."""

import time
from collections.abc import Callable

from stress.runtime.session import Session
from stress.schema.errors import InputError
from stress.schema.facts import Phase
from stress.system.memory import resident_memory
from stress.system.status import WorkerStatus
from stress.tensors.differences import names_with_infinity, names_with_nan
from stress.tensors.quantize import dequantized
from stress.tensors.types import Values, require_memory
from stress.workload.baselines import BaselineTaker
from stress.workload.checker import nonfinite_faults
from stress.workload.episodes import Episode, Step, Workload, without
from stress.workload.failures import CallId, FailureLog
from stress.workload.rollout import Rollout

# Where an episode takes this long, few steps are repeated here. The run repeats them all.
SLOW_EPISODE_S, SLOW_BUDGET_S = 0.5, 0.1
SHORTER = "Lower --steps, --prompt-tokens or --new-tokens."


class EpisodeBaselineTaker(BaselineTaker):
    def __init__(
        self,
        session: Session,
        workload: Workload,
        log: FailureLog,
        status: WorkerStatus,
        ask_cpu: Callable[[CallId], Values | None],
    ) -> None:
        super().__init__(session, workload, log, status)
        self.ask_cpu = ask_cpu
        self.kept_bytes = 0  # for the largest episode
        self.memory: dict[int, int] = {}  # of the process, by shape class, when first reached

    def run_first(self, episode: Episode) -> None:
        rollout, started = Rollout(self.workload, episode.sample, episode.steps), time.monotonic()
        memory = {}
        for step in episode.steps:
            rollout.begin(step)
            self.run_step(step)
            rollout.keep(step, self.results[step][0].outputs)
            what = f"{self.workload.source.model.name}: by {step.title}, its episodes"
            require_memory(rollout.kept_bytes * len(self.workload.episodes), what, SHORTER)
            memory[step.shape_class] = resident_memory() if self.workload.shape_classes else 0
        rollout.close()
        self.memory, self.kept_bytes = (
            memory | self.memory,
            max(self.kept_bytes, rollout.kept_bytes),
        )
        if time.monotonic() - started > SLOW_EPISODE_S:
            self.budget_s = SLOW_BUDGET_S
        self.share_references(episode)
        if episode.origin.file_sample is None or episode.origin.twin:
            self.excuse_nonfinite(episode)

    def on_error(self, call: CallId, text: str) -> None:
        """Within a known context a step is valid. Elsewhere the plain CPU must take it."""
        step = call.step
        is_valid = self.results[step] or (step.number and self.workload.context)
        if not is_valid and self.ask_cpu(call) is None:
            raise InputError(
                f"{self.workload.source.model.name}: it rejects {step.title} of sample "
                f"{step.sample}, and so does a plain CPU session: {text.rstrip('.')}. Give shorter "
                "episodes or other inputs, or --no-feedback."
            )
        super().on_error(call, text)

    def share_references(self, episode: Episode) -> None:
        stepper, steps = self.workload.stepper, episode.steps
        assert stepper
        expected = stepper.expected(episode.reference, [step.baseline for step in steps])
        for step, reference in zip(steps, expected, strict=True):
            step.reference = reference
            step.may_be_nan = step.may_be_nan | names_with_nan(reference)
            step.may_be_infinite = step.may_be_infinite | names_with_infinity(reference)
            if self.workload.source.model.cpu_reference:
                step.reference = without(self.cpu_reference(step), step.grown)

    def cpu_reference(self, step: Step) -> Values:
        """On this very step's inputs, since a near tie could lead the CPU to other tokens."""
        if (outputs := self.ask_cpu(self.call_of(step))) is None:
            raise InputError(
                f"{self.workload.source.model.name}: the CPU rejects {step.title}, so there is no "
                "reference for it. Drop --cpu-reference."
            )
        return dequantized(outputs, self.workload.info.outputs)

    def excuse_nonfinite(self, episode: Episode) -> None:
        """Generated inputs may drive a state out of range, on the plain CPU too."""
        for step in episode.steps:
            if nonfinite_faults(step, step.baseline, step.baseline.keys() - step.grown):
                plain = self.ask_cpu(self.call_of(step)) or {}
                step.may_be_nan = step.may_be_nan | names_with_nan(plain)
                step.may_be_infinite = step.may_be_infinite | names_with_infinity(plain)

    def call_of(self, step: Step) -> CallId:
        return CallId(Phase.BASELINE, self.calls, 0, step)
