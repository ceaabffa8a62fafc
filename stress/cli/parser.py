"""Build argument parsers from the table of options."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from stress.planning.options import GROUPS, Option
from stress.schema.errors import InputError, suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str, epilog: str = "") -> None:
        super().__init__(
            f"modelstress {command}".strip(),
            f"%(prog)s {usage}",
            description,
            epilog,
            formatter_class=HelpFormatter,
            allow_abbrev=False,
        )
        self.set_defaults(flags=[])
        self.groups: dict[str, Any] = {}

    def group(self, title: str) -> Any:
        if title not in self.groups:
            self.groups[title] = self.add_argument_group(title)
        return self.groups[title]

    def add_options(self, only: Collection[str] | None = None, but: Collection[str] = ()) -> None:
        """Add the plan's options. They are kept as typed, until the models' names are known."""
        for title, options in GROUPS.items():
            for option in options:
                if (only is None or option.key in only) and option.key not in but:
                    self.add_option(title, option)

    def add_option(self, title: str, option: Option) -> None:
        how: dict[str, Any] = {"action": "append", "metavar": option.metavar}
        how["type"] = lambda text: (option, text)
        if not option.metavar:
            how = {"action": "append_const", "const": (option, str("--no-" not in option.flag))}
        self.group(title).add_argument(*option.flags.split(), dest="flags", help=option.help, **how)

    def add_out(self) -> None:
        help = "the run folder (default: a new one in modelstress-runs)"
        self.group("output").add_argument("--out", metavar="DIR", help=help)

    def add_printing(self, without_tui: str) -> None:
        output = self.group("output")
        output.add_argument("--no-tui", action="store_true", help=without_tui)
        output.add_argument("-q", "--quiet", action="store_true", help="print only the verdict")
        output.add_argument("--json", action="store_true", help="print the report, and only that")

    def add_models(self) -> None:
        self.add_argument("paths", nargs="*", help=argparse.SUPPRESS)
        help = "the models, as a flag"
        how: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "MODEL"}
        self.add_argument("-m", "--models", help=help, **how)

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_intermixed_args(with_verbose_level(arguments))
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0])
            known = [flag for flag in self._option_string_actions if flag.startswith("--")]
            hint = suggest(word.split("=")[0], known)
            self.error(f"cannot use {word!r}" + (f". {hint[:-1]}?" if hint.endswith("?") else ""))
        return parsed

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}{'.' * (message[-1] != '?')} See `{self.prog} --help`.")


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str, **_: object) -> None:
        super().__init__(prog, max_help_position=34)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        return f"{', '.join(action.option_strings)} {action.metavar}{'...' * (action.nargs == '+')}"


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Let argparse show what a parser expects."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return convert


def with_verbose_level(arguments: Sequence[str]) -> list[str]:
    """Spell out the level of a bare -v, so that it cannot take a model for one."""
    result = list(arguments)
    for position, word in enumerate(arguments):
        has_level = "".join(arguments[position + 1 : position + 2]).isdigit()
        if re.fullmatch("-v{2,3}", word) or (word in ("-v", "--verbose") and not has_level):
            result[position] = f"--verbose={word.count('v')}"
    return result
