"""Read a model's graph from either of the formats that the runtime loads."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stress.graph.graph import Graph
from stress.graph.mapped import read_if_large
from stress.graph.noise import with_fixed_noise
from stress.graph.proto import parse_model, read_model_file
from stress.runtime.ort_format import is_ort_format, parse_ort_model
from stress.schema.errors import InputError, accessing
from stress.schema.facts import ModelInfo
from stress.schema.plan import ModelPlan
from stress.schema.units import MB


class ModelFile(NamedTuple):
    graph: Graph
    sha256: str  # these two cover the other files too
    size: int
    other_files: tuple[str, ...]  # its external weights, and its decoders with theirs
    decoders: tuple[Graph, ...]


def read_model(model: ModelPlan) -> ModelFile:
    files = [Path(model.part(number).path) for number in range(1 + len(model.decoders))]
    graph, *decoders = graphs = list(map(read_graph, files))
    paths = {
        name: file.parent / name
        for file, own in zip(files, graphs, strict=True)
        for name in (file.name, *own.external_files())
    }
    size = sum(path.stat().st_size for path in paths.values())
    return ModelFile(graph, sha256_of(paths.values()), size, tuple(paths)[1:], tuple(decoders))


def read_graph(path: Path) -> Graph:
    graph = Graph(read_if_large(path) or parse_either(read_model_file(path), path))
    for name in graph.external_files():
        file = path.parent / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
            raise InputError(f"{path}: its weights are not in {file}. Put that file beside it.")
    return graph


def parse_either(data: bytes, path: Path) -> object:
    return parse_ort_model(data, path) if is_ort_format(data) else parse_model(data, path)


def without_randomness(path: Path) -> bytes | None:
    data = read_model_file(path)
    return None if is_ort_format(data) else with_fixed_noise(parse_model(data, path))


def sha256_of(files: Iterable[Path]) -> str:
    sha = hashlib.sha256()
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
