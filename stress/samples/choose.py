"""Find samples that a model accepts, by trying a bounded list of guesses before the run."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stress.graph.hints import Hints
from stress.samples.draw import ALTERATIONS
from stress.samples.overrides import Specs, draw_sizes, has_ranges, variant_of_sizes
from stress.samples.recipes import FLOAT_RANGES, INTEGER_GUESSES, Guess, RecipeBuilder
from stress.samples.shapes import READINGS, REALISTIC, TINY, Sizing
from stress.samples.source import SampleSource
from stress.schema.errors import InputError, RejectedInput, RuntimeRefusal
from stress.schema.facts import Origin, Recipe, varies
from stress.schema.plan import Tolerance
from stress.schema.units import MB, show_shape
from stress.tensors.differences import differences, is_finite, size_of
from stress.tensors.formats import SMALLER
from stress.tensors.types import Values, require_memory

SEARCH_BUDGET_S = 30.0
SAMPLE_BUDGET_S = 3.0
# Odd counts, so that a device that alternates between two buffers never finds the right answer.
SAMPLES, FEWER_SAMPLES = 5, 3
# Not the run's own tolerance, which must not change the samples that it is applied to.
CLEARLY = Tolerance(atol=1e-4, rtol=1e-2)
MANY_SAMPLES, MANY_SAMPLES_BYTES = 200, 128 * MB
LARGE_MODEL = 32 * MB
COPIES = 4  # of each sample's inputs and outputs, while it is prepared and repeated


class Rejected(Exception):
    """The throwaway session did not take this sample."""


class Sample(NamedTuple):
    origin: Origin
    inputs: Values
    outputs: Values  # from the throwaway session


class Chooser:
    def __init__(
        self,
        source: SampleSource,
        hints: dict[str, Hints],
        run: Callable[[Origin, Values], Values],
        on_device: bool,
        cpu_share: float,
    ) -> None:
        self.source, self.model, self.hints, self.run = source, source.model, hints, run
        self.twins = 2 if on_device else 1
        self.slowest_s = 0.0
        # How many samples a slow model gets must not depend on how many threads it has.
        self.budget_s = SAMPLE_BUDGET_S / cpu_share
        self.first_guess: Guess | None = None
        # A comparison has no new inputs, so its many samples must cover a range of sizes.
        self.spans_ranges = self.model.many_samples and has_ranges(self.model, source.specs)

    def choose(self) -> list[Sample]:
        if self.source.given:
            return self.from_files()
        ends = [sample for specs in self.source.variants for sample in self.generated(specs)]
        if not self.spans_ranges:
            return ends
        size = max(size_of(sample.inputs) + size_of(sample.outputs) for sample in ends)
        return ends + list(map(self.accepted, self.within_ranges(self.count(size, many=True))))

    def within_ranges(self, count: int) -> Iterator[Origin]:
        assert self.first_guess
        rng = np.random.default_rng([*self.source.key, 3])
        for draw in range(MANY_SAMPLES, MANY_SAMPLES + count):  # the ends have the first draws
            specs = variant_of_sizes(self.model, self.source.specs, *draw_sizes(self.model, rng))
            yield Origin(self.recipe(specs, self.first_guess, None), draw)

    def generated(self, specs: Specs) -> list[Sample]:
        guess, samples = self.search(specs, None)
        self.first_guess = self.first_guess or guess
        recipe = samples[0].origin.recipe
        size = size_of(samples[0].inputs) + size_of(samples[0].outputs)
        count = self.count(size, many=self.model.many_samples and not self.spans_ranges)
        if not any(map(varies, recipe)):
            count = 1
        require_memory(size * count * COPIES, f"{count} samples and their outputs", SMALLER)
        samples += [self.accepted(Origin(recipe, draw)) for draw in range(len(samples), count)]
        return samples[:count]

    def count(self, size: int, many: bool) -> int:
        """How many samples to take, where one has this size with its outputs."""
        if self.model.samples:
            return self.model.samples
        if self.source.info.wiring:  # each is many calls, which a large model needs seconds for
            count = 2 if self.source.info.size > LARGE_MODEL else FEWER_SAMPLES
            return count * count if many else count
        wanted = SAMPLES if size < MB else FEWER_SAMPLES
        if self.model.workers > 1:  # so that each worker can have samples of its own
            wanted = max(wanted, min(FEWER_SAMPLES * self.model.workers, 64 * MB // (size + 1)))
        affordable = max(2, int(self.budget_s / (self.slowest_s + 1e-9)))
        if many:
            return min(affordable, max(wanted, min(MANY_SAMPLES, MANY_SAMPLES_BYTES // (size + 1))))
        return wanted if wanted <= affordable else min(affordable, FEWER_SAMPLES)

    def from_files(self) -> list[Sample]:
        guess, samples = self.search(self.source.specs_around(0), 0)
        first, count = samples[0], len(self.source.given)
        size = size_of(first.inputs) + size_of(first.outputs)
        require_memory(size * count * COPIES, f"{count} samples and their outputs", SMALLER)
        samples = [first]
        for index in range(1, count):
            recipe = self.recipe(self.source.specs_around(index), guess, index)
            try:
                samples.append(self.next_file(Origin(recipe, index, index), first))
            except Rejected as error:
                raise self.no_valid_input(recipe, error, index) from None
        if self.model.twin and not any(any(self.changed(first, s)) for s in samples[1:]):
            samples += self.twins_of(first, count)
        return samples

    def twins_of(self, sample: Sample, draw: int) -> list[Sample]:
        """The mildest alterations that change the most outputs; none if the model takes none."""
        twins = []
        for alteration in ALTERATIONS:
            try:
                twin = self.attempt(replace(sample.origin, draw=draw, twin=alteration))
            except Rejected:
                continue
            if is_finite(twin.outputs) or not is_finite(sample.outputs):
                twins.append(twin)
            best = [twin for twin in twins if self.changed(sample, twin)[0] == len(sample.outputs)]
            if len(best) == self.twins:
                break
        return sorted(twins, key=lambda twin: self.changed(sample, twin), reverse=True)[
            : self.twins
        ]

    def search(self, specs: Specs, file_sample: int | None) -> tuple[Guess, list[Sample]]:
        deadline = time.monotonic() + SEARCH_BUDGET_S
        refusals: dict[Recipe, Rejected] = {}
        for guess in guesses():
            recipe = self.recipe(specs, guess, file_sample)
            if recipe in refusals:
                continue
            try:
                samples = self.vet(recipe, file_sample)
            except Rejected as error:
                refusals[recipe] = error
            except InputError:  # too large: only the first guess is one that the user asked for
                if not refusals:
                    raise
            else:
                return self.improve(specs, guess, samples, deadline)
            if len(refusals) >= 3 and time.monotonic() > deadline:
                break
        raise self.no_valid_input(*next(iter(refusals.items())), file_sample)

    def improve(
        self, specs: Specs, guess: Guess, samples: list[Sample], deadline: float
    ) -> tuple[Guess, list[Sample]]:
        """Look for values that give finite outputs, and different ones for different samples."""
        best, file_sample = (guess, samples), samples[0].origin.file_sample
        tried = {samples[0].origin.recipe}
        others = [guess._replace(floats=floats) for floats in range(len(FLOAT_RANGES))]
        for other in (*others, guess._replace(inverted_masks=True)):
            if self.merit(best[1]) == (True, True, True) or time.monotonic() > deadline:
                break
            if (recipe := self.recipe(specs, other, file_sample)) not in tried:
                tried.add(recipe)
                try:
                    candidate = other, self.vet(recipe, file_sample)
                except Rejected:
                    continue
                best = max(best, candidate, key=lambda pair: self.merit(pair[1]))
        return best

    def merit(self, samples: list[Sample]) -> tuple[bool, ...]:
        are_finite = all(is_finite(sample.outputs) for sample in samples)
        return are_finite, *map(bool, self.changed(samples[0], samples[-1]))

    def changed(self, one: Sample, other: Sample) -> tuple[int, ...]:
        """How many outputs differ clearly, and how many at all."""
        return tuple(len(differences(one.outputs, other.outputs, by)) for by in (CLEARLY, None))

    def recipe(self, specs: Specs, guess: Guess, file_sample: int | None) -> Recipe:
        given = set() if file_sample is None else set(self.source.given[file_sample])
        return RecipeBuilder(self.model, specs, self.hints, guess).recipe(given)

    def vet(self, recipe: Recipe, file_sample: int | None) -> list[Sample]:
        size = self.source.recipe_size(recipe) * COPIES
        require_memory(size, f"one sample ({sketch(recipe)})", "Use smaller shapes.")
        self.slowest_s = 0.0
        draws = range(2 if any(map(varies, recipe)) else 1)
        samples = [self.attempt(Origin(recipe, draw, file_sample)) for draw in draws]
        # A guessed range must hold at its top, or a later draw could fall outside a table.
        edge = tuple(
            replace(fill, kind="constant", values=(fill.high,))
            if fill.kind == "uniform" and isinstance(fill.high, int) and fill.reason != "--range"
            else fill
            for fill in recipe
        )
        if edge != recipe:
            self.attempt(Origin(edge, 0, file_sample))
        return samples

    def accepted(self, origin: Origin) -> Sample:
        try:
            return self.attempt(origin)
        except Rejected as error:
            raise self.no_valid_input(origin.recipe, error) from None

    def next_file(self, origin: Origin, first: Sample) -> Sample:
        """A comparison's many files are only saved here. The run that follows tries them."""
        if self.model.many_samples and not self.model.references:
            return Sample(origin, self.source.build(origin), first.outputs)
        return self.attempt(origin)

    def attempt(self, origin: Origin) -> Sample:
        inputs = self.source.build(origin)
        started = time.monotonic()
        outputs = self.run(origin, inputs)
        self.slowest_s = max(self.slowest_s, time.monotonic() - started)
        return Sample(origin, inputs, outputs)

    def no_valid_input(
        self, recipe: Recipe, error: Rejected, file_sample: int | None = None
    ) -> InputError:
        if file_sample is not None:
            source = self.model.inputs[0].path if self.model.inputs else "--prompt"
            return RejectedInput(
                f"it rejects sample {file_sample} of {source} "
                f"({sketch(recipe)}): {error} Correct that file, or add the inputs that it lacks."
            )
        if not recipe:
            return RuntimeRefusal(
                f"it takes no input, and fails on the CPU: {error} Check the model."
            )
        dynamic = [
            spec.name
            for spec in self.source.variants[0]
            if spec.shape is None or not all(isinstance(dim, int) for dim in spec.shape)
        ]
        integers = [spec.name for spec in self.source.specs if "int" in spec.dtype]
        name = (integers or [recipe[0].name])[0]
        flags = [f"--shape {name}=AxB" for name in dynamic[:3]]
        flags += [f"--range {name}=LOW:HIGH", f"--constant {name}=VALUE"]
        return RuntimeRefusal(
            f"found no valid input. With {sketch(recipe)}, the runtime said: {error} "
            f"Set {', '.join(flags)} or --input FILE."
        )


def guesses() -> Iterator[Guess]:
    for rungs in (REALISTIC, TINY):
        for integers, rung, reading in itertools.product(INTEGER_GUESSES, rungs, READINGS):
            yield Guess(Sizing(rung, reading), integers)


def sketch(recipe: Recipe) -> str:
    shown = [f"{fill.name} {show_shape(fill.shape)}" for fill in recipe[:4]]
    return ", ".join(shown) + (", ..." if recipe[4:] else "")
