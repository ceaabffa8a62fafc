"""Read a TOML plan. Its keys are the flags' names, and its values go through the same parsers."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stress.planning import values
from stress.planning.options import OPTIONS, Settings
from stress.schema.errors import InputError, accessing, suggest
from stress.schema.units import MB

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 4 * MB
MAX_NESTING = 64
BY_KEY = {option.key: option for option in OPTIONS}
# What stands between the items of a list that is one value, such as a shape.
JOINTS = {
    "shape": "x",
    "range": ":",
    "constant": ",",
    "pin": ",",
    "image_mean": ",",
    "image_std": ",",
    "provider": ",",
    "quantize": ":",
    "dequantize": ":",
}


class Listed(NamedTuple):
    path: str
    name: str | None
    settings: Settings


def read_plan(path: Path) -> tuple[Settings, list[Listed]]:
    """The settings at the top of a plan, and its models."""
    with accessing(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: a plan is limited to 4 MB. Keep data in input files.")
        data = path.read_bytes()
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text, which TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "Write paths with / or in 'single quotes'." if b"\\" in data else "Correct it."
        raise InputError(f"{path}: not valid TOML: {error}. {hint}") from None
    tables = document.pop("model", [])
    if nesting([document, tables]) > MAX_NESTING:
        raise InputError(f"{path}: a key has over {MAX_NESTING} dots or levels. Put it in quotes.")
    top = read_table(document, path, None)
    tables = [tables] if isinstance(tables, dict) else tables
    if not tables or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        raise InputError(f'{path}: it lists no models. Add a [[model]] with path = "model.onnx".')
    return top, [read_listed(table, path, number) for number, table in enumerate(tables, 1)]


def nesting(items: list[Any]) -> int:
    levels = 0
    while tables := [item for item in items if isinstance(item, dict | list)]:
        items = [inner for t in tables for inner in (t.values() if isinstance(t, dict) else t)]
        levels += 1
    return levels


def read_listed(table: dict[str, Any], path: Path, number: int) -> Listed:
    file, name = table.pop("path", None), table.pop("name", None)
    settings = read_table(table, path, number)
    if not isinstance(file, str) or not (name is None or (isinstance(name, str) and name)):
        raise InputError(f'{path}: model {number} needs path = "...", and any name in quotes too.')
    try:
        return Listed(values.existing(file, path.parent), name, settings)
    except ValueError as error:
        raise InputError(f"{path}: model {number}, path {file!r}: {error}.") from None


def read_table(table: dict[str, Any], path: Path, model: int | None) -> Settings:
    where = f"{path}: " + (f"model {model}, " if model else "")
    settings: Settings = {}
    for key, value in table.items():
        option = BY_KEY.get(key.replace("-", "_"))
        if option is None:
            known = [*BY_KEY, *(("path", "name") if model else ("model",))]
            raise InputError(f"{where}unknown key {key!r}. {suggest(key, known)}")
        if model and not option.per_model:
            raise InputError(
                f"{where}{key!r} is for the whole run. Put it above the first [[model]]."
            )
        for text in as_flag_values(value, JOINTS.get(option.key)):
            option.apply(settings, text, path.parent, f"{where}{key} = {text!r}")
    return settings


def as_flag_values(value: Any, joint: str | None, name: str = "") -> Iterator[str]:
    """A TOML value as it would be typed after its flag, once or several times."""
    if isinstance(value, dict):
        for key, item in value.items():  # TOML reads the dots in a bare key as nesting
            yield from as_flag_values(item, joint, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and not is_one_value(value, joint, name):
        for item in value:
            yield from as_flag_values(item, joint, name)
    else:
        text = str(int(value) if isinstance(value, bool) else value)  # the runtime knows 1 and 0
        if isinstance(value, list):
            text = (joint or "").join(map(str, value)) or "scalar"
        yield f"{name}={text}" if name else text


def is_one_value(items: list[Any], joint: str | None, name: str) -> bool:
    are_words = joint == "," and not name and all(isinstance(item, str) for item in items)
    return bool(joint) and (are_words or all(isinstance(item, int | float) for item in items))
