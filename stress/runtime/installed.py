"""What a parent process must know of the runtime, which it never imports."""

import re

FILE_SETTINGS = re.compile(
    r"path|lib|dir|file|cache|config|dump|profil|backend|context", re.IGNORECASE
)


def installed_version() -> str | None:
    from importlib.metadata import distributions

    found = (d for d in distributions() if re.fullmatch(r"onnxruntime(-[a-z]+)?", d.name or ""))
    return next((distribution.version for distribution in found), None)


def may_name_a_file(key: str, value: str) -> bool:
    """Some of the runtime's settings name a library to load or a file to write."""
    return bool(FILE_SETTINGS.search(key)) or not re.fullmatch(r"[\w+-]*", value)


def provider_title(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")
