"""What only a comparison of hosts can show: one that is always wrong, or slow."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high

from stress.schema.facts import platform_name
from stress.schema.report import Environment, Finding, ModelReport
from stress.schema.units import counted, figure

SLOW_HOST = 1.5
# How two hosts' baselines differ: None if they agree within the tolerance.
Disagreement = Callable[[ModelReport, ModelReport], str | None]


def compare_hosts(
    rows: Sequence[ModelReport],
    environments: dict[str, Environment],
    disagreement: Disagreement | None,
    t: float,
) -> tuple[list[Finding], list[str]]:
    """The findings and the notes. With no `disagreement`, outputs are not compared."""
    groups, findings = peer_groups(rows, environments), list[Finding]()
    for peers in groups:
        findings += odd_outputs(peers, disagreement, 0.0) if disagreement else ()
        findings += slow_hosts(peers, t)
    alone = ", ".join(sorted({str(peers[0].host) for peers in groups if len(peers) == 1}))
    return findings, [
        f"No peer with the same CPU, runtime, device and threads for {alone}."
    ] * bool(alone)


def peer_groups(
    rows: Sequence[ModelReport], environments: dict[str, Environment]
) -> list[list[ModelReport]]:
    """Rows that should give the same bits: one model on the same CPU, runtime and device."""
    groups: dict[object, list[ModelReport]] = defaultdict(list)
    for row in rows:
        if row.session:
            environment = environments[str(row.host)]
            runtime = platform_name(row.versions, row.session.device)
            setup = row.session.provider, row.session.intra_threads
            groups[row.name, environment.cpu, runtime, setup].append(row)
    return list(groups.values())


def odd_outputs(
    peers: list[ModelReport], disagreement: Disagreement, t: float
) -> Iterator[Finding]:
    camps: list[list[ModelReport]] = []
    for row in peers:
        if camp := next((camp for camp in camps if not disagreement(camp[0], row)), None):
            camp.append(row)
        else:
            camps.append([row])
    if len(camps) < 2:
        return
    most, *others = sorted(camps, key=len, reverse=True)
    name = most[0].name
    if 2 * len(most) <= len(peers):
        sides = " against ".join(hosts_of(camp) for camp in (most, *others[:3]))
        message = f"the hosts disagree, and there is no majority to say who is right: {sides}"
        advice = "Add hosts, or give a trusted --reference."
        yield Finding("mismatch", "fail", name, message, "host", next_step=advice, time_s=t)
        return
    for row in (row for camp in others for row in camp):
        yield Finding(
            "mismatch",
            "fail",
            name,
            f"its baseline differs from that of {counted(len(most), 'other host')}: "
            f"{disagreement(most[0], row)}",
            "host",
            "They have the same CPU, runtime and device, and got the same inputs.",
            "Compare its firmware, drivers and libraries with theirs, then test its hardware.",
            time_s=t,
            host=row.host,
        )


def hosts_of(rows: list[ModelReport]) -> str:
    return ", ".join(str(row.host) for row in rows[:4]) + (", ..." if rows[4:] else "")


def slow_hosts(peers: list[ModelReport], t: float) -> Iterator[Finding]:
    # At a fixed rate, a slow host shows in its service time and not in its throughput.
    speeds = {
        row.host: 1 / row.pacing.service_ms.mean
        if row.pacing and row.pacing.rate_per_s
        else row.throughput_per_s
        for row in peers
        if row.state == "done" and row.seconds >= 1 and row.inferences
    }
    usual = median_high(speeds.values()) if speeds else 0
    for host, speed in speeds.items():
        if (ratio := usual / speed) >= SLOW_HOST:
            message = f"it is {figure(ratio)} times slower than its peers' median"
            advice = "Check its cooling, clocks, memory and other programs."
            yield Finding(
                "slowdown", "warn", peers[0].name, message, next_step=advice, time_s=t, host=host
            )
