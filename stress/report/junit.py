"""junit.xml: a test case for each model and kind of check."""

from io import BytesIO
from typing import Any, get_args

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from stress.report import words
from stress.schema.report import Finding, Kind, ModelReport, Report
from stress.schema.units import printable


def to_junit(report: Report) -> bytes:
    document: Any = JUnitXml("modelstress")
    grouped: dict[tuple[str | None, str | None], list[Finding]] = {}
    for finding in report.findings:
        grouped.setdefault((finding.model, finding.host), []).append(finding)
    for model in report.models:
        own = grouped.pop((model.name, model.host), [])
        cases = [
            case(
                report,
                model.label,
                kind,
                [f for f in own if f.kind == kind],
                not_checked(report, model, kind),
            )
            for kind in get_args(Kind)
        ]
        cases[0].time = model.seconds
        document.add_testsuite(suite(report, model.label, cases))
    # Findings that belong to no one model, and a run that did not finish, must show too.
    cases = [
        case(report, "run", words.heading(f), [f], None) for rest in grouped.values() for f in rest
    ]
    cases.append(TestCase("completed", "run"))
    if report.verdict in ("error", "interrupted"):
        cases[-1].result = [Error(printable(report.reason), report.verdict)]
    document.add_testsuite(suite(report, "run", cases))
    document.update_statistics()
    document.write(output := BytesIO(), pretty=False)
    return output.getvalue()


def suite(report: Report, name: str, cases: list[Any]) -> Any:
    result: Any = TestSuite(printable(name))
    result.timestamp = report.started[:19]
    result.add_testcases(cases)
    return result


def case(
    report: Report, owner: str, name: str, findings: list[Finding], skipped: str | None
) -> Any:
    result: Any = TestCase(printable(name), printable(owner), 0)
    story = "\n".join(
        "\n".join(
            [f.message, *(f"{label}: {text}" for label, text in words.explanation(report, f))]
        )
        for f in findings
    )
    if failing := [finding for finding in findings if finding.severity == "fail"]:
        failure = Failure(printable(failing[0].message), failing[0].cause or failing[0].kind)
        failure.text = printable(story)
        result.result = [failure]
    elif unjudged := [finding for finding in findings if finding.unjudged]:
        result.result = [Error(printable(unjudged[0].message), "not judged")]
    elif findings:
        result.system_out = printable(story)
    elif skipped:
        result.result = [Skipped(skipped)]
    return result


def not_checked(report: Report, model: ModelReport, kind: str) -> str | None:
    """Why a check did not take place. A check that did not must not show as passed."""
    wanted = words.plan_of(report, model.name)
    is_audited = model.audit and model.audit.against_plain
    if kind == "incorrect" or (
        report.plan.audit_s and kind in ("mismatch", "error", "crash", "hang")
    ):
        return None if is_audited else "no node was audited"
    if not model.inferences:
        return "nothing was measured"
    shared = any(
        f.kind == kind and f.model is None and f.host == model.host for f in report.findings
    )
    reasons = {
        "mismatch": None if model.checked else "output values were not compared",
        "reference": None
        if model.checked and model.samples and model.samples.references
        else "no reference was compared",
        "threshold": no_threshold(report, model)
        if wanted.requirements or wanted.rate
        else "no requirement",
        "leak": None if "leak" in model.trends_judged else "too short to judge",
        "slowdown": None if "slowdown" in model.trends_judged else "too short to judge",
    }
    return "found in a process that models share: see run" if shared else reasons.get(kind)


def no_threshold(report: Report, model: ModelReport) -> str | None:
    own = (r for r in report.requirements if (r.model, r.host) == (model.name, model.host))
    return next((f"{r.requirement} was not judged" for r in own if not r.judged), None)
