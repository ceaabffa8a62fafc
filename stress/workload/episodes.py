"""A model's work: episodes, each made of steps that run in order on one session."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stress.samples.source import SampleSource
from stress.schema.facts import ModelInfo, Origin
from stress.tensors.differences import Band, digest
from stress.tensors.types import Values


@dataclass(eq=False)
class Step:
    """One call of an episode, and what its outputs are held to."""

    sample: int  # the number of the sample that its episode starts from
    inputs: Values
    reference: Values = field(default_factory=dict)
    may_be_nan: set[str] = field(default_factory=set)  # names of outputs
    may_be_infinite: set[str] = field(default_factory=set)
    baseline: Values = field(default_factory=dict)
    # What is wrong with a baseline is reported once, and not again with each copy of it.
    baseline_is_faulty: bool = False
    bands: dict[str, Band] = field(default_factory=dict)


class Episode(NamedTuple):
    """Calls that depend on each other. A plain sample is an episode of one step."""

    origin: Origin
    steps: tuple[Step, ...]

    def up_to(self, step: Step) -> "Episode":
        return self._replace(steps=self.steps[: self.steps.index(step) + 1])


class Workload(NamedTuple):
    info: ModelInfo
    source: SampleSource
    episodes: list[Episode]  # by sample number
    rotated: list[Episode]  # those that workers run
    random_outputs: set[str]
    bindable: bool  # outputs can go to preallocated buffers

    @property
    def steps(self) -> list[Step]:
        return steps_of(self.episodes)


def steps_of(episodes: Sequence[Episode]) -> list[Step]:
    return [step for episode in episodes for step in episode.steps]


def distinct(episodes: Sequence[Episode]) -> list[Episode]:
    """Without repeats: the same inputs twice in a row would hide a stale buffer."""
    by_inputs = {digest(step.inputs for step in episode.steps): episode for episode in episodes}
    return sorted(by_inputs.values(), key=lambda episode: episode.steps[0].sample)
