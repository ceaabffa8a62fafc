"""Text to tokens and back, through a tokenizer.json."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from stress.schema.errors import InputError, accessing
from stress.schema.units import MB

MAX_BYTES = 4 * MB


@lru_cache(1)
def load_tokenizer(path: str) -> Any:
    """Without its own padding and truncation, which would change a text unseen."""
    from tokenizers import Tokenizer

    with accessing(path):
        data = Path(path).read_bytes()
    try:
        settings = json.loads(data) | {"padding": None, "truncation": None}
        tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
        # From tokenizers 1.0 on, it must be compiled. transformers still asks for older ones.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:
        raise InputError(f"{path}: not a tokenizer ({error}). Export it again.") from None


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError("a text is limited to 4 MB. Cut it shorter.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("not UTF-8 text. Save it as UTF-8.")
    return text.rstrip("\n")
