"""Raw files, whose shapes come from the model and from their size."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from stress.schema.errors import InputError
from stress.schema.facts import Dim, TensorSpec
from stress.schema.plan import Shape
from stress.schema.units import show_shape
from stress.tensors.types import Values, from_raw, raw_size

SEPARATED = re.compile(r"[\w.\]][,;\s]")
IN_NUMBERS = re.compile(r"[-+.\deE,;:\s\[\]{}]")


def split_raw(data: bytes, specs: Sequence[TensorSpec]) -> Values:
    values: Values = {}
    start = 0
    for spec, shape in zip(specs, raw_shapes(len(data), specs), strict=True):
        end = start + raw_size(spec.dtype, shape)
        values[spec.name] = from_raw(memoryview(data)[start:end], spec.dtype, shape)
        start = end
    return values


def raw_shapes(size: int, specs: Sequence[TensorSpec]) -> list[Shape]:
    """The shapes with which these tensors, one after another, fill `size` bytes exactly."""
    for spec in specs:
        if spec.containers or spec.dtype == "string":
            raise InputError(f"a raw file cannot hold {spec.name!r}. Use .json, .npz or .pb.")
    declared = [(None,) if spec.shape is None else spec.shape for spec in specs]
    keys = [
        [free_key(spec, axis, dim) for axis, dim in enumerate(shape)]
        for spec, shape in zip(specs, declared, strict=True)
    ]
    free = {key for shape in keys for key in shape if isinstance(key, str)}
    if len(free) > 1:  # one unknown can be solved for; the batch is the one to give up
        free -= {shape[0] for shape in keys if len(shape) > 1}
    wanted = ", ".join(f"{s.name} {s.dtype} {show_shape(s.shape)}" for s in specs)
    if len(free) > 1:
        raise InputError(f"its size cannot settle the shape of {wanted}. Give --shape or --dim.")

    def shapes(unknown: int) -> list[Shape]:
        return [
            tuple(key if isinstance(key, int) else unknown if key in free else 1 for key in shape)
            for shape in keys
        ]

    def total(unknown: int) -> int:
        return sum(map(raw_size, (spec.dtype for spec in specs), shapes(unknown)))

    solved = max(1, bisect_left(range(8 * size + 1), size, key=total)) if free else 1
    if total(solved) != size:
        raise InputError(
            f"expected {total(solved):,} bytes ({wanted}), found {size:,}. "
            "Check the file's type and shape."
        )
    return shapes(solved)


def free_key(spec: TensorSpec, axis: int, dim: Dim) -> int | str:
    if dim is None:
        return f"{spec.name}/{axis}" if axis else "/batch"
    return dim


def read_binary(path: Path, said_to_be_raw: bool) -> bytes:
    """Refuse text, which would be read as numbers whenever its size happened to fit."""
    data = path.read_bytes()
    if is_text(data[:4096], said_to_be_raw):
        remedy = "" if said_to_be_raw else ", or end its name in .bin if it really is raw"
        raise InputError(f"it holds text, not raw values. Save it as .json or .npy{remedy}.")
    return data


def is_text(start: bytes, said_to_be_raw: bool) -> bool:
    encoding = (
        "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    )
    text = start.decode(encoding, errors="replace").rstrip("\ufffd")
    if "\ufffd" in text or not "".join(text.split()).isprintable() or not SEPARATED.search(text):
        return False
    if not said_to_be_raw:
        return len(text) >= 4
    # Bytes of a dim picture can be printable, so a name that says raw takes more to overrule.
    numeric = len(IN_NUMBERS.findall(text)) / len(text)
    return len(text) >= 7 and (numeric == 1 or (numeric > 0.5 and text.endswith(("\n", "}", "]"))))
