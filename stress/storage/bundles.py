"""Complete failure bundles: add what it takes to run the failure again somewhere else."""

import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stress.schema.facts import ModelInfo
from stress.schema.report import Bundle
from stress.schema.units import MB
from stress.storage.folder import RunFolder

COPIED_MODEL_LIMIT = 32 * MB


def write_bundle(folder: RunFolder, bundle: Bundle, info: ModelInfo | None) -> None:
    """Write failure.json where the failure says that its bundle is, with a copy of the model."""
    model = next(model for model in bundle.plan.models if model.name == bundle.model)
    target = str(bundle.failure.bundle)
    bundle = replace(bundle, model_file=copy_model(Path(model.path), info, folder.path / target))
    folder.write(f"{target}/failure.json", msgspec.json.format(msgspec.json.encode(bundle)))


def copy_model(model: Path, info: ModelInfo | None, bundle: Path) -> str | None:
    with suppress(OSError):
        if (info.size if info else model.stat().st_size) > COPIED_MODEL_LIMIT:
            return None
        for name in (model.name, *(info.external_data if info else ())):
            if not (copy := bundle / "model" / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(model.parent / name, copy)
        return f"model/{model.name}"
    return None
