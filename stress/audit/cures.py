"""Try settings on a minimal piece until one makes its symptom go."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stress.audit.subject import Subject
from stress.runtime.installed import OPTIMIZATION_LEVELS
from stress.runtime.optimizers import CURING_SETTINGS, DISABLED, OPTIMIZERS
from stress.schema.audits import AuditCause, Symptom
from stress.schema.units import command_line

SEARCH_S = 20.0
LEVELS = tuple(OPTIMIZATION_LEVELS)


class Cure(NamedTuple):
    cause: AuditCause
    flags: str | None = None
    cured: Subject | None = None
    optimizer: str | None = None


def no_cure(subject: Subject) -> Cure:
    return Cure("provider" if subject.settings.on_device else "kernel")


def find_cure(subject: Subject, symptom: Symptom, works: Callable[[Subject], bool]) -> Cure:
    """`works` says whether the piece runs under other settings, and without the symptom."""
    may_be_threads = symptom in ("wrong", "varies") and subject.settings.intra_threads != 1
    if may_be_threads and works(cured := subject.with_settings(intra_threads=1)):
        return Cure("threads", "--intra-threads 1", cured)
    if symptom == "varies":  # it comes and goes, so any setting could seem to work
        return Cure("nondeterministic")
    cure = no_cure(subject)
    for key in CURING_SETTINGS if symptom != "unset" else ():
        if works(cured := configured(subject, key, "1")):
            return Cure(cure.cause, f"--session-config {key}=1", cured)
    if subject.model.optimization != "none" and works(subject.with_plan(optimization="none")):
        cure = next(optimizer_cures(subject, works))
    return cure._replace(cause="unset-memory") if symptom == "unset" else cure


def optimizer_cures(subject: Subject, works: Callable[[Subject], bool]) -> Iterator[Cure]:
    deadline, already = time.monotonic() + SEARCH_S, subject.model.session_config.get(DISABLED)
    for name in OPTIMIZERS:
        value = f"{already};{name}" if already else name
        if time.monotonic() < deadline and works(cured := configured(subject, DISABLED, value)):
            yield Cure(
                "optimization",
                command_line(["--session-config", f"{DISABLED}={value}"]),
                cured,
                name,
            )
    for level in reversed(LEVELS[: LEVELS.index(subject.model.optimization)]):
        cured = subject.with_plan(optimization=level)
        if level == "none" or works(cured):
            yield Cure("optimization", f"--optimization {level}", cured)


def configured(subject: Subject, key: str, value: str) -> Subject:
    return subject.with_plan(session_config=subject.model.session_config | {key: value})
