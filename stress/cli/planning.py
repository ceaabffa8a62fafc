"""From models, folders, plan files and flags to one Plan.

Later layers win: a plan's top, its [[model]] table, flags for all models, flags for one.
"""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stress.cli import values
from stress.cli.options import Settings
from stress.cli.parser import Flag
from stress.cli.plan_file import read_plan
from stress.errors import InputError, accessing, suggest
from stress.plan import ModelPlan, Plan, TensorFile

MAX_MODELS = 1024
HEADLESS_S = 10.0
MODEL_SUFFIXES = (".onnx", ".ort")
NOT_MODELS = ("intervals.jsonl", "pyvenv.cfg")  # mark a run folder and a Python environment
LENGTH = {"count", "duration_s"}
BY_NAME = ("shapes", "dims", "ranges", "constants")
VALUE_CHECKS = ("references", "cpu_reference", "atol", "rtol")


@dataclass
class Draft:
    name: str
    path: str
    case: Path | None = None  # its test case folder
    plan_top: Settings = field(default_factory=dict)
    plan_own: Settings = field(default_factory=dict)
    flags: Settings = field(default_factory=dict)


def build_plan(paths: Sequence[str], flags: Sequence[Flag], open_ended: bool) -> Plan:
    if not paths:
        raise InputError("name a model, or try `modelstress demo`. See `modelstress --help`.")
    drafts: list[Draft] = []
    run: Settings = {}
    for given in paths:
        try:
            path = Path(values.existing(given, Path()))
        except ValueError as error:
            raise InputError(f"{given}: {error}.") from None
        drafts += read_drafts(path, run) if path.suffix.lower() == ".toml" else find_models(path)
        if len(drafts) > MAX_MODELS:
            raise InputError(f"{given}: over the limit of {MAX_MODELS} models. Split the run.")
    make_names_unique(drafts)
    common = sort_flags(flags, drafts)
    if common.keys() & LENGTH:  # -d 8h must not end at a plan's count of 5
        run = {key: value for key, value in run.items() if key not in LENGTH}
    run |= {key: value for key, value in common.items() if key not in ModelPlan.__struct_fields__}
    in_turn = run.get("schedule") == "ordered" and len(drafts) > 1
    if not run.keys() & LENGTH and (in_turn or not open_ended):
        run["duration_s"] = HEADLESS_S
    models = tuple(model_plan(draft, common, run.get("compare", True)) for draft in drafts)
    return Plan(models, **run)


def read_drafts(path: Path, run: Settings) -> list[Draft]:
    top, listed = read_plan(path)
    for key in top.keys() - set(ModelPlan.__struct_fields__):
        if run.setdefault(key, top[key]) != top[key]:
            raise InputError(f"{path}: the plans disagree about {key}. Set it in one of them.")
    drafts = []
    for entry in listed:
        for draft in find_models(Path(entry.path)):
            drafts.append(
                Draft(entry.name or draft.name, draft.path, draft.case, top, entry.settings)
            )
    return drafts


def find_models(path: Path) -> list[Draft]:
    with accessing(path):
        if not path.is_dir():
            if not path.is_file():
                raise InputError(f"{path}: not a regular file. Name a model file.")
            return [Draft(path.stem, str(path))]
        drafts = list(itertools.islice(models_under(path), MAX_MODELS + 1))
    if not drafts:
        raise InputError(f"{path}: no .onnx or .ort file or test case in this folder. Name one.")
    if odd := next((draft.path for draft in drafts if not draft.path.isprintable()), None):
        raise InputError(f"{odd}: its name is not printable text. Rename it.")
    return drafts


def models_under(folder: Path) -> Iterator[Draft]:
    if case := as_test_case(folder):
        yield case
        return
    yield from (Draft(file.stem, str(file)) for file in model_files(folder))
    for child in sorted(folder.iterdir()):
        foreign = child.name.startswith(".") or any((child / mark).exists() for mark in NOT_MODELS)
        if child.is_dir() and not foreign and not folder.resolve().is_relative_to(child.resolve()):
            yield from models_under(child)


def model_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.suffix.lower() in MODEL_SUFFIXES)
    return [file for file in files if not file.name.startswith(".") and not file.is_dir()]


def as_test_case(folder: Path) -> Draft | None:
    files = model_files(folder) if any(folder.glob("test_data_set_*")) else []
    model = next((file for file in files if file.name == "model.onnx"), files[0] if files else None)
    return Draft(folder.resolve().name, str(model), folder) if model else None


def make_names_unique(drafts: list[Draft]) -> None:
    for draft in drafts:  # macOS spells accents in file names otherwise than keyboards do
        draft.name = unicodedata.normalize("NFC", draft.name)
    # Names become folder names, and some file systems ignore case.
    wanted, taken = {draft.name.lower() for draft in drafts}, set[str]()
    for draft in drafts:
        stem, number = draft.name, 1
        while draft.name.lower() in taken or (number > 1 and draft.name.lower() in wanted):
            number += 1
            draft.name = f"{stem}-{number}"
        taken.add(draft.name.lower())


def sort_flags(flags: Sequence[Flag], drafts: list[Draft]) -> Settings:
    """Give each model the flags that carry its name, and return the others."""
    common: Settings = {}
    for option, text in flags:
        named = [draft for draft in drafts if text.startswith(f"{draft.name}:")]
        owner = max(named, key=lambda draft: len(draft.name), default=None)
        source = f"{option.flag} {text}"
        if owner and not option.per_model:
            raise InputError(f"{source}: it is for the whole run. Drop the model's name.")
        try:
            value = text.removeprefix(f"{owner.name}:") if owner else text
            option.apply(owner.flags if owner else common, value, Path(), source)
        except InputError as error:
            prefix, names = text.partition(":")[0], [draft.name for draft in drafts]
            if owner or ":" not in text or "=" in prefix or len(prefix) < 2 or prefix[0].isdigit():
                raise
            raise InputError(
                f"{error} No model is named {prefix!r}. {suggest(prefix, names)}"
            ) from None
    return common


def model_plan(draft: Draft, common: Settings, compare: bool) -> ModelPlan:
    stored = layered(draft.plan_top, draft.plan_own)
    typed = layered(common, draft.flags)
    if draft.case and "inputs" not in stored | typed:
        for side, key in (("input", "inputs"), ("output", "references")):
            if any(draft.case.glob(f"test_data_set_*/{side}_*")):
                stored.setdefault(key, [TensorFile(str(draft.case))])
    # What a flag rules out, a file gives up.
    for key in () if compare else VALUE_CHECKS:
        stored.pop(key, None)
    for one, other in (("references", "cpu_reference"), ("ref_rtol", "tolerance_percent")):
        if typed.keys() & {one, other}:
            stored = {key: value for key, value in stored.items() if key not in (one, other)}
    settings = layered(stored, typed)
    own = {
        n for layer in (draft.plan_own, draft.flags) for key in BY_NAME for n in layer.get(key, ())
    }
    sizes = (*settings.get("shapes", {}).values(), *settings.get("dims", {}).values())
    if any(len(each) > values.MAX_SHAPES for each in sizes):
        raise InputError(f"{draft.name}: over the limit of {values.MAX_SHAPES} shapes. Give fewer.")
    settings |= {
        "name": draft.name,
        "path": draft.path,
        "test_case": draft.case is not None,
        "shared_names": sorted({n for key in BY_NAME for n in settings.get(key, ())} - own),
        "requirements": [r for same in settings.get("requirements", {}).values() for r in same],
    }
    return msgspec.convert(settings, ModelPlan)


def layered(below: Settings, above: Settings) -> Settings:
    both = {key: below[key] | above[key] for key in above if isinstance(below.get(key), dict)}
    for key in below.keys() & above.keys() & {"inputs", "references"}:
        # Files that name their tensors replace only those tensors' files.
        if None not in (named := {file.tensor for file in above[key]}):
            both[key] = [f for f in below[key] if f.tensor and f.tensor not in named] + above[key]
    return below | above | both
