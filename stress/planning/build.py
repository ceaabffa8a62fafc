"""From models, folders, plan files and flags to one Plan.

Later layers win: a plan's top, its [[model]] table, flags for all models, flags for one.
"""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stress.planning import values
from stress.planning.discovery import MAX_MODELS, find_models
from stress.planning.exports import as_exported
from stress.planning.options import Flag, Settings
from stress.planning.plan_file import Listed, read_plan
from stress.schema.errors import InputError, suggest
from stress.schema.plan import FLAGS_FOR_SOME, ModelPlan, Plan, Requirement, TensorFile

HEADLESS_S = 10.0
NO_REFERENCE = (
    "--ref-atol, --ref-rtol and --tolerance apply to references, and it has none. Add --reference "
    "or --cpu-reference; between runs, use --atol and --rtol."
)
LENGTH = {"count", "duration_s"}
BY_NAME = ("shapes", "dims", "ranges", "constants")
REFERENCE_TOLERANCES = ("ref_atol", "ref_rtol", "tolerance_percent")
RELATIVE = ("ref_rtol", "tolerance_percent")  # two ways to give one setting
VALUE_CHECKS = ("references", "cpu_reference", "atol", "rtol", *REFERENCE_TOLERANCES)


@dataclass
class Draft:
    name: str
    path: str
    case: Path | None = None  # its test case folder
    export: Path | None = None  # its Hugging Face folder
    plan_top: Settings = field(default_factory=dict)
    plan_own: Settings = field(default_factory=dict)
    flags: Settings = field(default_factory=dict)


def build_plan(
    models: Sequence[str | Listed], flags: Sequence[Flag], open_ended: bool, compares: bool = False
) -> Plan:
    if not models:
        raise InputError("name a model, or try `modelstress demo`. See `modelstress --help`.")
    drafts: list[Draft] = []
    run: Settings = {}
    for given in models:
        drafts += drafts_at(given, run) if isinstance(given, str) else listed_drafts(given, {})
        if len(drafts) > MAX_MODELS:
            raise InputError(
                f"{drafts[-1].path}: over the limit of {MAX_MODELS} models. Split the run."
            )
    make_names_unique(drafts)
    common = sort_flags(flags, drafts)
    if common.keys() & LENGTH:  # -d 8h must not end at a plan's count of 5
        run = {key: value for key, value in run.items() if key not in LENGTH}
    run |= {key: value for key, value in common.items() if key not in ModelPlan.__struct_fields__}
    in_turn = run.get("schedule") == "ordered" and len(drafts) > 1
    if not run.keys() & LENGTH and (in_turn or not open_ended):
        run["duration_s"] = HEADLESS_S
    checks_outputs = run.get("compare", True)
    plan = Plan(tuple(model_plan(draft, common, checks_outputs) for draft in drafts), **run)
    require_references(plan, drafts)
    for required in (r for model in plan.models for r in model.requirements if not compares):
        if required.is_about_agreement:
            raise InputError(f"{required.text} is about two models. Use `modelstress compare A B`.")
    for model in plan.models:
        for required in (r for r in model.requirements if r.metric == "throughput"):
            is_at_the_rate = required.limit == model.rate and required.relation == ">"
            if model.rate and (required.limit > model.rate or is_at_the_rate):
                raise InputError(
                    f"{model.name}: {required.text} cannot be met at --rate {model.rate:g}. Drop "
                    "it: a rate that is not held fails by itself."
                )
    if "precision" in common and not any(draft.export for draft in drafts):
        raise InputError("--precision picks from a Hugging Face folder. Name one as the model.")
    return plan


def require_references(plan: Plan, drafts: list[Draft]) -> None:
    """A tolerance for references shows that the user expects some to be compared."""
    any_has_one = any(model.references or model.cpu_reference for model in plan.models)
    for model, draft in zip(plan.models, drafts, strict=True):
        is_own = (draft.plan_own | draft.flags).keys() & set(REFERENCE_TOLERANCES)
        lacks_one = not (model.references or model.cpu_reference) and (is_own or not any_has_one)
        if model.has_reference_tolerance and lacks_one:
            raise InputError(f"{model.name}: {NO_REFERENCE}")


def drafts_at(given: str, run: Settings) -> list[Draft]:
    """The models of a file, a folder or a plan. A plan adds its settings for the run to `run`."""
    name, _, rest = given.partition("=")
    if not (name and rest) or os.path.exists(given):
        name, rest = "", given
    try:
        path = Path(values.existing(rest, Path()))
    except ValueError as error:
        raise InputError(f"{given}: {error}.") from None
    is_plan = path.suffix.lower() == ".toml"
    drafts = read_drafts(path, run) if is_plan else [Draft(*model) for model in find_models(path)]
    if name and (len(drafts) > 1 or not name.isprintable()):
        raise InputError(f"{given}: a name is printable text, for one model. Name each by itself.")
    drafts[0].name = name or drafts[0].name
    return drafts


def read_drafts(path: Path, run: Settings) -> list[Draft]:
    top, listed = read_plan(path)
    for key in top.keys() - set(ModelPlan.__struct_fields__):
        if run.setdefault(key, top[key]) != top[key]:
            raise InputError(f"{path}: the plans disagree about {key}. Set it in one of them.")
    return [draft for entry in listed for draft in listed_drafts(entry, top)]


def listed_drafts(entry: Listed, top: Settings) -> list[Draft]:
    return [
        Draft(entry.name or model.name, model.path, model.case, model.export, top, entry.settings)
        for model in find_models(Path(entry.path))
    ]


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


def model_plan(draft: Draft, common: Settings, checks_outputs: bool) -> ModelPlan:
    stored = layered(draft.plan_top, draft.plan_own)
    typed = layered(common, draft.flags)
    if draft.case and "inputs" not in stored | typed:
        for side, key in (("input", "inputs"), ("output", "references")):
            if any(draft.case.glob(f"test_data_set_*/{side}_*")):
                stored.setdefault(key, [TensorFile(str(draft.case))])
    # What a flag rules out, a file gives up.
    for key in () if checks_outputs else VALUE_CHECKS:
        stored.pop(key, None)
    for key in RELATIVE if typed.keys() & set(RELATIVE) else ():
        stored.pop(key, None)
    settings = layered(stored, typed)
    own = names_in(draft.plan_own) | names_in(draft.flags)
    dims = settings.get("dims", {})
    ranges = {name: (each[0], each[-1]) for name, each in dims.items() if isinstance(each, range)}
    # The largest size comes first, since the smallest can hide what an input is for.
    settings |= {"dim_ranges": ranges, "dims": dims | {n: ends[::-1] for n, ends in ranges.items()}}
    sizes = (*settings.get("shapes", {}).values(), *settings.get("dims", {}).values())
    if any(len(each) > values.MAX_SHAPES for each in sizes):
        raise InputError(f"{draft.name}: over the limit of {values.MAX_SHAPES} shapes. Give fewer.")
    settings |= {
        "name": draft.name,
        "path": draft.path,
        "test_case": draft.case is not None,
        "has_own_workers": "workers" in settings,
        "shared_names": sorted(names_in(settings) - own),
        "requirements": requirements_in(settings),
    }
    return as_exported(msgspec.convert(settings, ModelPlan), draft.export)


def names_in(settings: Settings) -> set[str]:
    """All that may not fit a model: tensors, dimensions, and the flags for some kinds of model."""
    names = {name for key in BY_NAME for name in settings.get(key, ())}
    names |= {flag for key, flag in FLAGS_FOR_SOME.items() if settings.get(key)}
    names |= {r.text for r in requirements_in(settings) if r.is_about_tokens}
    pairs = settings.get("feedback")
    return names | (set(pairs) if isinstance(pairs, dict) else set())


def requirements_in(settings: Settings) -> list[Requirement]:
    return [required for same in settings.get("requirements", {}).values() for required in same]


def layered(below: Settings, above: Settings) -> Settings:
    tables = (key for key in above if type(below.get(key)) is type(above[key]) is dict)
    both = {key: below[key] | above[key] for key in tables}
    if "allow" in below and "allow" in above:
        both["allow"] = [*below["allow"], *above["allow"]]
    for key in below.keys() & above.keys() & {"inputs", "references"}:
        # Files that name their tensors replace only those tensors' files.
        if None not in (named := {file.tensor for file in above[key]}):
            both[key] = [f for f in below[key] if f.tensor and f.tensor not in named] + above[key]
    return below | above | both
