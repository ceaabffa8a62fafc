"""Read a model's graph from either of the formats that the runtime loads."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stress.graph.graph import Graph
from stress.graph.noise import with_fixed_noise
from stress.graph.proto import parse_model, read_model_file
from stress.runtime.ort_format import is_ort_format, parse_ort_model
from stress.schema.errors import InputError, accessing
from stress.schema.facts import ModelInfo
from stress.schema.units import MB


class ModelFile(NamedTuple):
    graph: Graph
    sha256: str
    size: int  # with its external weights


def read_model(path: Path) -> ModelFile:
    data = read_model_file(path)
    graph = Graph(parse_ort_model(data, path) if is_ort_format(data) else parse_model(data, path))
    weights = [path.parent / name for name in graph.external_files()]
    for name, file in zip(graph.external_files(), weights, strict=True):
        if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
            raise InputError(f"{path}: its weights are not in {file}. Put that file beside it.")
    size = len(data) + sum(file.stat().st_size for file in weights)
    return ModelFile(graph, sha256_of(weights, data), size)


def without_randomness(path: Path) -> bytes | None:
    data = read_model_file(path)
    return None if is_ort_format(data) else with_fixed_noise(parse_model(data, path))


def sha256_of(files: Iterable[Path], before: bytes = b"") -> str:
    sha = hashlib.sha256(before)
    for path in files:
        with accessing(path), path.open("rb") as file:
            while block := file.read(MB):
                sha.update(block)
    return sha.hexdigest()


class FileReplaced(InputError):
    pass


class ModelFiles:
    """Notices when a model's file, or its weights, are no longer those that the run began with."""

    def __init__(self, path: Path, info: ModelInfo) -> None:
        self.info, self.paths = info, [path, *(path.parent / name for name in info.external_data)]
        self.stamps = self.read_stamps()

    def read_stamps(self) -> list[tuple[int, int, int]] | None:
        with suppress(OSError):
            return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, self.paths)]
        return None

    def require_unchanged(self) -> None:
        if (stamps := self.read_stamps()) == self.stamps:
            return
        if not stamps or sha256_of(self.paths) != self.info.sha256:
            raise FileReplaced(
                f"{self.paths[0]}: the model was replaced, changed or removed during the run. "
                "Run on a copy that nothing else writes to."
            )
        self.stamps = stamps
