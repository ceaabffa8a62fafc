"""Show a run as lines fit for a log file."""

from stress.api import Job

LOOK_S = 1.0
FINDINGS_SHOWN = 100


def print_progress(job: Job, to_stderr: bool = False) -> None:
    """A line every five seconds at first, then every minute, and each new finding at once."""
    shown: set[object] = set()
    next_line = 2.0
    while not job.is_over(LOOK_S):
        from stress.cli.console import show
        from stress.report.summary import finding_line, local_time, progress_line
        from stress.report.terminal import text

        snapshot = job.run.snapshot()
        report = snapshot.report
        for finding in report.findings:
            detail = finding.failure.text if finding.failure else ""
            key = finding.kind, finding.severity, finding.model, finding.host, detail
            if key not in shown and len(shown) < FINDINGS_SHOWN and not report.complete:
                shown.add(key)
                show(
                    text(f"{local_time()} ") + finding_line(finding),
                    error=to_stderr,
                )
        if report.seconds >= next_line - LOOK_S / 2 and not report.complete:
            show(progress_line(snapshot), error=to_stderr)
            next_line = report.seconds + (5 if report.seconds < 55 or report.plan.verbose else 60)
