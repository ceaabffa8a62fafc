"""report.json and failure.json: writing them, reading them back, and their schema."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stress.schema.errors import InputError, accessing
from stress.schema.report import SCHEMA, Bundle, Report
from stress.schema.units import MB

Stored = TypeVar("Stored", Report, Bundle)
MAX_BYTES = 1024 * MB


class Versioned(msgspec.Struct):
    schema: int


def to_json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


def read_stored(path: Path, kind: type[Stored]) -> Stored:
    what = "report" if kind is Report else "failure bundle"
    with accessing(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path}: too large for a {what}. Name the one that modelstress wrote."
            )
        data = path.read_bytes()
    try:
        content = data.decode("utf-8-sig")
        if (version := msgspec.json.decode(content, type=Versioned).schema) > SCHEMA:
            raise InputError(f"{path}: its format is {version}, from a newer release. Upgrade.")
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"{path}: not a modelstress {what} ({error}). Use the file as modelstress wrote it."
        ) from None


def report_schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **msgspec.json.schema(Report),
    }
