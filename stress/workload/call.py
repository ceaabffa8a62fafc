"""Everything that one inference needs, made ready in advance so that the loop only calls it."""

from collections.abc import Callable
from typing import NamedTuple

from stress.schema.facts import Difference
from stress.tensors.types import Values
from stress.workload.episodes import Step


class Call(NamedTuple):
    step: Step
    before: Callable[[], object] | None
    run: Callable[[], object]  # the timed part
    differs: Callable[[], object]  # true unless the outputs are bit for bit the baseline
    outputs: Callable[[], Values]
    repair: Callable[[], list[Difference]]  # returns what was written outside the outputs

    def make(self) -> Values:
        """Outside the measuring loop."""
        if self.before:
            self.before()
        self.run()
        return self.outputs()
