"""Keep the first few failures of a model as evidence, and count the rest."""

import math
import os
import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stress.graph.noise_offset import OFFSET
from stress.schema.facts import Difference, Evidence, Failure, FailureKind, Phase, largest
from stress.schema.plan import ModelPlan
from stress.schema.units import MB, timestamp
from stress.system.cpus import current_cpu
from stress.system.status import NO_SAMPLE
from stress.tensors.differences import size_of
from stress.tensors.formats import write_npz
from stress.tensors.types import Values, copy_of
from stress.workload.checker import Fault
from stress.workload.episodes import Step, without

KEPT_PER_KIND = 3
ERROR_GROUPS = 10
LAST_INPUTS = "before/last"
OTHER_ERRORS = "(other messages)"
LARGE_BUNDLE = 32 * MB  # a model's first bundle may be larger, and later ones not


class CallId(NamedTuple):
    """Which call this was."""

    phase: Phase
    number: int
    worker: int
    step: Step
    opens_session: bool = False
    previous: Step | None = None  # of the call before it
    cpu: int | None = None  # if it was not made just now
    doubt: str = ""  # how the step that went wrong may lie elsewhere than at this one


class FailureLog:
    """Shared by a model's workers, which come here only when something has gone wrong."""

    def __init__(
        self, folder: Path | None, model: ModelPlan, send: Callable[[Failure], None]
    ) -> None:
        self.folder, self.model, self.send = folder, model, send
        self.lock = threading.Lock()
        self.kept: Counter[str] = Counter()
        self.bundles = 0
        self.worst_miss = (0.0, 0.0)
        self.messages: set[str] = set()
        self.first_mismatch: CallId | None = None
        self.mismatched_outputs: set[str] = set()  # in the first mismatch
        self.first_cpu: int | None = None
        self.kept_mismatches: list[tuple[Failure, Step, Values]] = []
        self.evidence = Evidence()

    def wrong(self, call: CallId, faults: list[Fault], actual: Values) -> bool:
        """Returns whether this is the model's first mismatch, which triage will look into."""
        cpu, first = current_cpu() if call.cpu is None else call.cpu, False
        with self.lock:
            if faults[0].kind == "mismatch":
                if first := self.first_mismatch is None:
                    self.first_mismatch, self.first_cpu = call, cpu
                    self.mismatched_outputs = {found.output for found in faults[0].differences}
                seen, found = self.evidence, faults[0].differences
                self.evidence = replace(
                    seen,
                    mismatches=seen.mismatches + 1,
                    overwrote=seen.overwrote or faults[0].is_overwrite,
                    roundings=largest([seen.roundings, *(d.roundings for d in found)]),
                    on_first_call=seen.on_first_call + call.opens_session,
                    atol_needed=largest([seen.atol_needed, *(d.atol_needed for d in found)]),
                    rtol_needed=largest([seen.rtol_needed, *(d.rtol_needed for d in found)]),
                )
            bundle = None
            for fault in faults:
                if keep := self.has_room(fault.kind):
                    files = {
                        "inputs": call.step.inputs,
                        "expected": fault.expected,
                        "actual": actual,
                    }
                    if (
                        call.previous
                        and call.previous.part == call.step.part
                        and fault.kind == "mismatch"
                    ):
                        files[LAST_INPUTS] = call.previous.inputs
                    bundle = bundle or self.save(fault.kind, files)
                if self.is_worst_miss(fault) or keep:
                    failure = failure_at(call, fault.kind, cpu, bundle if keep else None)
                    failure = replace(failure, differences=tuple(fault.differences))
                    self.send(failure)
                    if keep and fault.kind == "mismatch" and size_of(actual) <= LARGE_BUNDLE:
                        self.kept_mismatches.append((failure, call.step, copy_of(actual)))
        return first

    def reverse(
        self, failure: Failure, right: Values, wrong: Values, found: list[Difference]
    ) -> None:
        """Correct a mismatch whose baseline turned out to be the wrong side."""
        with suppress(OSError):
            for name, values in (("expected", right), ("actual", wrong)):
                if self.folder and failure.bundle:
                    write_npz(self.folder / failure.bundle / f"{name}.npz", values)
        self.send(replace(failure, differences=tuple(found)))

    def invalid(self, call: CallId, kind: FailureKind, text: str) -> None:
        with self.lock:
            if self.has_room(f"invalid {kind}"):
                bundle = self.save("invalid", {"inputs": call.step.inputs})
                failure = failure_at(call, kind, None, bundle)
                self.send(replace(failure, text=text, invalid=True))

    def error(self, call: CallId, text: str) -> str:
        """Returns the message that this error is counted under."""
        group = re.sub(r"\b0x[0-9a-fA-F]{6,}", "0x...", text)
        with self.lock:
            if group not in self.messages:
                if len(self.messages) >= ERROR_GROUPS:
                    return OTHER_ERRORS
                self.messages.add(group)
                bundle = (
                    self.save("error", {"inputs": call.step.inputs})
                    if self.has_room("error")
                    else None
                )
                failure = failure_at(call, "error", current_cpu(), bundle)
                self.send(replace(failure, text=group))
        return group

    def new_bundle(self, kind: FailureKind, inputs: Values) -> tuple[str, Path] | None:
        with self.lock:
            bundle = self.save(kind, {"inputs": without(inputs, [OFFSET])})
        return (bundle, self.folder / bundle) if bundle and self.folder else None

    def hold_for_a_crash(self, inputs: Values | None) -> None:
        """For inputs that the supervisor could not build again. None removes them."""
        if not self.folder:
            return
        file = self.folder / f"failures/{self.model.folder_name}-crash/inputs.npz"
        with suppress(OSError):
            if inputs is not None:
                write_npz(file, without(inputs, [OFFSET]))
            else:
                file.unlink()
                os.removedirs(file.parent)

    def is_worst_miss(self, fault: Fault) -> bool:
        """The tolerance that a finding suggests must cover every miss, not only those kept."""
        if fault.kind != "reference":
            return False
        needs = [(d.atol_needed, d.rtol_needed) for d in fault.differences]
        atol, rtol = (
            max(math.inf if need is None else need for need in column)
            for column in zip(self.worst_miss, *needs, strict=True)
        )
        worse, self.worst_miss = (atol, rtol) != self.worst_miss, (atol, rtol)
        return worse

    def count_calls(self, calls: int) -> None:
        with self.lock:
            self.evidence = replace(self.evidence, calls=self.evidence.calls + calls)

    def note(self, **seen: object) -> None:
        with self.lock:
            self.evidence = replace(self.evidence, **seen)

    def has_room(self, kind: str) -> bool:
        self.kept[kind] += 1
        return self.kept[kind] <= KEPT_PER_KIND

    def save(self, kind: str, files: dict[str, Values]) -> str | None:
        folder = self.folder
        if not folder or (self.bundles and sum(map(size_of, files.values())) > LARGE_BUNDLE):
            return None
        self.bundles += 1
        bundle = f"failures/{self.model.folder_name}-{self.bundles}-{kind}"
        with suppress(OSError):  # a full disk costs the evidence, not the finding
            for name, values in files.items():
                write_npz(folder / bundle / f"{name}.npz", values)
            return bundle
        return None


def failure_at(call: CallId, kind: FailureKind, cpu: int | None, bundle: str | None) -> Failure:
    sample = None if call.step.sample == NO_SAMPLE else call.step.sample
    now, label = timestamp("milliseconds"), call.phase.label
    failure = Failure(kind, label, call.number, call.worker, sample, now, cpu, bundle=bundle)
    return replace(failure, step=call.step.title + call.doubt, part=call.step.part)
