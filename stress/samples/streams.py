"""A model that keeps state. Its sample holds a chunk for each step, along a new first axis."""

from collections.abc import Sequence

import numpy as np

from stress.schema.errors import InputError
from stress.schema.facts import Wiring
from stress.schema.plan import MAX_STEPS
from stress.tensors.types import Values, shapes_of

STEPS = 32


class Stream:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.ranks = wiring, wiring.streamed

    def length(self, sample: Values) -> int:
        return chunks_in(sample, self.ranks) or self.wiring.steps

    def part(self, number: int) -> int:
        return 0

    def title(self, sample: Values, number: int) -> str:
        return f"step {number + 1:,} of {self.length(sample):,}"

    def inputs(self, sample: Values, number: int, given: Values, got: Values) -> Values:
        """`given` and `got` are the inputs and the outputs of the step before."""
        state = {into: got[output] for output, into in self.wiring.pairs.items()} if number else {}
        return chunk_of(sample, self.ranks, number) | state

    def record(self, outputs: Sequence[Values]) -> Values:
        """All steps' outputs along a new first axis; only the last of one that changes shape."""
        record = dict(outputs[-1])
        for name in record:
            each = [step[name] for step in outputs]
            if len({getattr(value, "shape", None) for value in each}) == 1 and has_shape(each[0]):
                record[name] = np.stack(list(map(np.asarray, each)))
        return record

    def expected(self, record: Values, outputs: Sequence[Values]) -> list[Values]:
        """Share a record out among the steps that gave these outputs."""
        ranks = {name: np.ndim(v) for name, v in outputs[0].items() if isinstance(v, np.ndarray)}
        stacked = {name: record[name] for name in with_steps(record, ranks)}
        if (count := chunks_in(stacked, ranks)) not in (0, len(outputs)):
            raise InputError(
                f"its reference has {count:,} steps, and the episode {len(outputs):,}. Give the "
                "--steps that it was made with."
            )
        rest = by_shape({n: v for n, v in record.items() if n not in stacked}, outputs)
        return [chunk_of(stacked, ranks, number) | own for number, own in enumerate(rest)]


def has_shape(value: object) -> bool:
    return isinstance(value, np.ndarray)


def by_shape(record: Values, outputs: Sequence[Values]) -> list[Values]:
    """Each value goes to the first step that gave its shape, or else to the first that gave it."""
    shared: list[Values] = [{} for _ in outputs]
    for name, value in record.items():
        steps = [number for number, step in enumerate(outputs) if name in step] or [0]
        shape = getattr(value, "shape", None)
        fitting = (n for n in steps if getattr(outputs[n].get(name), "shape", None) == shape)
        shared[next(fitting, steps[0])][name] = value
    return shared


def with_steps(sample: Values, ranks: dict[str, int]) -> list[str]:
    return [name for name, rank in ranks.items() if getattr(sample.get(name), "ndim", 0) > rank]


def chunks_in(sample: Values, ranks: dict[str, int]) -> int:
    return max((len(np.asarray(sample[name])) for name in with_steps(sample, ranks)), default=0)


def chunk_of(sample: Values, ranks: dict[str, int], number: int) -> Values:
    chunk = dict(sample)
    for name in with_steps(sample, ranks):
        chunks = np.asarray(sample[name])
        chunk[name] = chunks[number % len(chunks), ...]
    return chunk


def joined(files: list[Values], ranks: dict[str, int]) -> list[Values]:
    """Files that hold a chunk each, all of one shape, are one stream."""
    if len(files) < 2 or chunks_in(files[0], ranks) or len(set(map(shapes_of, files))) > 1:
        return files
    names = ranks.keys() & files[0].keys()
    return [files[0] | {n: np.stack([np.asarray(file[n]) for file in files]) for n in names}]


def in_episodes(streams: list[Values], ranks: dict[str, int], steps: int | None) -> list[Values]:
    """With `steps`, a longer stream is cut into several, and a shorter one goes round again."""
    episodes, total = [], 0
    for stream in streams:
        names = with_steps(stream, ranks)
        if not names:  # one chunk, which every step takes
            names = [name for name in ranks if name in stream]
            stream = stream | {name: np.asarray(stream[name])[None] for name in names}
            count = length = steps or STEPS
        else:
            length = steps or chunks_in(stream, ranks)
            count = max(length, chunks_in(stream, ranks))
        if not (0 < count <= MAX_STEPS - total and chunks_in(stream, ranks) >= bool(names)):
            raise InputError(f"its files must hold from 1 to {MAX_STEPS:,} steps in all. Cut them.")
        total += count
        for start in range(0, count, length):
            places = np.arange(start, min(count, start + length))
            cut = {name: np.asarray(stream[name]).take(places, 0, mode="wrap") for name in names}
            episodes.append(stream | cut)
    return episodes
