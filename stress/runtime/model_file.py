"""Read a model's graph from either of the formats that the runtime loads."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from stress.graph.graph import Graph
from stress.graph.proto import parse_model, read_model_file
from stress.runtime.ort_format import is_ort_format, parse_ort_model
from stress.schema.errors import InputError, accessing
from stress.schema.units import MB


class ModelFile(NamedTuple):
    graph: Graph
    sha256: str
    size: int  # with its external weights


def read_model(path: Path) -> ModelFile:
    data = read_model_file(path)
    graph = Graph(parse_ort_model(data, path) if is_ort_format(data) else parse_model(data, path))
    sha, size = hashlib.sha256(data), len(data)
    for name in graph.external_files():
        weights = path.parent / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not weights.is_file():
            raise InputError(f"{path}: its weights are not in {weights}. Put that file beside it.")
        # Hashing all of the weights would read them a second time.
        with accessing(weights), weights.open("rb") as file:
            length = weights.stat().st_size
            for start in range(0, length, max(MB, length // 16)):
                file.seek(start)
                sha.update(file.read(MB))
        size += length
    return ModelFile(graph, sha.hexdigest(), size)
