"""What one worker calls next. It knows nothing of time, and the worker nothing of samples."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

from stress.runtime.session import Session
from stress.samples.source import fresh_origin
from stress.schema.facts import Phase
from stress.system.status import NUMBER, PHASE, WorkerStatus
from stress.tensors.types import Values
from stress.workload.calls import Call, make_calls, unchecked_call, with_conversions
from stress.workload.checker import Checker
from stress.workload.episodes import Step, steps_of

# What the measuring loop unpacks. A plain tuple, since a named one takes longer to unpack.
LoopItem = tuple[int, Callable[[], object] | None, Callable[[], object], Callable[[], object], Call]


class CallSequence:
    def __init__(
        self, checker: Checker, worker: int, status: WorkerStatus, checks_outputs: bool
    ) -> None:
        self.checker, self.workload, self.checks_outputs = checker, checker.workload, checks_outputs
        self.worker, self.workers, self.status = worker, checker.model.workers, status
        # With episodes of its own, a worker cannot be handed a right answer that another left.
        every = self.workload.rotated
        self.episodes = every[worker :: self.workers] if len(every) >= 2 * self.workers else every
        self.upcoming: Iterator[LoopItem] = iter(())

    def bind(self, session: Session, last_sample: int) -> None:
        """Start after the sample whose answer may still lie in the runtime's own buffers."""
        samples = [episode.steps[0].sample for episode in self.episodes]
        first = samples.index(last_sample) + 1 if last_sample in samples else 0
        steps = steps_of([*self.episodes[first:], *self.episodes[:first]])
        if self.checks_outputs:
            calls = make_calls(session, self.checker, steps)
        else:
            calls = [self.unchecked(session, step) for step in steps]
        self.upcoming = cycle([(c.step.sample, c.before, c.run, c.differs, c) for c in calls])

    def release(self) -> None:
        """Let go of the session."""
        self.upcoming = iter(())

    def unchecked(self, session: Session, step: Step) -> Call:
        call = unchecked_call(session, step, partial(self.inputs_now, step))
        return with_conversions(call, self.workload)

    def inputs_now(self, step: Step) -> Values:
        """The inputs of the call that is in flight."""
        if self.checks_outputs:
            return step.inputs
        cells, origin = self.status.cells, self.workload.episodes[step.sample].origin
        call = cells[NUMBER] if cells[PHASE] == Phase.INFERENCE else -cells[NUMBER]
        fresh = fresh_origin(origin, self.worker, self.workers, call)
        return step.inputs | self.workload.source.draw(fresh)
