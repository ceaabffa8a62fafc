"""`modelstress inspect`: a model, and the samples that a run would use."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from stress.cli.console import show
from stress.cli.execute import describe
from stress.cli.parser import Parser
from stress.planning.build import build_plan
from stress.planning.options import INPUT_KEYS
from stress.report import words
from stress.report.episodes import episode_details
from stress.report.summary import verdict
from stress.report.terminal import labelled, text
from stress.schema.facts import TensorSpec
from stress.schema.units import counted, show_bytes

MOST_ALIKE = 4
ALSO = (
    "reference",
    "workers",
    "atol",
    "rtol",
    "custom_ops",
    "runtime",
    "provider",
    "provider_library",
    "timeout",
    "load_timeout",
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("inspect", "MODEL... [options]", "Show each model and the samples for it.")
    parser.add_models()
    parser.add_options([*INPUT_KEYS, *ALSO], but=["save_samples"])
    args = parser.read(arguments)
    plan = build_plan([*args.paths, *args.models], args.flags, open_ended=False)
    report = describe(plan)
    for wanted, model in zip(plan.models, report.models, strict=True):
        if not (info := model.info) or not model.samples:
            continue
        external = f", with {', '.join(info.external_data[:4])}" if info.external_data else ""
        facts = [
            ("file", wanted.path),
            ("size", f"{show_bytes(info.size)}, {counted(info.nodes, 'node')}{external}"),
            ("sha256", info.sha256),
            ("opsets", ", ".join(f"{domain} {version}" for domain, version in info.opsets.items())),
            ("random", ", ".join(info.random_operators) or "no random operators"),
            ("inputs", tensor_lines(info.inputs) or "none"),
            ("outputs", tensor_lines(info.outputs)),
            *episode_details(wanted, model),
            ("samples", "\n".join(words.inputs(model, most=1000))),
            ("checks", words.checking(plan, wanted, model)),
        ]
        show(text(model.name, "bold"), labelled(facts, indent=2), "")
    if report.findings or report.verdict == "interrupted":
        show(*verdict(replace(report, notes=())))
    return report.exit_code


def tensor_lines(specs: Sequence[TensorSpec]) -> str:
    """Many that differ only in a number, as the layers of a cache do, get one line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for spec in specs:
        key = re.sub(r"\d+", "", spec.name), words.tensor_type(spec)
        groups.setdefault(key, []).append(spec.name)
    lines = []
    for (_, kind), names in groups.items():
        shown = [f"{names[0]} to {names[-1]}"] if len(names) > MOST_ALIKE else names
        lines += [f"{name}: {kind}" for name in shown]
    return "\n".join(lines)
