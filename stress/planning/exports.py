"""A Hugging Face export: the files that make one model, in each precision that it comes in."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stress.planning.configs import read_config, read_json
from stress.schema.errors import InputError, suggest
from stress.schema.plan import ModelPlan

ROLES = "model|encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model"
FILE_NAME = re.compile(rf"({ROLES})(?:[_-](.+))?")
PLAIN = "default"  # the precision of files whose names give none


def export_folder(file: Path) -> Path | None:
    """Where this model's config.json is. The hub keeps the models in a folder below it."""
    for folder in file.parents[: 1 + (file.parent.name == "onnx")]:
        if (folder / "genai_config.json").is_file():
            return folder
        # Another program's config.json beside some model is no reason to refuse that model.
        is_likely = FILE_NAME.fullmatch(file.stem) or (folder / "tokenizer.json").is_file()
        if is_likely and read_json(folder / "config.json").keys() & {"model_type", "architectures"}:
            return folder
    return None


def files_of_the_model(folder: Path) -> list[Path]:
    """Empty unless this is an export's folder."""
    found = [*sorted(folder.glob("*.onnx")), *sorted(folder.glob("onnx/*.onnx"))]
    files = [file for file in found if FILE_NAME.fullmatch(file.stem)]
    return files if files and export_folder(files[0]) == folder and precisions(files) else []


def precisions(files: list[Path], on_device: bool = False) -> dict[str, list[Path]]:
    """The files to run for each, in the order of an episode's steps. The default comes first."""
    by_role: dict[str, dict[str, Path]] = {}
    for file in files:
        if match := FILE_NAME.fullmatch(file.stem):
            by_role.setdefault(match[2] or PLAIN, {}).setdefault(match[1], file)
    found = {}
    for name in sorted(by_role, key=lambda name: (name != PLAIN, name)):
        own = by_role[name]
        unmerged = ["decoder_model", "decoder_with_past_model"] * ("decoder_model" in own)
        # A merged decoder is one large If, which providers that compile seldom take.
        is_merged = "decoder_model_merged" in own and not (
            on_device and own.keys() >= {*unmerged} and unmerged
        )
        decoders = ["decoder_model_merged"] if is_merged else unmerged
        if decoders or "model" in own:
            roles = ["model"] if "model" in own else ["encoder_model", *decoders]
            found[name] = [own[role] for role in roles if role in own]
    return found


def as_exported(model: ModelPlan, folder: Path | None) -> ModelPlan:
    """With what lies beside it. Where an export's `folder` was named, its files are chosen too."""
    path, precision = Path(model.path), model.precision
    settings: dict[str, Any] = {"precision": None}
    if folder:
        found = precisions(files_of_the_model(folder), model.on_device)
        if (chosen := precision or next(iter(found))) not in found:
            raise InputError(f"{folder}: it has no precision {chosen!r}. {suggest(chosen, found)}")
        path, *decoders = found.pop(chosen)
        settings |= {"path": str(path), "decoders": tuple(file.name for file in decoders)}
        if found or precision:
            settings |= {"precision": chosen, "other_precisions": tuple(found)}
    beside = export_folder(path)
    if beside or (path.parent / "preprocessor_config.json").is_file():
        settings["config"] = read_config(beside or path.parent)
    if (tokenizer := (beside or path.parent) / "tokenizer.json").is_file():
        settings["tokenizer"] = str(tokenizer)
    return replace(model, **settings)
