"""Choose a language model's anchors. Its inputs are known, so nothing has to be searched for."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from stress.samples.choose import Chooser, Rejected, Sample, guesses
from stress.samples.media import takes_tokens
from stress.schema.facts import Origin, Recipe, varies
from stress.tensors.differences import digest
from stress.tensors.text import load_tokenizer
from stress.tensors.types import Values, shapes_of

OPENING = (
    "The lighthouse keeper climbed the stairs each night to light the lamp, and each morning she "
    "wrote in her book what she had seen out on the water. One stormy night, she saw a small boat "
    "that was drifting toward the rocks. "
)


class PromptChooser(Chooser):
    def choose(self) -> list[Sample]:
        """Only the first prompt of each length is tried, since a long one takes seconds."""
        samples, tried = list[Sample](), dict[object, Values]()
        for origin in self.origins():
            inputs = self.source.build(origin)
            if origin.twin and digest([inputs]) == digest([samples[0].inputs]):
                continue
            if (shapes := shapes_of(inputs)) not in tried:
                try:
                    tried[shapes] = self.run(origin, inputs)
                except Rejected as error:
                    raise self.no_valid_input(origin.recipe, error, origin.file_sample) from None
            samples.append(Sample(origin, inputs, tried[shapes]))
        return samples

    def origins(self) -> Iterator[Origin]:
        source, guess = self.source, next(guesses())
        self.first_guess = guess
        for number in range(len(source.given)):
            origin = Origin(self.recipe(source.specs_around(number), guess, number), number, number)
            yield origin
            if len(source.given) == 1 and self.model.twin:
                yield replace(origin, draw=1, twin=1)
        for specs in () if source.given else source.variants:
            recipe = self.recipe(specs, guess, None)
            count = self.count(0, many=self.model.many_samples and not self.spans_ranges)
            yield Origin(self.readable(recipe), 0)
            yield from (
                Origin(recipe, draw) for draw in range(1, count) if any(map(varies, recipe))
            )
        if self.spans_ranges:
            yield from self.within_ranges(self.count(0, many=True))

    def readable(self, recipe: Recipe) -> Recipe:
        """With real text in the place of random tokens, so that a person can judge the answer."""
        fills = list(recipe)
        for place, (fill, spec) in enumerate(zip(recipe, self.source.specs, strict=True)):
            if self.model.tokenizer and takes_tokens(spec) and fill.reason == "indexes a table":
                ids = load_tokenizer(self.model.tokenizer).encode(OPENING).ids
                if ids and max(ids) <= fill.high:
                    values = np.resize(ids, fill.shape).ravel().tolist()
                    fills[place] = replace(
                        fill, kind="constant", values=tuple(values), reason="text"
                    )
        return tuple(fills)
