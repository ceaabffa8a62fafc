"""Find the models in a file or folder."""

import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from stress.planning.exports import files_of_the_model
from stress.schema.errors import InputError, accessing
from stress.schema.units import command_line

MAX_MODELS = 1024
MODEL_SUFFIXES = (".onnx", ".ort")
NOT_MODELS = ("intervals.jsonl", "pyvenv.cfg")  # mark a run folder and a Python environment


class FoundModel(NamedTuple):
    name: str
    path: str
    case: Path | None = None  # its test case folder
    export: Path | None = None  # its Hugging Face folder


def find_models(path: Path) -> list[FoundModel]:
    with accessing(path):
        if not path.is_dir():
            if not path.is_file():
                raise InputError(f"{path}: not a regular file. Name a model file.")
            return [FoundModel(path.stem, str(path))]
        if is_run_folder(path) and not model_files(path):
            command = command_line(["modelstress", "show", str(path)])
            raise InputError(f"{path}: a run's folder, and no model. To look at it: {command}")
        found = list(itertools.islice(models_under(path), MAX_MODELS + 1))
    if not found:
        raise InputError(f"{path}: no .onnx or .ort file or test case in this folder. Name one.")
    if odd := next((model.path for model in found if not model.path.isprintable()), None):
        raise InputError(f"{odd}: its name is not printable text. Rename it.")
    return found


def is_run_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in ("intervals.jsonl", "report.json"))


def models_under(folder: Path, taken: Collection[Path] = ()) -> Iterator[FoundModel]:
    files = model_files(folder)
    if case := as_test_case(folder):
        yield case
        files.remove(Path(case.path))
    elif exported := files_of_the_model(folder):
        yield FoundModel(Path(os.path.abspath(folder)).name, str(exported[0]), export=folder)
        taken = exported
    yield from (FoundModel(file.stem, str(file)) for file in files if file not in taken)
    for child in sorted(folder.iterdir()):
        foreign = child.name.startswith(".") or any((child / mark).exists() for mark in NOT_MODELS)
        if child.is_dir() and not foreign and not folder.resolve().is_relative_to(child.resolve()):
            yield from models_under(child, taken)


def model_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.suffix.lower() in MODEL_SUFFIXES)
    return [file for file in files if not file.name.startswith(".") and not file.is_dir()]


def as_test_case(folder: Path) -> FoundModel | None:
    files = model_files(folder) if any(folder.glob("test_data_set_*")) else []
    model = next((file for file in files if file.name == "model.onnx"), files[0] if files else None)
    return FoundModel(folder.resolve().name, str(model), folder) if model else None
