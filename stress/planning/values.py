"""Parsers for option values. Each raises ValueError with what it expects.

Lists add up when an option is repeated; any other value replaces the one before.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from stress.schema.plan import (
    AGREEMENTS,
    EVERY_TENSOR,
    SHARES,
    Requirement,
    Scaling,
    Shape,
    TensorFile,
)
from stress.schema.report import Kind
from stress.schema.units import (
    LARGEST,
    NUMBER,
    parse_bytes,
    parse_number,
    parse_seconds,
    parse_whole,
)

LATENCIES = ("min", "mean", "p50", "p90", "p99", "p999", "max")
SPELLINGS = {"p99.9": "p999", "median": "p50", "avg": "mean", "tokens_per_s": "tokens"}
SPELLINGS |= {"top-1": "top1", "top-5": "top5"}
TOKEN_TIMES = ("ttft", "itl")  # with one of the latencies after it, or else the median
RATES = ("throughput", "tokens")
MAX_SHAPES = 64
VERSION_RULE = r"(==|~=|!=|<=|>=|<|>)\d[\w.*+]*"
REQUIREMENT = rf"onnxruntime([-_][a-z\d]+)*(\[[\w,-]+\])?({VERSION_RULE}(,{VERSION_RULE})*)?"


def switch(text: str) -> bool:
    words = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
    if text.strip().lower() not in words:
        raise ValueError("expected 1 or 0, true or false")
    return words[text.strip().lower()]


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return word

    return parse


def duration(text: str) -> float | None:
    return None if text.strip().lower() == "forever" else parse_seconds(text)


def rate(text: str) -> float:
    return parse_number(text.strip().removesuffix("/s"), 1e-6)


def percent(text: str) -> float:
    return parse_number(text.strip().removesuffix("%"))


def assignment(text: str, form: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value.strip():
        raise ValueError(f"expected {form}")
    return name.strip(), value.strip()


def setting(text: str) -> dict[str, str]:
    return dict([assignment(text, "NAME=VALUE")])


def feedback(text: str) -> dict[str, str] | bool:
    with suppress(ValueError):
        return switch(text)
    return dict([assignment(text, "OUTPUT=INPUT")])


def prompt(text: str) -> list[str]:
    if not text or any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("expected some text, in UTF-8")
    return [text]


def colours(text: str, parse: Callable[[str], float]) -> tuple[float, ...]:
    if len(parts := text.strip("[]() ").split(",")) not in (1, 3):
        raise ValueError("expected one number, or three with commas between")
    return tuple(map(parse, parts))


def runtime_setting(text: str) -> dict[str, str]:
    if ":" in text.partition("=")[0]:  # the runtime would ignore a misspelt model's name
        raise ValueError("expected KEY=VALUE or MODEL:KEY=VALUE")
    return setting(text)


def shape(text: str) -> Shape:
    if text == "scalar":
        return ()
    sizes = re.split(r"\s*[x\N{MULTIPLICATION SIGN},]\s*", text.lower().strip("[]() "))
    if len(sizes) > 32 or not all(re.fullmatch(r"\d{1,12}", size) for size in sizes):
        raise ValueError("expected sizes such as NAME=1x3x224x224")
    return tuple(map(int, sizes))


def shapes(text: str) -> dict[str, list[Shape]]:
    """Commas separate shapes that are written with x, and otherwise the sizes of one shape."""
    name, value = assignment(text, "NAME=1x3x224x224")
    several = value.split(",") if "x" in value.lower() else [value]
    return {name: [shape(part.strip()) for part in several[: MAX_SHAPES + 1]]}


def dims(text: str) -> dict[str, list[int] | range]:
    name, value = assignment(text, "NAME=N or NAME=LOW..HIGH")
    if ".." in value:
        low, high = (parse_whole(end, 0) for end in value.split("..", 1))
        if low > high:
            raise ValueError("expected NAME=LOW..HIGH, with LOW no larger than HIGH")
        return {name: range(low, high + 1) if low < high else [low]}
    return {name: [parse_whole(part, 0) for part in value.split(",")]}


def value_range(text: str) -> dict[str, tuple[float, float]]:
    name, value = assignment(text, "NAME=LOW:HIGH")
    ends = re.split(r"\s*[:,]\s*", value.strip("[]() "))
    low, high = (parse_number(end, -LARGEST) for end in ends) if len(ends) == 2 else (1.0, 0.0)
    if low > high:
        raise ValueError("expected NAME=LOW:HIGH, with LOW no larger than HIGH")
    return {name: (low, high)}


def scaling(text: str) -> dict[str, Scaling]:
    name, _, value = text.rpartition("=")
    if value.strip().lower() == "auto":
        return {name or EVERY_TENSOR: Scaling()}
    match = re.fullmatch(rf"({NUMBER})(?: *: *(-?\d{{1,6}}))?", value.strip().lower())
    if not match or not 1e-37 < float(match[1]) < 1e37:
        raise ValueError("expected auto, or a scale above 0 and an optional zero point: 0.02:128")
    return {name or EVERY_TENSOR: Scaling(float(match[1]), int(match[2] or 0))}


def metric_named(name: str) -> str:
    if of_tokens := re.fullmatch(rf"({'|'.join(TOKEN_TIMES)})(?:[._-](.+))?", name):
        figure = SPELLINGS.get(of_tokens[2], of_tokens[2] or "p50")
        if figure in LATENCIES:
            return f"{of_tokens[1]}_{figure}"
    if (metric := SPELLINGS.get(name, name)) not in (*LATENCIES, *RATES, *AGREEMENTS, "memory"):
        known = ", ".join((*LATENCIES, *RATES, "memory", *TOKEN_TIMES, "ttft_p99", *AGREEMENTS))
        raise ValueError(f"there is no metric {metric!r}. Choose from {known}")
    return metric


def requirement(text: str) -> dict[str, list[Requirement]]:
    match = re.fullmatch(r"\s*([\w.-]+)\s*(<=|>=|<|>)\s*(.+?)\s*", text)
    if not match:
        raise ValueError("expected a form such as 'p99<50ms', in quotes because of the shell")
    metric, relation, amount = metric_named(match[1].lower()), match[2], match[3]
    if (relation[0] == ">") != (metric in (*RATES, *SHARES)):
        meant = relation.translate(str.maketrans("<>", "><"))
        raise ValueError(f"that asks for a bad result. Did you mean '{match[1]}{meant}{amount}'?")
    example = "/s" if metric in RATES else "MB" if metric == "memory" else "ms"
    if metric == "error":
        limit = parse_number(amount)
    elif metric in SHARES:
        if (limit := percent(amount) / (100 if "%" in amount else 1)) > 1:
            raise ValueError(f"{amount} is over 1. For a percentage, write {amount.rstrip('%')}%")
    elif re.fullmatch(NUMBER, amount.lower()) and not match[1].endswith("per_s"):
        raise ValueError(f"{amount} needs a unit, as in {amount}{example}")
    elif metric in RATES:
        limit = parse_number(amount.removesuffix("/s"))
    else:
        limit = parse_bytes(amount) if metric == "memory" else 1000 * parse_seconds(amount)
    found: Any = Requirement(f"{match[1]}{relation}{amount}", metric, relation, limit)  # type: ignore[arg-type]
    return {metric + relation[0]: [found]}


def kinds(text: str) -> list[str]:
    return [one_of(*get_args(Kind))(word) for word in text.split(",")]


def locate(text: str, base: Path) -> str:
    """An absolute path. Links stay as they are, since weights lie beside the link."""
    if not text.isprintable():
        raise ValueError(
            "the path holds a control character or bytes that are not UTF-8. In a plan, write "
            "paths with / or in 'single quotes'"
        )
    path = base / os.path.expanduser(text)
    if not os.path.exists(path) and os.path.exists(other := base / text.replace("\\", "/")):
        path = other  # a plan that was written on Windows
    return str(path.absolute())


def existing(text: str, base: Path) -> str:
    if not text or not os.path.exists(path := locate(text, base)):
        where = "" if base == Path() else f" in {base}"
        raise ValueError(f"there is no such file or folder{where}. Check the path")
    return path


def tensor_files(text: str, base: Path) -> list[TensorFile]:
    if "=" in text and not os.path.exists(locate(text, base)):
        tensor, path = assignment(text, "PATH or TENSOR=PATH")
        return [TensorFile(existing(path, base), tensor)]
    return [TensorFile(existing(text, base))]


def libraries(text: str, base: Path) -> list[str]:
    return [existing(text, base)]


def library_or_package(text: str, base: Path) -> str:
    return text if text.isidentifier() else existing(text, base)


def runtime(text: str, base: Path) -> str:
    """A path need not exist here, since a cluster's hosts may have it."""
    path, packed = locate(text, base), "".join(text.split())
    if text and (os.path.exists(path) or os.path.isabs(os.path.expanduser(text))):
        return path
    if re.fullmatch(REQUIREMENT, packed, re.IGNORECASE):
        return packed.lower()
    if python := re.fullmatch(r"python[\d.t]*", text) and shutil.which(text):
        return os.path.abspath(python)
    raise ValueError(
        "expected an environment's folder, its Python, or a requirement such as onnxruntime==1.20.1"
    )


def providers(text: str) -> str:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise ValueError("expected a provider, or several in order, as in tensorrt,cuda")
    return ",".join(names)


def empty_folder(text: str, base: Path) -> str:
    path = locate(text, base)
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise ValueError("it is not an empty folder, and nothing is overwritten. Name a new one")
    return path
