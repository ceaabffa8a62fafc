"""Measure how far one output of two models agrees, sample by sample."""

import re

import numpy as np

from stress.schema.answers import Agreement
from stress.tensors.types import Array, widened

ERRORS_KEPT = 20_000  # of each sample, for the percentiles
LARGEST = float(np.finfo(np.float32).max)  # for another shape, or NaN or infinity on one side
SCORES, FEATURES = "logit|prob|score|class|softmax|pred", "embed|hidden|feature|pool|state|box"
LABELS = "label|class|ind|ids|mask|seg"  # in 8 or 16 bits, other integers are pixels or quantized
MASKED = -5000.0  # a score below this rules its class out
FEW_CLASSES = 32


class AgreementMeter:
    def __init__(self, output: str) -> None:
        self.output = output
        self.cosines: list[float] = []
        self.errors: list[Array] = []
        self.largest_error = 0.0
        self.squares = np.zeros(2)  # summed over all values, for each model
        self.samples = self.other_shapes = self.choices = self.top1 = 0
        self.top5, self.has_top5 = 0, False  # among five classes or fewer, it says nothing
        self.answers: set[object] = set()  # the first model's, up to two

    def add(self, first: Array, second: Array, same_form: bool = True) -> None:
        self.samples += 1
        are_whole = first.itemsize > 2 or bool(re.search(LABELS, self.output.lower()))
        are_labels = first.dtype.kind in "OUb" or (first.dtype.kind in "iu" and are_whole)
        if first.shape != second.shape or not same_form:
            self.other_shapes += 1
            self.largest_error = LARGEST
            self.cosines += [] if are_labels else [0.0]
            axis = class_axis(self.output, first.shape)
            if are_labels:
                self.choices += max(1, first.size)
            elif axis is not None:
                self.choices += first.size // first.shape[axis]
        elif are_labels:
            self.note_answer(first)
            self.choices += first.size
            self.top1 += int(np.count_nonzero(first == second))
        elif first.size:
            self.add_numbers(widened(first).astype(np.float64), widened(second).astype(np.float64))

    def add_numbers(self, first: Array, second: Array) -> None:
        # A mask's infinity or huge value that both have would hide all the rest.
        is_shared = ~np.isfinite(first) & ((first == second) | (np.isnan(first) & np.isnan(second)))
        if (axis := class_axis(self.output, first.shape)) is not None:
            self.add_choices(np.moveaxis(first, axis, -1), np.moveaxis(second, axis, -1))
            is_shared |= (np.maximum(first, second) < MASKED) & (first.max() > MASKED)
        one, other = first[~is_shared], second[~is_shared]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.abs(one - other), nan=LARGEST, posinf=LARGEST)
            cosine = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
            self.squares += one @ one, other @ other
        if first.size > 1:  # of single values, it would only say that they have one sign
            self.cosines.append(min(1.0, float(np.nan_to_num(cosine))) if errors.any() else 1.0)
        self.largest_error = max(self.largest_error, float(errors.max(initial=0)))
        picks = np.random.default_rng(0).integers(max(1, errors.size), size=ERRORS_KEPT)
        self.errors.append(errors[picks] if errors.size > ERRORS_KEPT else errors)

    def add_choices(self, first: Array, second: Array) -> None:
        best = first.argmax(-1)[..., None]
        self.note_answer(best)
        self.choices += best.size
        self.top1 += int(np.count_nonzero(best[..., 0] == second.argmax(-1)))
        # Ties count against it, or a constant output would always agree.
        rivals = np.count_nonzero(~(second < np.take_along_axis(second, best, -1)), -1)
        self.top5 += int(np.count_nonzero((rivals <= 5) | (best[..., 0] == second.argmax(-1))))
        self.has_top5 |= first.shape[-1] > 5

    def note_answer(self, classes: Array) -> None:
        if len(self.answers) < 2:
            self.answers.update(np.unique(classes)[:2].tolist())

    def result(self) -> Agreement:
        errors = np.concatenate([np.zeros(0), *self.errors])
        first, second = self.squares
        p50, p99 = np.percentile(errors, [50, 99]).tolist() if errors.size else (None, None)
        return Agreement(
            self.output,
            self.samples,
            float(np.mean(self.cosines)) if self.cosines else None,
            min(self.cosines, default=None),
            self.top1 / self.choices if self.choices else None,
            self.top5 / self.choices if self.has_top5 else None,
            self.choices,
            p50,
            p99,
            self.largest_error if errors.size else None,
            self.other_shapes,
            len(self.answers) == 1 < self.choices,
            float(np.sqrt(second / first)) if first and np.isfinite(first + second) else None,
        )


def class_axis(name: str, shape: tuple[int, ...]) -> int | None:
    """The axis along which an output scores classes, if it seems to."""
    is_named = re.search(SCORES, name.lower())
    if is_named and len(shape) >= 4 and shape[1] > 1:  # a class for each pixel
        comes_last = shape[1] == shape[2] != shape[-1] or shape[-1] < FEW_CLASSES < min(shape[1:3])
        if not comes_last:
            return 1
    is_row = len(shape) <= 2 and not re.search(FEATURES, name.lower())
    return -1 if shape and shape[-1] > 1 and (is_named or is_row) else None
