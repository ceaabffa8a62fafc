"""From the arguments of the Python API to a Plan, through the same parsers as the flags."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from stress.planning import values
from stress.planning.build import build_plan
from stress.planning.options import Flag, Settings
from stress.planning.plan_file import BY_KEY, JOINTS, Listed, as_flag_values
from stress.schema.errors import InputError, suggest
from stress.schema.plan import Plan

ModelArgument = str | os.PathLike[str] | Mapping[str, Any]


def plan_from_arguments(
    models: Sequence[ModelArgument],
    options: Mapping[str, Any],
    scratch: Path,
    compares: bool = False,
) -> Plan:
    """Arrays among the arguments are saved in `scratch`, which must outlast the run."""
    given = [model_from(model, scratch / str(number)) for number, model in enumerate(models)]
    return build_plan(
        given, flags_from(options, scratch / "all"), open_ended=False, compares=compares
    )


def model_from(model: object, scratch: Path) -> str | Listed:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    if not isinstance(model, Mapping) or not isinstance(model.get("path"), str | os.PathLike):
        raise InputError(
            f"a model must be a path, or a dict with a 'path', not {reprlib.repr(model)}. Give "
            "several as separate arguments, and save a model that is in memory to a file."
        )
    options = dict(model)
    path, name = os.fsdecode(options.pop("path")), options.pop("name", None)
    settings: Settings = {}
    for option, text in flags_from(options, scratch):
        if not option.per_model:
            raise InputError(f"{option.key!r} is for the whole run. Give it as a keyword argument.")
        option.apply(settings, text, Path(), f"{option.flag} {text}")
    try:
        return Listed(values.existing(path, Path()), str(name) if name else None, settings)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def flags_from(options: Mapping[str, Any], scratch: Path) -> list[Flag]:
    flags: list[Flag] = []
    for key, value in options.items():
        option = BY_KEY.get(str(key).replace("-", "_"))
        if option is None:
            raise InputError(f"unknown option {key!r}. {suggest(str(key), [*BY_KEY, 'out'])}")
        if value is None:
            continue
        is_switch = option.parse in (values.switch, values.feedback) or key == "verbose"
        if isinstance(value, bool) and not is_switch:
            raise InputError(f"{option.flag} {value}: it takes a value, and is not a switch.")
        if option.parse is values.tensor_files and not isinstance(value, str | os.PathLike):
            from stress.planning.arrays import as_files  # numpy is slow to import

            value = as_files(value, option.key, scratch)
        texts = as_flag_values(plain(value), JOINTS.get(option.key))
        flags += ((option, text) for text in texts)
    return flags


def plain(value: Any) -> Any:
    """The value in the types that a plan file has."""
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return value.tolist()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(map(plain, value))
    return os.fsdecode(value) if isinstance(value, os.PathLike) else value
