"""Keep the first few failures of a model as evidence, and count the rest."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stress.schema.facts import Evidence, Failure, FailureKind, Phase, largest
from stress.schema.plan import ModelPlan
from stress.schema.units import MB, timestamp
from stress.system.cpus import current_cpu
from stress.tensors.differences import size_of
from stress.tensors.formats import write_npz
from stress.tensors.types import Values
from stress.workload.checker import Fault
from stress.workload.episodes import Step

KEPT_PER_KIND = 3
ERROR_GROUPS = 10
OTHER_ERRORS = "(other messages)"
LARGE_BUNDLE = 32 * MB  # a model's first bundle may be larger, and later ones not


class CallId(NamedTuple):
    """Which call this was."""

    phase: Phase
    number: int
    worker: int
    step: Step
    opens_session: bool = False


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
        self.evidence = Evidence()

    def wrong(self, call: CallId, faults: list[Fault], actual: Values) -> bool:
        """Returns whether this is the model's first mismatch, which triage will look into."""
        cpu, first = current_cpu(), False
        with self.lock:
            if faults[0].kind == "mismatch":
                if first := self.first_mismatch is None:
                    self.first_mismatch, self.first_cpu = call, cpu
                    self.mismatched_outputs = {found.output for found in faults[0].differences}
                seen, found = self.evidence, faults[0].differences
                self.evidence = replace(
                    seen,
                    mismatches=seen.mismatches + 1,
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
                    bundle = bundle or self.save(fault.kind, files)
                if self.is_worst_miss(fault) or keep:
                    failure = failure_at(call, fault.kind, cpu, bundle if keep else None)
                    failure = replace(failure, differences=tuple(fault.differences))
                    self.send(failure)
        return first

    def error(self, call: CallId, text: str, inputs: Values) -> str:
        """Returns the message that this error is counted under."""
        group = re.sub(r"\b0x[0-9a-fA-F]{6,}", "0x...", text)
        with self.lock:
            if group not in self.messages:
                if len(self.messages) >= ERROR_GROUPS:
                    return OTHER_ERRORS
                self.messages.add(group)
                bundle = self.save("error", {"inputs": inputs}) if self.has_room("error") else None
                failure = failure_at(call, "error", current_cpu(), bundle)
                self.send(replace(failure, text=group))
        return group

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

    def has_room(self, kind: FailureKind) -> bool:
        self.kept[kind] += 1
        return self.kept[kind] <= KEPT_PER_KIND

    def save(self, kind: FailureKind, files: dict[str, Values]) -> str | None:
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
    now, label = timestamp("milliseconds"), call.phase.label
    return Failure(kind, label, call.number, call.worker, call.step.sample, now, cpu, bundle=bundle)
