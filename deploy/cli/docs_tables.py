"""Generates the manual's two pages of flags from the settings and from the tables of SGLang's flags.

`python -m twostroke.deploy.cli.docs_tables docs/reference` rewrites them. A test fails if they are stale.
"""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any

from ...common.config.base import flag_of
from ...common.config.server import WorkerSettings
from .flags import COMMON_HEADING, argparse_options, flag_fields, flags_of, group_flags, help_of
from .main import COMMANDS
from .sglang_flags import ROUTER_FLAGS, VALUES, WORKER_FLAGS, Ignored, Implied, Refused, Renamed, Rule
from .sglang_translate import IGNORED_VARIABLES, TIMEOUT_VARIABLES, VARIABLE_DOCS

_GENERATED = f"`python -m {__spec__.name} docs/reference` generates this page."


def cli_page() -> str:
    """Returns cli.md. It has the examples and groups of `--help`, but lists shared worker flags once."""
    text = (
        "# The command line\n\n`twostroke` and `python -m twostroke` are the same command. The servers also "
        f"take [SGLang's flags](sglang-flags.md).\n{_GENERATED}\n\n| Command | Purpose |\n|---|---|\n"
    )
    text += "".join(f"| [`{name}`](#{name}) | {command.summary} |\n" for name, command in COMMANDS.items())
    for name, command in COMMANDS.items():
        text += f"\n## `{name}`\n\n{command.summary}.\n\n```sh\ntwostroke {name} {command.example}\n```\n"
        inherited = []
        if name != "serve" and issubclass(command.settings, WorkerSettings):
            inherited = list(flag_fields(WorkerSettings))
            fixed = ", ".join(f"`{flag_of(each)}`" for each in command.fixed)
            text += f"\nIt also takes the flags of [`serve`](#serve), but sets {fixed} itself.\n"
        for heading, members in group_flags(command.settings, command.common.split()).items():
            listed = [each for each in members if heading == COMMON_HEADING or each not in inherited]
            if rows := [_row(each) for each in listed if each.name not in command.fixed]:
                text += _table(f"### {heading}", "Flag | Meaning", rows)
    return text


def _row(declared: Field[Any]) -> tuple[tuple[str, ...], str]:
    meaning = help_of(declared) + (" (required)" if declared.default is MISSING else "")
    if choices := argparse_options(declared).get("choices"):
        meaning += ". One of " + ", ".join(f"`{choice}`" for choice in choices)
    return flags_of(declared), meaning


def sglang_flags_page() -> str:
    """Returns sglang-flags.md, with one row for all the flags that share a rule."""
    text = (
        "# SGLang's flags and variables\n\nThis page covers each flag of SGLang that is "
        "not one of [Twostroke's own](cli.md). See also [coming from SGLang](../deploy/from-sglang.md).\n"
        f"{_GENERATED}\n"
    )
    for title, table in (("Workers", WORKER_FLAGS), ("The router", ROUTER_FLAGS)):
        rules = dict.fromkeys(table.values())
        rows = [(tuple(flag for flag in table if table[flag] == rule), _outcome(rule)) for rule in rules]
        text += _table(f"## {title}", "Flags | In Twostroke", rows)
    values = [
        ((f"{flag} {theirs}",), f"`{ours}`" + (f", with a warning: {note}" if note else ""))
        for flag, table in VALUES.items()
        if not flag.endswith(("prefill-policy", "decode-policy"))  # These repeat the rows of --policy.
        for theirs, (ours, note) in table.items()
    ]
    variables = [
        *VARIABLE_DOCS.items(),
        *(((variable,), f"`{flag_of(name)}`") for variable, name in TIMEOUT_VARIABLES.items()),
        (IGNORED_VARIABLES, _outcome(Ignored())),
    ]
    text += _table("## Values", "Value | In Twostroke", values)
    return text + _table("## Variables", "On a worker | In Twostroke", variables)


def _table(heading: str, columns: str, rows: Sequence[tuple[tuple[str, ...], str]]) -> str:
    lines = (f"| {', '.join(f'`{name}`' for name in names)} | {meaning} |\n" for names, meaning in rows)
    return f"\n{heading}\n\n| {columns} |\n|---|---|\n{''.join(lines)}"


def _outcome(rule: Rule) -> str:
    match rule:
        case Renamed(to):
            return f"`{to}`"
        case Implied(note):
            return f"Accepted: {note}"
        case Ignored(note):
            return f"Ignored, with a warning: {note}"
        case Refused(note, harmless):
            values = " or ".join(f"`{value}`" for value in harmless)
            return f"Refused{f', unless its value is {values}' if values else ''}: {note}"


PAGES = {"cli.md": cli_page, "sglang-flags.md": sglang_flags_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        Path(sys.argv[1], file_name).write_text(page())
