"""The one error that users see, and helpers that word it."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike


class InputError(Exception):
    """A run cannot start. The message names the file or option, the cause and the remedy."""


class RuntimeRefusal(InputError):
    """The runtime does not load a model, or takes no input for it."""


class RejectedInput(RuntimeRefusal):
    """A user's input file was read, and the model returns an error for it."""


class ProviderRefused(RuntimeRefusal):
    """A provider did not load, and the runtime may have only logged why."""


def missing_package(option: str, package: str) -> InputError:
    """The advice never names modelstress's extras: they would install a runtime over the user's."""
    return InputError(
        f"{option} needs the package {package} beside modelstress. Add it with `pip install "
        f"{package}`, `pipx inject modelstress {package}` or uv's `--with {package}`."
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or lists the valid ones."""
    valid = [choice for choice in choices if choice != word]
    if nearest := difflib.get_close_matches(word.lower(), valid, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(valid[:12]) + (", ..." if len(valid) > 12 else "")
    return f"Choose from: {listed}." if valid else "There are none."


@contextmanager
def accessing(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path}: {cause}. Check the path and its permissions.") from None


def own_fault(error: Exception) -> str:
    """One line for an error that no check of ours expected."""
    if isinstance(error, MemoryError | OSError) or "can't start new thread" in str(error):
        cause = str(error) or "out of memory"
        return f"the system refused modelstress ({cause}). Check its limits, as with `ulimit -a`."
    if isinstance(error, ModuleNotFoundError):
        return f"the package {error.name} is missing. Add it where modelstress is installed."
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    what = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return f"modelstress itself failed ({what}, at {file}:{line}). Please report this."
