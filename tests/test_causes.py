"""Each kind of evidence leads to its cause, and weaker evidence does not."""

import pytest
from msgspec.structs import replace

from stress.schema.facts import Evidence, Repeats
from stress.verdict.causes import explain

RARE = Evidence(
    mismatches=1, calls=10_000, retry_right=True, alone=Repeats(5000, 0, 1), fresh=Repeats(64, 0, 1)
)
CROWDED = replace(RARE, mismatches=500, had_company=True)
VARYING = replace(
    RARE, mismatches=900, alone=Repeats(32, 30, 9, True, 4, 31), fresh=Repeats(32, 29, 9)
)
STEADY, ODD = (0,) * 8, (1,) * 8


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        (None, "unknown"),
        (RARE, "transient"),
        (replace(RARE, retry_right=False), "unknown"),
        (replace(RARE, unwritten=True), "stale"),
        (replace(RARE, holds_sample=0), "stale"),
        (replace(RARE, on_first_call=1), "first-run"),
        (replace(RARE, mismatches=2, on_first_call=1), "transient"),
        (replace(RARE, alone=Repeats(32, 30, 9), fresh=Repeats(32, 29, 9)), "nondeterministic"),
        (replace(RARE, alone=Repeats(32, 32, 1, True)), "session-state"),
        (replace(RARE, reloaded=True, retry_right=False), "session-state"),
        (replace(RARE, alone=Repeats(32, 2, 2)), "unknown"),
        (replace(RARE, overwrote=True), "overwrite"),
        (replace(RARE, history=(0, 1)), "history"),
        (replace(RARE, follows_unset_memory=True, unwritten=True), "unset-memory"),
        (replace(VARYING, one_thread=Repeats(256, 0, 1)), "threads"),
        (replace(VARYING, one_thread=Repeats(256, 200, 9)), "nondeterministic"),
        (replace(VARYING, one_thread=Repeats(2, 0, 1)), "nondeterministic"),
        (CROWDED, "concurrency"),
        (replace(CROWDED, alone=Repeats(20, 0, 1)), "unknown"),
        (replace(RARE, cpu_answers={0: STEADY, 1: ODD, 2: STEADY}), "core"),
        (replace(RARE, cpu_answers={0: STEADY, 1: (0, 1, 0, 0, 0, 0, 0, 0)}), "transient"),
    ],
)
def test_the_evidence_decides_the_cause(seen, cause):
    assert explain(seen).cause == cause


def test_the_odd_core_is_named_against_the_majority():
    evidence = explain(replace(RARE, cpu_answers={0: ODD, 1: ODD, 2: STEADY})).evidence
    assert "CPU 2 gave another result than CPUs 0, 1" in evidence
