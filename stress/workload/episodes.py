"""A model's work: episodes, each made of steps that run in order on one session."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from stress.graph.hints import NumberFormat
from stress.samples.episodes import Stepper
from stress.samples.hard import HardInputs
from stress.samples.new import NewInputs
from stress.samples.source import SampleSource
from stress.schema.facts import FIRST_NEW, Difference, ModelInfo, Origin
from stress.tensors.differences import Band, difference, digest, leaves, same_bits
from stress.tensors.types import Values, copy_of
from stress.workload.shapes import ShapeClasses


@dataclass(eq=False)
class Step:
    """One call of an episode, and what its outputs are held to."""

    sample: int  # the number of the sample that its episode starts from
    inputs: Values  # never handed to the runtime, which might write into them
    reference: Values = field(default_factory=dict)
    may_be_nan: set[str] = field(default_factory=set)  # names of outputs
    may_be_infinite: set[str] = field(default_factory=set)
    baseline: Values = field(default_factory=dict)
    # What is wrong with a baseline is reported once, and not again with each copy of it.
    baseline_is_faulty: bool = False
    bands: dict[str, Band] = field(default_factory=dict)
    # The rest is for a model that is fed back its outputs.
    number: int = 0  # in its episode
    part: int = 0  # which of the model's files takes it
    title: str = ""
    shape_class: int = 0
    ends_episode: bool = True
    carried: frozenset[str] = frozenset()  # inputs that are too large to have a copy of their own
    # Outputs that only add to an input, and pass on to a step that does too: where they are new.
    grown: dict[str, tuple[slice, ...]] = field(default_factory=dict)
    added: list[tuple[object, bytes]] = field(default_factory=list)  # their shapes, and what is new
    follows: Values | None = None  # the baseline of the step before
    renewed: dict[str, str] = field(default_factory=dict)  # carried inputs, with its outputs

    @property
    def is_new(self) -> bool:
        return self.sample >= FIRST_NEW

    @cached_property
    def fed(self) -> Values:
        """The copy of the inputs that the runtime gets, but for the carried ones."""
        return copy_of(without(self.inputs, self.carried))

    def whole_feed(self) -> Values:
        """For a call that does not follow the step before."""
        return self.fed | copy_of({name: self.inputs[name] for name in self.carried})

    def repair_inputs(self) -> list[Difference]:
        """Returns what a call had written into them."""
        return repaired(self.inputs, self.fed)


def without(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def repaired(original: Values, fed: Values) -> list[Difference]:
    found = []
    for name, value in original.items():  # none, in a step that has not begun
        if name not in fed:
            continue
        if not same_bits(value, fed[name]) and (change := difference(name, value, fed[name], None)):
            summary = f"a call wrote into it; {change.summary}"
            found.append(replace(change, summary=summary, is_input=True, roundings=None))
            for (_, source), (_, target) in zip(
                leaves(name, value), leaves(name, fed[name]), strict=True
            ):
                target[...] = source
    return found


class Episode(NamedTuple):
    """Calls that depend on each other. A plain sample is an episode of one step."""

    origin: Origin
    steps: tuple[Step, ...]
    sample: Values
    reference: Values = {}  # noqa: RUF012  (for all steps together, which share it out later)


class Workload(NamedTuple):
    info: ModelInfo
    source: SampleSource
    episodes: list[Episode]  # the anchors, by sample number
    rotated: list[Episode]  # those that workers run
    random_outputs: set[str]
    bindable: bool  # outputs can go to preallocated buffers
    new_inputs: NewInputs | None = None
    shape_classes: ShapeClasses | None = None
    content: bytes | None = None  # the model with fixed noise, in the place of its file
    noisy_outputs: frozenset[str] = frozenset()  # left out of references and recordings
    dropped_references: bool = False
    layouts: Mapping[object, Values] = {}  # of bindable outputs, by the inputs' shapes
    hard_inputs: HardInputs | None = None
    first_rejected: Values | None = None  # a generated input that had to give way to another guess
    stepper: Stepper | None = None  # None if every episode is one call
    carries: bool = False  # its state is too large to be kept for every step
    context: int | None = None  # a decoder's, in tokens
    number_format: NumberFormat = "single"
    trial_steps: Sequence[Step] = ()  # the first few, as the throwaway session ran them

    @property
    def steps(self) -> list[Step]:
        return steps_of(self.episodes)

    def records(self) -> list[Values]:
        """Each anchor's baselines as one set of tensors, as files and digests hold them."""
        each = [[step.baseline for step in episode.steps] for episode in self.episodes]
        return [self.stepper.record(own) if self.stepper else own[0] for own in each]


def steps_of(episodes: Sequence[Episode]) -> list[Step]:
    return [step for episode in episodes for step in episode.steps]


def distinct(episodes: Sequence[Episode]) -> list[Episode]:
    """Without repeats: the same inputs twice in a row would hide a stale buffer."""
    by_inputs = {digest([episode.sample]): episode for episode in episodes}
    return sorted(by_inputs.values(), key=lambda episode: episode.steps[0].sample)


def unrolled(stepper: Stepper, sample: Values, sample_number: int) -> Iterator[Step]:
    """Give each its baseline before taking the next, whose inputs come from it."""
    step = Step(sample_number, {})
    for number in range(stepper.length(sample)):
        inputs = stepper.inputs(sample, number, step.inputs, step.baseline)
        part, title = stepper.part(number), stepper.title(sample, number)
        yield (step := Step(sample_number, inputs, number=number, part=part, title=title))
