"""On a device, each session has its own baselines, which must be within rounding of the first's."""

import dataclasses

from stress.tensors.types import copy_of
from stress.workload.call import Call
from stress.workload.checker import Checker
from stress.workload.episodes import Episode, Step, steps_of


class SessionBaselines:
    """One worker's copy of its anchors."""

    def __init__(self, checker: Checker, episodes: list[Episode]) -> None:
        self.checker = checker
        self.episodes = [
            each._replace(steps=tuple(dataclasses.replace(s, bands={}) for s in each.steps))
            for each in episodes
        ]
        self.first = {step: step.baseline for step in steps_of(self.episodes)}
        self.awaited: set[Step] = set()  # those that this session has yet to answer

    def expect_new_session(self) -> None:
        self.awaited.update(self.first)

    def watching(self, call: Call) -> Call:
        """A session's first answer must be seen, even if it is the old baseline bit for bit."""
        step, differs, awaited = call.step, call.differs, self.awaited
        return call._replace(differs=lambda: step in awaited or differs())

    def adopt(self, call: Call) -> bool:
        """Returns whether this call's outputs are now its step's baseline, in another's place."""
        step = call.step
        if step not in self.awaited:
            return False
        if not self.checker.agree_between_sessions(self.first[step], outputs := call.outputs()):
            return False
        self.awaited.remove(step)
        if self.checker.agree(step.baseline, outputs):
            return False
        step.baseline, step.bands, step.grown, step.added = copy_of(outputs), {}, {}, []
        return True
