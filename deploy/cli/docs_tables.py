"""Generates the manual's two pages of flags from the settings and from the tables of SGLang's flags.

`python -m twostroke.deploy.cli.docs_tables docs/reference` rewrites them. A test fails if they are stale.
"""

import sys
from collections.abc import Sequence
from dataclasses import MISSING
from pathlib import Path

from ...common.config.base import flag_of
from .flags import choices_of, help_of, leaf_fields
from .main import COMMANDS
from .sglang_flags import ROUTER_FLAGS, VALUES, WORKER_FLAGS, Ignored, Implied, Refused, Renamed, Rule
from .sglang_translate import DERIVED, IGNORED, SECONDS

_GENERATED = f"`python -m {__spec__.name} docs/reference` generates this page."


def cli_page() -> str:
    worker = _rows("serve")
    sections = {
        "`serve`, `prefill` and `decode`": worker,
        "`up`, where it differs from a worker": [row for row in _rows("up") if row not in worker],
        "`router`": _rows("router"),
        "`scale`": _rows("scale"),
        "`bench`": _rows("bench"),
        "`status`": _rows("status"),
        "`plan`": _rows("plan"),
        "`doctor`": _rows("doctor"),
    }
    text = (
        "# The command line\n\n`twostroke` and `python -m twostroke` are the same command. The servers also "
        f"take [SGLang's flags](sglang-flags.md).\n{_GENERATED}\n\n| Command | Purpose |\n|---|---|\n"
    )
    text += "".join(f"| `twostroke {name}` | {command.summary} |\n" for name, command in COMMANDS.items())
    for title, rows in sections.items():
        text += f"\n## {title}\n\n| Flag | Meaning |\n|---|---|\n{''.join(rows)}"
    return text


def _rows(name: str) -> list[str]:
    rows = []
    for declared in leaf_fields(COMMANDS[name].settings):
        if declared.name not in COMMANDS[name].fixed:
            flags = ", ".join(f"`{flag}`" for flag in (flag_of(declared.name), *declared.metadata["aliases"]))
            meaning = help_of(declared) + (" (required)" if declared.default is MISSING else "")
            if choices := choices_of(declared):
                meaning += ". One of " + ", ".join(f"`{choice}`" for choice in choices)
            rows.append(f"| {flags} | {meaning} |\n")
    return rows


def sglang_flags_page() -> str:
    text = (
        "# SGLang's flags and variables\n\nThis page covers each flag of SGLang that is "
        "not one of [Twostroke's own](cli.md). See also [coming from SGLang](../deploy/from-sglang.md).\n"
        f"{_GENERATED}\n"
    )
    for title, table in (("Workers", WORKER_FLAGS), ("The router", ROUTER_FLAGS)):
        rules = dict.fromkeys(table.values())
        rows = [(tuple(flag for flag in table if table[flag] == rule), _outcome(rule)) for rule in rules]
        text += _sglang_table(title, "Flags", rows)
    values = [
        ((f"{flag} {theirs}",), f"`{ours}`" + (f", with a warning: {note}" if note else ""))
        for flag, table in VALUES.items()
        if not flag.endswith(("prefill-policy", "decode-policy"))  # as --policy
        for theirs, (ours, note) in table.items()
    ]
    variables = [
        *DERIVED.items(),
        *(((variable,), f"`{flag_of(name)}`") for variable, name in SECONDS.items()),
        (IGNORED, _outcome(Ignored())),
    ]
    return (
        text + _sglang_table("Values", "Value", values) + _sglang_table("Variables", "On a worker", variables)
    )


def _sglang_table(title: str, heading: str, rows: Sequence[tuple[tuple[str, ...], str]]) -> str:
    lines = (f"| {', '.join(f'`{name}`' for name in names)} | {outcome} |\n" for names, outcome in rows)
    return f"\n## {title}\n\n| {heading} | In Twostroke |\n|---|---|\n{''.join(lines)}"


def _outcome(rule: Rule) -> str:
    match rule:
        case Renamed(to):
            return f"`{to}`"
        case Implied(note):
            return f"Accepted: {note}"
        case Ignored(note):
            return f"A warning: {note}"
        case Refused(note, harmless):
            values = " or ".join(f"`{value}`" for value in harmless)
            return f"Refused{f', except as {values}' if values else ''}: {note}"


PAGES = {"cli.md": cli_page, "sglang-flags.md": sglang_flags_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        Path(sys.argv[1], file_name).write_text(page())
