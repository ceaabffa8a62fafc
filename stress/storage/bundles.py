"""Complete failure bundles: add what it takes to run the failure again somewhere else."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stress.schema.facts import ModelInfo
from stress.schema.report import Bundle
from stress.schema.units import MB
from stress.storage.folder import RunFolder

COPIED_MODEL_LIMIT = 32 * MB


def write_bundle(folder: RunFolder, bundle: Bundle, infos: Mapping[str, ModelInfo | None]) -> None:
    """Write failure.json where the failure says that its bundle is, with copies of the models."""
    model = next(model for model in bundle.plan.models if model.name == bundle.model)
    target = str(bundle.failure.bundle)
    copy = copy_model(Path(model.path), infos[model.name], folder.path / target / "model")
    bundle = replace(bundle, model_file=copy and f"model/{copy}")
    company = [(other, info) for other in bundle.company if (info := infos[other.name])]
    if sum(info.size for _, info in company) <= COPIED_MODEL_LIMIT:
        for other, info in company:
            copy_model(Path(other.path), info, folder.path / target / "company" / other.folder_name)
    folder.write(f"{target}/failure.json", msgspec.json.format(msgspec.json.encode(bundle)))


def copy_model(model: Path, info: ModelInfo | None, folder: Path) -> str | None:
    with suppress(OSError):
        if (info.size if info else model.stat().st_size) > COPIED_MODEL_LIMIT:
            return None
        for name in (model.name, *(info.external_data if info else ())):
            if not (copy := folder / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(model.parent / name, copy)
        return model.name
    return None
