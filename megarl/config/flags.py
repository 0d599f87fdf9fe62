"""The command line, generated from the settings."""

import argparse
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from megarl.config.fields import flag
from megarl.config.methods import DEFAULTS, methods_taking, own_help
from megarl.config.root_config import SECTIONS
from megarl.config.yaml_recipe import recipe_text
from megarl.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"megarl {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --help.")


def explain(name: str, field: FieldInfo, method: str = "rl") -> str:
    kind: Any = field.annotation
    kind = get_args(kind)[0] if get_origin(kind) is list else kind
    choices = f" One of: {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
    text = own_help(method, name) or field.description or ""
    default = DEFAULTS[method].get(name, field.default)
    shown = "Default" not in text and default not in ("", [], {})
    return text + choices + (f" Default: {str(default).lower()}." if shown else "")


def parse_settings(parser: Parser, argv: list[str], method: str | None = None) -> dict[str, Any]:
    """Returns the flags that were given, still as text. Unknown ones are kept, for `load_config` to report.

    With a `method`, the help shows only its settings.
    """
    parser.usage = "%(prog)s [--config RECIPE] [--SETTING VALUE ...]"
    absent = argparse.SUPPRESS
    parser.add_argument("--config", default=absent, help="A YAML recipe with these names as keys. Flags override it.")
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for name, field in section.own_fields().items():
            options: dict[str, Any] = {"metavar": "X"}
            if get_origin(field.annotation) is list:
                options |= {"nargs": "+", "action": "extend"}
            if field.annotation is bool:
                options = {"action": argparse.BooleanOptionalAction}
            text = explain(name, field, method or "rl").replace("%", "%%")
            is_shown = method is None or method in methods_taking(name)
            group.add_argument(flag(name), default=absent, help=text if is_shown else absent, **options)
    known, rest = parser.parse_known_args([_with_dashes(word) for word in argv])
    if rest and not rest[0].startswith("-"):
        parser.error(f"{rest[0]!r} belongs to no flag")
    if getattr(known, "config", ""):
        recipe_text(Path(known.config))  # one that cannot be read is refused before the slow imports
    return vars(known) | {word.partition("=")[0]: True for word in rest if word.startswith("--") or word == rest[0]}


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
