"""The `modelstress` fixture. Every pytest run imports this file, so it imports next to nothing."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stress.planning.arguments import ModelArgument
    from stress.schema.report import Report


class Tester:
    """The API's functions, each of which fails the test unless its verdict is a pass."""

    __test__ = False

    def run(self, *models: "ModelArgument", **options: Any) -> "Report":
        return passing("run", models, options)

    def audit(self, *models: "ModelArgument", **options: Any) -> "Report":
        return passing("audit", models, options)

    def capacity(self, *models: "ModelArgument", **options: Any) -> "Report":
        return passing("capacity", models, options)

    def compare(self, first: "ModelArgument", second: "ModelArgument", **options: Any) -> "Report":
        from stress.planning.values import requirement

        report = passing("compare", (first, second), options)
        parsed = (requirement(result.requirement) for result in report.requirements)
        if not any(r.is_about_agreement for each in parsed for (r,) in each.values()):
            message = "Any two models would pass. Require some agreement, such as 'cosine>0.99'."
            pytest.fail(message, pytrace=False)
        return report


def passing(
    function: str, models: tuple["ModelArgument", ...], options: dict[str, Any]
) -> "Report":
    from stress import api
    from stress.report.summary import plain_verdict
    from stress.schema.errors import InputError

    try:
        report: Report = getattr(api, function)(*models, **options)
    except InputError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if report.verdict != "pass":
        pytest.fail(plain_verdict(report), pytrace=False)
    return report


@pytest.fixture
def modelstress() -> Tester:
    """`modelstress.run(...)`, which fails the test with the findings and keeps the run folder."""
    return Tester()
