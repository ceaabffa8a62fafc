"""Build a model's samples from its files and its seed. Nothing here runs the model."""

import math
import zlib
from typing import Any

import numpy as np
from msgspec.structs import replace

from stress.samples.draw import altered, draw_value, generator
from stress.samples.media import Converter, takes_tokens
from stress.samples.overrides import Specs, variants, with_shapes
from stress.samples.recipes import CONTROL_SIZE
from stress.samples.streams import chunk_of, in_episodes, joined
from stress.schema.errors import InputError
from stress.schema.facts import ModelInfo, Origin, Recipe, TensorSpec
from stress.schema.plan import ModelPlan
from stress.schema.units import counted
from stress.tensors.conform import as_array, conform_input, conform_reference
from stress.tensors.files import list_files, read_inputs, read_outputs, reading
from stress.tensors.types import Value, Values, copied, raw_size


class SampleSource:
    def __init__(self, model: ModelPlan, info: ModelInfo, seed: int) -> None:
        self.model, self.info, self.specs = model, info, info.sample_inputs
        self.key = [seed, zlib.crc32(model.name.encode())]
        self.variants = variants(model, self.specs)
        self.streamed = info.wiring.streamed if info.wiring else {}
        self.converter = Converter(model, self.variants[0], info.wiring)
        self.files = 0  # samples as they were read, before any became the steps of a stream
        self.given = self._read_inputs() if model.inputs and self.specs else self._read_prompts()
        if self.given and len(self.variants) > 1:
            given = "input files" if model.inputs else "prompts"
            raise InputError(f"{given} bring their own shapes. Drop the list or range of shapes.")

    def _read_prompts(self) -> list[Values]:
        specs = {spec.name: spec for spec in self.variants[0]}
        has_tokens = any(map(takes_tokens, self.specs))
        if not (has_tokens and (self.model.tokenizer or "--prompt" not in self.model.shared_names)):
            return []
        texts = map(self.converter.text, self.model.prompts)
        return [{n: copied(conform_input(v, specs[n])) for n, v in t.items()} for t in texts]

    def _read_inputs(self) -> list[Values]:
        specs = {spec.name: spec for spec in self.variants[0]}
        entries = list_files(self.model.inputs, self.model.name, "input")
        samples: list[Values] = []
        for found in read_inputs(entries, self.variants[0], self.converter.read):
            samples.append({})
            for name, (path, content) in found.items():
                with reading(path):
                    samples[-1][name] = copied(self._conformed(content, specs[name]))
        self.files = len(samples)
        if self.streamed:
            streams = joined(samples, self.streamed)
            are_whole = len(streams) == self.files
            samples = in_episodes(streams, self.streamed, self.model.steps)
            if self.model.references and are_whole and len(samples) > self.files:
                raise InputError(
                    "--steps cuts its streams into parts that each begin with an empty state, "
                    "and their references are of whole streams. Drop --steps."
                )
        if self.model.references:  # they were made without the optional inputs that are left out
            absent = dict.fromkeys(
                n for n, spec in specs.items() if "optional" in spec.containers[:1]
            )
            samples = [absent | sample for sample in samples]
        return samples

    def _conformed(self, content: Any, spec: TensorSpec) -> Value:
        if spec.name in self.streamed and as_array(content, spec).ndim > self.streamed[spec.name]:
            spec = replace(spec, shape=(None, *(spec.shape or ())))
        return conform_input(content, spec)

    def specs_around(self, file_sample: int) -> Specs:
        """The inputs, sized to agree with the tensors that a file gives."""
        given = chunk_of(self.given[file_sample], self.streamed, 0)
        shapes = {name: v.shape for name, v in given.items() if isinstance(v, np.ndarray)}
        return with_shapes(self.variants[0], shapes, {})

    def build(self, origin: Origin) -> Values:
        given = {} if origin.file_sample is None else self.given[origin.file_sample]
        if origin.twin:
            first = chunk_of(given, self.streamed, 0)
            sizes = {name: getattr(value, "size", math.inf) for name, value in first.items()}
            given = {
                name: value
                if sizes[name] <= CONTROL_SIZE < max(sizes.values())
                else copied(altered(value, origin.twin))
                for name, value in given.items()
            }
        drawn = {name: copied(value) for name, value in self.draw(origin).items()}
        return {spec.name: (given | drawn)[spec.name] for spec in self.specs}

    def draw(self, origin: Origin) -> Values:
        """Only the inputs that no file gives."""
        rng = generator(*self.key, origin.draw)
        return {
            fill.name: draw_value(fill, spec, rng)
            for fill, spec in zip(origin.recipe, self.specs, strict=True)
            if fill.kind != "file"
        }

    def recipe_size(self, recipe: Recipe) -> int:
        pairs = zip(recipe, self.specs, strict=True)
        return sum(raw_size(spec.dtype, fill.shape) for fill, spec in pairs)

    def read_references(self, outputs: list[Values]) -> list[Values]:
        """The expected outputs for the samples that gave these. Raw files take their shapes."""
        specs = {spec.name: spec for spec in self.info.outputs}
        seen = []
        for name, spec in specs.items():
            shapes = {getattr(values[name], "shape", None) for values in outputs}
            seen.append(replace(spec, shape=shapes.pop()) if len(shapes) == 1 else spec)
        entries = list_files(self.model.references, self.model.name, "output")
        found = read_outputs(entries, seen, len(outputs))
        if len(found) != len(outputs):
            raise InputError(
                f"{self.model.references[0].path}: expected {counted(len(outputs), 'reference')}, "
                f"one for each input sample, found {len(found)}. Give them in pairs."
            )
        references: list[Values] = []
        for sample, actual in zip(found, outputs, strict=True):
            references.append({})
            for name, (path, content) in sample.items():
                with reading(path):
                    references[-1][name] = conform_reference(content, specs[name], actual[name])
        return references
