"""Hosts' snapshots are merged into one report, with no Dask."""

import pytest
from simulation import final_report, interval, simulated_run

from stress.cluster.state import ClusterState
from stress.schema.facts import SessionInfo
from stress.schema.messages import Started
from stress.schema.plan import ModelPlan, Plan
from stress.system.sensors import describe_machine


def host_snapshot(digest="same", ns=2**17, threads=1):
    state = simulated_run("m")
    session = SessionInfo("CPUExecutionProvider", {}, threads, 1, True, 1, 1, True, (), (), digest)
    state.apply(Started(0, session), 0)
    state.apply(interval(0, 2, ns, "done", calls=2**30 // ns), 2)
    final_report(state, 2)
    return state.snapshot(2)


def merged_report(**hosts):
    plan = Plan((ModelPlan("m", "m.onnx"),))
    cluster = ClusterState(plan, list(hosts), describe_machine(), "out")
    for name, snapshot in hosts.items():
        if snapshot:
            cluster.hosts[name].finish(snapshot)
        else:
            cluster.hosts[name].lose("it stopped answering", 1)
    cluster.end(None)

    def disagreement(one, other):
        return None if one.session.baseline_sha256 == other.session.baseline_sha256 else "differs"

    return cluster.snapshot(3, disagreement).report


def found(report):
    return [(f.kind, f.severity, f.host) for f in report.findings]


def test_counts_add_up_and_percentiles_come_from_the_merged_histograms():
    report = merged_report(a=host_snapshot(), b=host_snapshot(), c=host_snapshot(ns=2**20))
    (combined,) = report.combined
    assert (report.verdict, combined.inferences) == ("pass", 2 * 8192 + 1024)
    latency = combined.latency_ms
    assert [latency.p90, latency.p99] == pytest.approx([2**17 / 1e6, 2**20 / 1e6], rel=0.01)
    assert found(report) == [("slowdown", "warn", "c")]


def test_the_majority_names_the_odd_host_among_peers_only():
    same = {"a": host_snapshot(), "b": host_snapshot()}
    report = merged_report(**same, c=host_snapshot("other"))
    assert found(report) == [("mismatch", "fail", "c")]
    assert [host.verdict for host in report.hosts] == ["pass", "pass", "fail"]
    apart = merged_report(**same, c=host_snapshot("other", threads=2))
    assert (apart.verdict, apart.notes[-1].startswith("No peer")) == ("pass", True)


def test_a_lost_host_fails_the_run():
    report = merged_report(a=host_snapshot(), b=None)
    assert (report.exit_code, report.models[1].state) == (1, "lost")
    assert found(report) == [("crash", "fail", "b")]
