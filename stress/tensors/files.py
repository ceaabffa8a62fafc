"""Turn the files and folders that a user names into samples.

The k-th value found for each tensor belongs to sample k. An input found once serves all samples.
"""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from google.protobuf.message import DecodeError

from stress.schema.errors import InputError, accessing, suggest
from stress.schema.facts import TensorSpec
from stress.schema.plan import EVERY_TENSOR, TensorFile, safe_file_name
from stress.schema.units import counted
from stress.tensors.conform import as_stored
from stress.tensors.formats import MEDIA, NOT_TENSORS, READERS, SMALLER, UNNAMED
from stress.tensors.raw import raw_shapes, read_binary, split_raw
from stress.tensors.types import require_memory

Side = Literal["input", "output"]
# From a picture, sound or text, and the input that it was named for, to tensors by name.
Media = Callable[[Path, TensorSpec | None], Mapping[str, Any]]
MAX_SAMPLES = 100_000
CLUTTER = re.compile(r"\..*|thumbs\.db|desktop\.ini|__macosx|.*\.(md|onnx|ort)", re.IGNORECASE)
UNREADABLE = (ValueError, TypeError, KeyError, EOFError, OverflowError, MemoryError, RuntimeError)


class Found(NamedTuple):
    """A tensor as read, not yet fitted to the model."""

    path: Path
    content: Any


class Entry(NamedTuple):
    path: Path
    tensor: str | None
    in_folder: bool


def list_files(given: Sequence[TensorFile], model: str, side: Side) -> list[Entry]:
    entries = []
    for item in given:
        path = Path(item.path)
        with accessing(path):
            if (recorded := path / safe_file_name(model) / f"{side}s").is_dir():
                path = recorded
            elif recorded.parent.is_dir() and (recorded.parent / "inputs").is_dir():
                raise InputError(f"{recorded.parent}: it has no {side}s/. Record it again.")
            elif others := [folder.parent.name for folder in path.glob("*/inputs")]:
                raise InputError(
                    f"{path}: it has no recorded {side}s for this model. {suggest(model, others)}"
                )
            files = files_in(path, side) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: no {side} files in this folder. Check the path.")
        entries += [Entry(file, item.tensor, file != path) for file in files]
    size = 0
    for entry in entries:
        with accessing(entry.path):
            size += entry.path.stat().st_size
    require_memory(size, f"{model}: the {side} files", SMALLER)
    return entries


def files_in(folder: Path, side: Side) -> list[Path]:
    """The files of a folder and of its subfolders, in the order that people number them."""
    children = visible(folder)
    if data_sets := [child for child in children if child.name.startswith("test_data_set_")]:
        children = data_sets
    files = [f for child in children for f in (visible(child) if child.is_dir() else [child])]
    # Beside other files, a text is a note about them.
    files = [file for file in files if file.suffix.lower() != ".txt"] or files
    if len(files) > MAX_SAMPLES:
        raise InputError(f"{folder}: over the limit of {MAX_SAMPLES:,} files. {SMALLER}")
    # Inputs and outputs may lie side by side, as they do in a test case.
    own, other = ("input", "output") if side == "input" else ("output", "input")
    if data_sets or any(re.fullmatch(rf"{own}_\d+", file.stem) for file in files):
        return [file for file in files if not re.fullmatch(rf"{other}_\d+", file.stem)]
    return files


def visible(folder: Path) -> list[Path]:
    children = [child for child in folder.iterdir() if not CLUTTER.fullmatch(child.name)]
    return sorted(children, key=lambda c: re.sub(r"\d+", lambda n: n[0].zfill(20), c.name))


def read_all(
    entries: Sequence[Entry], specs: Sequence[TensorSpec], side: Side, media: Media | None = None
) -> list[dict[str, Found]]:
    """What each file holds."""
    files, size = [], 0
    for position, entry in enumerate(entries):
        # Files with no names that come one for each tensor follow the model's order.
        in_order = specs[position] if len(entries) == len(specs) else None
        with reading(entry.path):
            found = read_entry(entry, specs, side, in_order, media)
            size += sum(getattr(content, "nbytes", 0) for content in found.values())
            require_memory(size, "with it, the samples", SMALLER)
        files.append({name: Found(entry.path, content) for name, content in found.items()})
    return files


def by_tensor(files: Iterable[dict[str, Found]]) -> dict[str, list[Found]]:
    columns: dict[str, list[Found]] = defaultdict(list)
    for file in files:
        for name, found in file.items():
            columns[name].append(found)
    return columns


def read_inputs(
    entries: Sequence[Entry], specs: Sequence[TensorSpec], media: Media | None = None
) -> list[dict[str, Found]]:
    files = read_all(entries, specs, "input", media)
    if specs and not all(files):
        raise InputError(f"{entries[files.index({})].path}: it holds no tensor. Remove it.")
    columns = by_tensor(files)
    count = max(map(len, columns.values()), default=0)
    for name, column in columns.items():
        if len(column) not in (1, count):
            raise InputError(
                f"{column[0].path}: {name!r} is given {len(column)} times for {count} samples. "
                "Give it once, or once for each sample."
            )
    return [{name: c[k % len(c)] for name, c in columns.items()} for k in range(count)]


def read_outputs(
    entries: Sequence[Entry], specs: Sequence[TensorSpec], samples: int
) -> list[dict[str, Found]]:
    """An expected output belongs to the sample that it came with, and others may lack it."""
    files = read_all(entries, specs, "output")
    groups: dict[Path, list[dict[str, Found]]] = defaultdict(list)
    for entry, file in zip(entries, files, strict=True):
        groups[entry.path.parent].append(file)
    columns = by_tensor(files)
    lengths = set(map(len, columns.values()))
    if lengths == {samples}:
        return [{name: column[k] for name, column in columns.items()} for k in range(samples)]
    names_its_tensors = (
        entry.path.suffix.lower() in (".npz", ".json")
        and not (entry.tensor or named_by_file(entry.path, specs, "output"))
        for entry in entries
    )
    if all(names_its_tensors) and (len(files) == samples or len(lengths) != 1):
        return files
    in_subfolders = [by_tensor(group) for group in groups.values()]
    once_each = all(len(column) == 1 for group in in_subfolders for column in group.values())
    if once_each and all(entry.in_folder and not entry.tensor for entry in entries):
        return [{name: column[0] for name, column in group.items()} for group in in_subfolders]
    if len(lengths) > 1:
        name, column = min(columns.items(), key=lambda pair: len(pair[1]))
        raise InputError(
            f"{column[0].path}: {name!r} is given {counted(len(column), 'time')} for {samples} "
            "samples, and nothing says for which. Give it for each, or use a folder per sample."
        )
    return [{name: c[k] for name, c in columns.items()} for k in range(max(lengths, default=0))]


def read_entry(
    entry: Entry,
    specs: Sequence[TensorSpec],
    side: Side,
    in_order: TensorSpec | None,
    media: Media | None,
) -> dict[str, Any]:
    if entry.tensor == EVERY_TENSOR:
        return split_raw(
            read_binary(entry.path, said_to_be_raw=True), [as_stored(spec) for spec in specs]
        )
    by_name = {spec.name: spec for spec in specs}
    if entry.tensor is not None and entry.tensor not in by_name:
        raise unknown(entry.tensor, by_name, side)
    named = by_name[entry.tensor] if entry.tensor else named_by_file(entry.path, specs, side)
    suffix = entry.path.suffix.lower()
    if media and suffix in MEDIA:
        return dict(media(entry.path, named))
    if suffix not in READERS:
        if suffix in NOT_TENSORS:
            formats = ", ".join((".bin", *READERS, *(sorted(MEDIA) if media else ())))
            raise InputError(f"not a format that can be read. Convert it to one of {formats}.")
        return read_raw(entry, specs, named, in_order)
    target = named or in_order or (specs[0] if len(specs) == 1 else None)
    found = READERS[suffix](entry.path, target)
    if len(found) == 1 and target:
        ((label, content),) = found.items()
        # Exporters put all sorts of names inside .pb files, and numpy.savez invents arr_0.
        if entry.tensor or (label not in by_name and (suffix == ".pb" or label in ("", "arr_0"))):
            return {target.name: content}
    if list(found) == [f"arr_{k}" for k in range(len(specs))] and "arr_0" not in by_name:
        return dict(zip(by_name, found.values(), strict=True))
    for name in found:
        if name == UNNAMED:
            raise InputError(
                f"it holds one tensor, and the model has {len(specs)} {side}s. Say which, as "
                f"NAME={entry.path.name}. {suggest('', by_name)}"
            )
        if name not in by_name:
            raise unknown(name, by_name, side)
    if not found and specs and suffix == ".json":
        raise InputError(f"it names no {side}. {suggest('', by_name)}")
    return found


def named_by_file(path: Path, specs: Sequence[TensorSpec], side: Side) -> TensorSpec | None:
    numbered = re.fullmatch(rf"{side}_(\d+)", path.stem)
    by_place = specs[int(numbered[1])] if numbered and int(numbered[1]) < len(specs) else None
    by_name = next((spec for spec in specs if spec.name == path.stem), None)
    return by_place if path.suffix.lower() == ".pb" and by_place else by_name or by_place


def read_raw(
    entry: Entry, specs: Sequence[TensorSpec], named: TensorSpec | None, in_order: TensorSpec | None
) -> dict[str, Any]:
    data = read_binary(entry.path, entry.path.suffix.lower() in (".bin", ".raw"))
    if data.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        raise InputError("it is a numpy file, not raw values. End its name in .npy or .npz.")
    single = named or in_order
    readings = [[as_stored(single)]] if single else []
    if not entry.tensor:
        # input.bin may hold all inputs although one of them is called "input".
        readings.append([as_stored(spec) for spec in specs])
    # In a folder, a file that can be a whole sample is one.
    for reading_as in readings[:: -1 if entry.in_folder and not named else 1]:
        try:
            raw_shapes(len(data), reading_as)
        except InputError:
            continue
        return split_raw(data, reading_as)
    return split_raw(data, readings[0 if named else -1])


def unknown(name: str, known: dict[str, TensorSpec], side: Side) -> InputError:
    return InputError(f"the model has no {side} named {name!r}. {suggest(name, known)}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the file's name before whatever goes wrong with it."""
    with accessing(path):
        try:
            yield
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (*UNREADABLE, zipfile.BadZipFile, zlib.error, DecodeError) as error:
            raise InputError(
                f"{path}: not a readable {path.suffix or 'raw'} file ({error}). Correct it, or "
                "save it again."
            ) from None
