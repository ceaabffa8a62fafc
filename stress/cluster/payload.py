"""The payload: the files that hosts need, and the plan that names them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stress.planning.saved import with_saved_samples
from stress.schema.errors import accessing
from stress.schema.plan import ModelPlan, Plan, TensorFile
from stress.schema.report import ModelReport


def choosing_plan(plan: Plan, samples: Path) -> Plan:
    """The controller chooses the samples on its own CPU, so that every host gets the same bytes."""
    on_cpu: dict[str, object] = {
        "runtime": None,
        "provider": "cpu",
        "provider_options": {},
        "provider_library": None,
        "device_id": None,
    }
    models = tuple(replace(model, pin=(), **on_cpu) for model in plan.models)
    return replace(plan, models=models, isolate=False, save_samples=str(samples)).choosing_only()


def pack_payload(
    plan: Plan,
    described: Sequence[ModelReport],
    blueprints: Sequence[bytes],
    samples: Path,
    archive: Path,
) -> Plan:
    """Zip what the plan needs. Returns the plan with paths that lead into the zip."""
    placed: dict[str, str] = {}
    with accessing(archive), zipfile.ZipFile(archive, "w", strict_timestamps=False) as payload:

        def ship(path: str, beside: Sequence[str] = ()) -> str:
            if path not in placed:
                file, folder = Path(path), f"files/{len(placed)}"
                for name in (file.name, *beside):
                    payload.write(file.parent / name, f"{folder}/{name}")
                placed[path] = f"{folder}/{file.name}"
            return placed[path]

        for file in samples.rglob("*.npz"):
            payload.write(file, "samples" / file.relative_to(samples))
        models = []
        for model, seen, blueprint in zip(plan.models, described, blueprints, strict=True):
            assert seen.info and seen.samples
            library = model.provider_library
            # An episode's steps depend on the host's own outputs, so it must ask its own CPU.
            asks_its_cpu = model.cpu_reference and bool(seen.info.wiring)
            has_references = seen.samples.references and not asks_its_cpu
            shipped = replace(
                with_saved_samples(model, seen.samples, seen.info.wiring, "samples"),
                references=(TensorFile("samples"),) if has_references else (),
                cpu_reference=asks_its_cpu,
                saved_blueprint=blueprint,
                path=ship(model.path, seen.info.external_data),
                tokenizer=model.tokenizer and ship(model.tokenizer),
                custom_ops=tuple(map(ship, model.custom_ops)),
                provider_library=library
                if not library or library.isidentifier()
                else ship(library),
            )
            models.append(shipped)
    return replace(plan, models=tuple(models))


def localized(plan: Plan, root: Path) -> Plan:
    """The shipped plan, for a host that unpacked the payload in `root`."""

    def here(files: tuple[TensorFile, ...]) -> tuple[TensorFile, ...]:
        return tuple(TensorFile(str(root / file.path)) for file in files)

    def moved(model: ModelPlan) -> ModelPlan:
        library = model.provider_library
        return replace(
            model,
            path=str(root / model.path),
            tokenizer=model.tokenizer and str(root / model.tokenizer),
            inputs=here(model.inputs),
            references=here(model.references),
            custom_ops=tuple(str(root / path) for path in model.custom_ops),
            provider_library=library
            if not library or library.isidentifier()
            else str(root / library),
        )

    return replace(plan, models=tuple(map(moved, plan.models)))
