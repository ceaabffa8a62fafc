"""A language model. Its sample is a prompt, and each step takes the token that the last chose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stress.samples.roles import Role, Roles
from stress.samples.streams import by_shape
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec, Wiring
from stress.tensors.types import Array, Values, numpy_dtype


class Text(NamedTuple):
    """What one call is to read."""

    ids: Array
    mask: Array  # of all tokens so far, those in the cache too


class Decoder:
    def __init__(self, wiring: Wiring, roles: Roles) -> None:
        self.wiring, self.roles = wiring, roles
        self.first = int(wiring.has_encoder)  # the step that reads the prompt

    def length(self, sample: Values) -> int:
        return self.wiring.steps

    def part(self, number: int) -> int:
        return min(number, len(self.roles.inputs) - 1)

    def prompt(self, sample: Values) -> Array:
        if not self.first:
            return np.asarray(sample[self.roles.ids])
        batch = len(np.asarray(next(iter(sample.values()))))
        return np.tile(self.roles.start_ids, (batch, 1))

    def context(self, sample: Values, number: int) -> int:
        """How many tokens this step attends to."""
        return int(self.prompt(sample).shape[1]) + number - self.first

    def title(self, sample: Values, number: int) -> str:
        if number < self.first:
            return "the encoder"
        return f"token {number - self.first + 1:,} (context {self.context(sample, number):,})"

    def logits(self, outputs: Values) -> Array:
        """Batch, positions and vocabulary."""
        logits = np.asarray(outputs[self.roles.logits])
        return logits.reshape(len(logits), -1, logits.shape[-1])

    def next_tokens(self, outputs: Values) -> Array:
        return np.asarray(self.logits(outputs)[:, -1:].argmax(-1))

    def tokens(self, outputs: Sequence[Values]) -> Array:
        """Those that the steps of an episode chose, for each row of the batch."""
        return np.hstack(list(map(self.next_tokens, outputs[self.first :])))

    def inputs(self, sample: Values, number: int, given: Values, got: Values) -> Values:
        """`given` and `got` are the inputs and the outputs of the step before."""
        if number < self.first:
            return dict(sample)
        ids, state = self.prompt(sample), dict(given)
        if number > self.first:
            ids = self.next_tokens(got)
            if not self.roles.has_cache:
                ids = np.hstack([np.asarray(given[self.roles.ids]), ids])
        for output, into in self.wiring.pairs.items():
            # Only the prompt's step makes the keys of the encoder's output. Later ones are dummies.
            if output in got and (number <= self.first + 1 or "encoder" not in into):
                state[into] = got[output]
        return self.feed(
            sample, number, self.text(sample, ids, self.context(sample, number)), state
        )

    def in_one_pass(self, sample: Values, tokens: Array, first_inputs: Values) -> Values:
        """The inputs of the prompt's step, but for the prompt and these tokens after it."""
        ids = np.hstack([self.prompt(sample), tokens])
        return self.feed(sample, self.first, self.text(sample, ids, ids.shape[1]), first_inputs)

    def text(self, sample: Values, ids: Array, context: int) -> Text:
        mask = np.ones((len(ids), context), np.int64)
        if not self.first and self.roles.mask in sample:  # the user's prompts may be padded
            own = np.asarray(sample[self.roles.mask])
            mask[:, : own.shape[1]] = own
        return Text(ids, mask)

    def feed(self, sample: Values, number: int, text: Text, state: Values) -> Values:
        inputs: Values = {}
        for spec, role in self.roles.inputs[self.part(number)]:
            if role in ("cache", "encoded") and spec.name in state:
                inputs[spec.name] = state[spec.name]
            elif role == "given":
                inputs[spec.name] = sample[spec.name]
            else:
                value = self.derived(spec, role, text, sample, state)
                inputs[spec.name] = np.array(value, numpy_dtype(spec.dtype), order="C")
        return inputs

    def derived(
        self, spec: TensorSpec, role: Role, text: Text, sample: Values, state: Values
    ) -> Array:
        (batch, count), rank = text.ids.shape, len(spec.shape or ())
        context = text.mask.shape[1]
        match role:
            case "ids":
                return text.ids
            case "mask":
                return text.mask
            case "positions":
                positions = np.maximum(text.mask.cumsum(1) - 1, 0)[:, -count:]
                return np.asarray(positions[0] if rank == 1 else positions)
            case "types":
                return np.zeros_like(text.ids)
            case "cache":
                return np.zeros([batch if n is None else n for n in self.roles.empty[spec.name]])
            case "encoder mask":
                encoded = np.asarray(next(v for n, v in state.items() if "encoder" in n))
                own = (np.asarray(v) for n, v in sample.items() if "mask" in n)
                return next(own, np.ones((batch, encoded.shape[-2])))
            case "last index":
                return np.asarray(text.mask.sum(1) - 1) if rank else np.asarray(context - 1)
        counts = {"uses cache": context > count, "total": context, "cached": context - count}
        return np.full([1] * rank, counts[role])

    def record(self, outputs: Sequence[Values]) -> Values:
        """What one pass over the whole text would give: all logits, and the last cache."""
        record: Values = {}
        for number, step in enumerate(outputs):
            is_later = number > self.first
            record |= {n: v for n, v in step.items() if not (is_later and "encoder" in n)}
        if self.roles.has_cache and self.roles.logits in record:
            record[self.roles.logits] = np.hstack(list(map(self.logits, outputs[self.first :])))
        return record

    def expected(self, record: Values, outputs: Sequence[Values]) -> list[Values]:
        """Share a record out among the steps that gave these outputs."""
        name, start = self.roles.logits, 0
        if np.ndim(np.asarray(record.get(name))) == 3:
            steps = outputs[self.first :] if self.roles.has_cache else outputs[-1:]
            extra = self.logits(record).shape[1] - sum(self.logits(s).shape[1] for s in steps)
            if extra > 0:
                raise InputError(
                    f"its reference has {extra:,} more tokens than the episode. Give --new-tokens "
                    f"{len(outputs) - self.first + extra}, and the prompts that it was made with."
                )
        if name not in record or not self.roles.has_cache:
            return by_shape(record, outputs)
        shared = by_shape({n: v for n, v in record.items() if n != name}, outputs)
        logits = np.atleast_2d(np.asarray(record[name]))
        for own, step in list(zip(shared, outputs, strict=True))[self.first :]:
            end = start + self.logits(step).shape[1]
            if not start or start < logits.shape[1]:  # a reference may cover only the prompt
                part = logits[:, start:end] if logits.ndim == 3 else logits
                own[name] = part[:, 0] if part.ndim > np.asarray(step[name]).ndim else part
            start = end
        return shared
