"""What one worker calls next. It knows nothing of time, and the worker nothing of samples.

A round has two parts. First each of a batch of new inputs runs once. Then each runs again, in
another order and between anchors. With no new inputs, a round is anchors alone.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np

from stress.runtime.session import Session, call_each
from stress.samples.decoding import Decoder
from stress.schema.facts import FIRST_NEW
from stress.workload.batches import DrawnBatch, make_batch
from stress.workload.call import Call
from stress.workload.calls import CallMaker
from stress.workload.checker import Checker
from stress.workload.episode_batch import EpisodeBatch
from stress.workload.episodes import Step, steps_of
from stress.workload.session_baselines import SessionBaselines

# What the measuring loop unpacks. A plain tuple, since a named one takes longer to unpack.
LoopItem = tuple[int, Callable[[], object] | None, Callable[[], object], Callable[[], object], Call]
Part = Literal["anchors", "firsts", "repeats"]

ROUNDS_PER_SHUFFLE = 8  # the inputs are others in each round, even where the order is not


class CallSequence:
    def __init__(
        self,
        checker: Checker,
        worker: int,
        batch_size: int,
        anchors_per_repeat: int,
        note_shape: Callable[[int], None],
        as_prompts_time: Callable[[Callable[[], object]], object],
    ) -> None:
        self.workload, self.batch_size, self.note_shape = checker.workload, batch_size, note_shape
        self.as_prompts_time = as_prompts_time
        # With anchors of its own, a worker cannot be handed a right answer that another left.
        every, workers = self.workload.rotated, checker.model.workers
        self.episodes = every[worker::workers] if len(every) >= 2 * workers else every
        self.own_baselines = None
        if checker.model.on_device:
            self.own_baselines = SessionBaselines(checker, self.episodes)
            self.episodes = self.own_baselines.episodes
        self.maker = CallMaker(checker, steps_of(self.episodes))
        self.rng = np.random.default_rng([*self.workload.source.key, worker, 2])
        self.batch: DrawnBatch | None = None
        if source := self.workload.new_inputs:
            kind = EpisodeBatch if self.workload.stepper else make_batch
            self.batch = kind(self.maker, source, batch_size)
        # The episodes that `order` picks from: the anchors, then each new input twice.
        self.table: list[tuple[LoopItem, ...]] = []
        self.part: Part = "anchors"
        self.order: list[int] = []
        self.items: list[LoopItem] = []
        self.upcoming: Iterator[LoopItem] = iter(())
        self.count = 0  # of new inputs in this round, where each step of an episode is one
        self.coming_anchors: list[int] = []
        self.last_anchor, self.anchors_per_repeat = -1, anchors_per_repeat
        self.last_repeats: tuple[list[int], list[LoopItem]] = [], []
        self.shuffled_for = 0  # more rounds

    @property
    def done(self) -> int:
        """Calls of this part that have been made."""
        return len(self.items) - operator.length_hint(self.upcoming)

    @property
    def is_spent(self) -> bool:
        return not operator.length_hint(self.upcoming)

    def follow(self, sample: int) -> None:
        """Do not begin with this sample, whose answer may lie in the runtime's own buffers."""
        samples = [episode.steps[0].sample for episode in self.episodes]
        self.last_anchor = samples.index(sample) if sample in samples else -1

    def bind(self, session: Session, done: int = 0) -> None:
        """Make the calls for this session, and go on after `done` of the part's calls."""

        def item_for(step: Step) -> LoopItem:
            call = self.maker.call(session, step)
            return self.item(self.own_baselines.watching(call) if self.own_baselines else call)

        self.table = [tuple(map(item_for, episode.steps)) for episode in self.episodes]
        if self.batch:
            self.batch.bind(session)
            self.list_batch(self.batch)
        self.start(self.part, self.order)
        self.upcoming = iter(self.items[done:])

    def release(self) -> int:
        """Let go of the session. Returns how many of the part's calls were made."""
        done, self.table, self.items, self.upcoming = self.done, [], [], iter(())
        self.last_repeats = [], []
        self.maker.carrier.forget()
        if self.batch:
            self.batch.release()
        return done

    def start_anchors(self) -> None:
        self.count = 0
        calls = (self.anchors_per_repeat + 2) * self.batch_size
        self.start("anchors", self.anchors(1 + (calls - 1) // len(self.episodes[0].steps)))

    def start_firsts(self, session: Session, batch: int, count: int) -> None:
        assert self.batch
        if self.batch.draw(session, batch, count):
            self.list_batch(self.batch)
        self.count, first = count, len(self.episodes)
        self.start("firsts", list(range(first, first + count)))

    def cut_firsts(self) -> None:
        """A step has failed, and those after it have nothing to go on from."""
        self.count = self.done
        self.order, self.items, self.upcoming = (
            self.order[: self.count],
            self.items[: self.count],
            iter(()),
        )

    def start_repeats(self) -> None:
        order, items = self.last_repeats
        if self.shuffled_for and len(order) == self.count * (self.anchors_per_repeat + 1):
            self.shuffled_for -= 1
            self.part, self.order, self.items, self.upcoming = "repeats", order, items, iter(items)
        else:
            self.start("repeats", self.shuffled_repeats())
            # A short order would soon be all the same, and costs little to make.
            self.shuffled_for = ROUNDS_PER_SHUFFLE if self.count >= 16 * len(self.episodes) else 0
            self.last_repeats = self.order, self.items

    def shuffled_repeats(self) -> list[int]:
        if self.workload.stepper:
            return self.shuffled_episodes()
        order = np.empty((self.count, self.anchors_per_repeat + 1), np.int64)
        order[:, :-1] = np.reshape(
            self.anchors(self.count * self.anchors_per_repeat), (self.count, -1)
        )
        order[:, -1] = self.first_repeat + self.rng.permutation(self.count)
        return order.ravel().tolist()

    def shuffled_episodes(self) -> list[int]:
        assert self.batch
        length, end, order = self.batch.length, self.first_repeat + self.count, list[int]()
        for start in self.rng.permutation(range(self.first_repeat, end, length)).tolist():
            order += *self.anchors(self.anchors_per_repeat), *range(start, min(end, start + length))
        return order

    def start_last_repeats(self) -> None:
        """Only what it takes to leave no new input unchecked."""
        stand_alone = not self.workload.stepper
        places = sorted(self.unrepeated(), reverse=stand_alone)
        self.count = self.done if self.part == "firsts" else self.count
        between = self.anchors(bool(places) and stand_alone)
        self.start("repeats", [*between, *(self.first_repeat + n for n in places)])

    def start(self, part: Part, order: list[int]) -> None:
        self.part, self.order = part, order
        self.items = list(chain.from_iterable(map(self.table.__getitem__, order)))
        self.upcoming = iter(self.items)

    def unrepeated(self) -> list[int]:
        """The places of the new inputs that have run only once."""
        if self.part == "firsts":
            return list(range(self.done))
        assert self.batch
        new = (item[-1].step for item in self.items[self.done :] if item[0] >= FIRST_NEW)
        return list(map(self.batch.place_of, new))

    def last_call(self) -> Call:
        return self.items[self.done - 1][-1]

    def previous_step(self) -> Step | None:
        """That of the call before the one that was made last."""
        return self.items[self.done - 2][-1].step if self.done > 1 else None

    def anchor_calls(self) -> Iterator[Call]:
        return (item[-1] for episode in self.table[: len(self.episodes)] for item in episode)

    @property
    def first_repeat(self) -> int:
        return len(self.episodes) + (len(self.batch.firsts) if self.batch else 0)

    def stop_binding(self) -> None:
        """For new inputs whose outputs turn out to differ in shape."""
        assert self.batch
        self.batch.release()
        self.batch = make_batch(self.maker, self.batch.source, self.batch_size, may_bind=False)

    def list_batch(self, batch: DrawnBatch) -> None:
        self.last_repeats = [], []
        self.table[len(self.episodes) :] = [
            (self.item(c),) for c in (*batch.firsts, *batch.repeats)
        ]

    def item(self, call: Call) -> LoopItem:
        before = call.before
        if classes := self.workload.shape_classes:
            note = partial(self.note_class_of, call.step)
            if not self.workload.stepper:
                note = partial(self.note_shape, classes.classify(call.step.inputs, 0))
            before = partial(call_each, (before, note)) if before else note
        differs = call.differs
        if (
            isinstance(stepper := self.workload.stepper, Decoder)
            and call.step.number <= stepper.first
        ):
            differs = partial(self.as_prompts_time, differs)
        return call.step.sample, before, call.run, differs, call

    def note_class_of(self, step: Step) -> None:
        self.note_shape(step.shape_class)

    def anchors(self, count: int) -> list[int]:
        while len(self.coming_anchors) < count:
            after = self.coming_anchors[-1] if self.coming_anchors else self.last_anchor
            self.coming_anchors += shuffles(len(self.episodes), count, after, self.rng)
        taken, self.coming_anchors = self.coming_anchors[:count], self.coming_anchors[count:]
        self.last_anchor = taken[-1] if taken else self.last_anchor
        return taken


def shuffles(size: int, least: int, after: int, rng: np.random.Generator) -> list[int]:
    """Shuffles of range(size), one after another, in which no number follows itself."""
    if size < 3:
        return [(after + 1 + n) % size for n in range(2 * least)]
    rows = rng.permuted(np.tile(np.arange(size), (least // size + 1, 1)), axis=1)
    repeats = rows[:, 0] == np.append(after, rows[:-1, -1])
    rows[repeats, :2] = rows[repeats, 1::-1]
    return rows.ravel().tolist()
