"""What a parent process must know of the runtime, which it never imports."""

import re

OPTIMIZATION_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC"}
OPTIMIZATION_LEVELS |= {"extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
FILE_SETTINGS = re.compile(
    r"path|lib|dir|file|cache|config|dump|profil|backend|context", re.IGNORECASE
)

PREAMBLE = re.compile(
    r"Error in execution: |\[ONNXRuntimeError\] : \d+ : \w+ : |^[^[]*\[[EW]:onnxruntime[^]]*\] "
)
SOURCE_LOCATION = re.compile(
    r"\S+\.(?:cc|h|cpp):\d+ [^()]*\([^()]*(?:\([^()]*\)[^()]*)*\)( const)?( \[with[^]]*\])? "
)


def without_source_places(message: str) -> str:
    return SOURCE_LOCATION.sub("", PREAMBLE.sub("", message))


def may_name_a_file(key: str, value: str) -> bool:
    """Some of the runtime's settings name a library to load or a file to write."""
    return bool(FILE_SETTINGS.search(key)) or not re.fullmatch(r"[\w+-]*", value)


def provider_title(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")
