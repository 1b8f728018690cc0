"""Generates the manual's pages of flags from the settings and from the tables of SGLang's and vLLM's flags.

`python -m twostroke.deploy.cli.docs_tables docs/reference` rewrites them. A test fails if they are stale.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any

from ...common.config.base import flag_of
from ...common.config.server import WorkerSettings
from .flags import COMMON_HEADING, argparse_options, flag_fields, flags_of, group_flags, help_of
from .main import COMMANDS
from .rules import Converted, Ignored, Implied, Refused, Renamed, Rule
from .sglang_flags import COUNT_FLAGS, COUNT_SUFFIXES, INTERNAL, ROUTER_FLAGS, VALUES, WORKER_FLAGS
from .sglang_translate import IGNORED_VARIABLES, TIMEOUT_VARIABLES, VARIABLE_DOCS
from .vllm_flags import ALIASES, SHARED_FLAGS, VLLM_FLAGS

_GENERATED = f"`python -m {__spec__.name} docs/reference` generates this page."
_Row = tuple[tuple[str, ...], str]  # the names in a table's first column, and the text in its second


def cli_page() -> str:
    """Returns cli.md. It has the examples and groups of `--help`, but lists shared worker flags once."""
    text = (
        "# The command line\n\n`twostroke` and `python -m twostroke` are the same command. The servers also "
        "take [SGLang's flags](sglang-flags.md), and answer [vLLM's](vllm-flags.md) with the flags to use.\n"
        "`up`, `serve`, `prefill` and `decode` also take the model as their first word, without a flag.\n"
        f"{_GENERATED}\n\n| Command | Purpose |\n|---|---|\n"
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


def _row(declared: Field[Any]) -> _Row:
    meaning = help_of(declared) + (" (required)" if declared.default is MISSING else "")
    if choices := argparse_options(declared).get("choices"):
        meaning += ". One of " + ", ".join(f"`{choice}`" for choice in choices)
    return flags_of(declared), meaning


def sglang_flags_page() -> str:
    """Returns sglang-flags.md, with one row for all the flags that share a rule."""
    text = (
        "# SGLang's flags and variables\n\nThis page covers each flag of SGLang that is "
        "not one of [Twostroke's own](cli.md). See also [coming from SGLang](../deploy/from-sglang.md).\n"
        f"A `*` stands for any ending. {_GENERATED}\n"
    )
    for title, table in (("Workers", WORKER_FLAGS), ("The router", ROUTER_FLAGS)):
        text += _table(f"## {title}", "Flags | In Twostroke", _rule_rows(table, _sglang_outcome))
    values: list[_Row] = [
        ((f"{flag} {theirs}",), f"`{ours}`" + (f", with a warning: {note}" if note else ""))
        for flag, table in VALUES.items()
        if not flag.endswith(("prefill-policy", "decode-policy"))  # These repeat the rows of --policy.
        for theirs, (ours, note) in table.items()
    ]
    suffixes = ", ".join(f"`{suffix}`" for suffix in COUNT_SUFFIXES)
    values.append((COUNT_FLAGS, f"The number may end in {suffixes}: `32k` is 32,000, and `32Ki` is 32,768"))
    variables = [
        *VARIABLE_DOCS.items(),
        *(((variable,), f"`{flag_of(name)}`") for variable, name in TIMEOUT_VARIABLES.items()),
        (IGNORED_VARIABLES, _sglang_outcome(INTERNAL)),
    ]
    text += _table("## Values", "Value | In Twostroke", values)
    return text + _table("## Variables", "On a worker | In Twostroke", variables)


def vllm_flags_page() -> str:
    """Returns vllm-flags.md, with one row for all the flags that share a rule."""
    text = (
        "# vLLM's flags\n\nThis page covers each flag of `vllm serve` that does not mean the same as one of "
        "[Twostroke's own](cli.md). A worker that is given these flags prints this advice and the corrected "
        "command; see [coming from vLLM](../deploy/from-vllm.md). It accepts those that are also "
        f"[SGLang's](sglang-flags.md) as described there.\nA `*` stands for any ending. {_GENERATED}\n"
    )
    columns = "Flags | In Twostroke"
    text += _table("## Flags that Twostroke lacks", columns, _rule_rows(VLLM_FLAGS, _vllm_outcome))
    text += _table("## Flags that mean something else", columns, _rule_rows(SHARED_FLAGS, _vllm_outcome))
    aliases = [((alias,), f"`{flag}`") for alias, flag in ALIASES.items()]
    return text + _table("## Other spellings", "Flag | Stands for", aliases)


def _rule_rows(table: Mapping[str, Rule], outcome: Callable[[Rule], str]) -> list[_Row]:
    """Returns a row for each outcome. The row of a refusal pairs each harmless value with its flag."""
    flags_by_outcome: dict[str, list[str]] = {}
    for flag, rule in table.items():
        flags_by_outcome.setdefault(outcome(rule), []).append(flag)
    rows = []
    for text, flags in flags_by_outcome.items():
        harmless = [
            f"`{flag} {value}`"
            for flag in flags
            if isinstance(rule := table[flag], Refused)
            for value in rule.harmless
        ]
        exceptions = f". These values change nothing, and are harmless: {', '.join(harmless)}"
        rows.append((tuple(flags), text + exceptions if harmless else text))
    return rows


def _table(heading: str, columns: str, rows: Sequence[_Row]) -> str:
    lines = (f"| {', '.join(f'`{name}`' for name in names)} | {meaning} |\n" for names, meaning in rows)
    return f"\n{heading}\n\n| {columns} |\n|---|---|\n{''.join(lines)}"


def _sglang_outcome(rule: Rule) -> str:
    match rule:
        case Renamed(to=to) | Converted(to=to):
            return f"`{to}`"
        case Implied(note):
            return f"Accepted: {note}"
        case Ignored(note):
            return f"Ignored, with a warning: {note}"
        case Refused(note):
            return f"Refused: {note}"


def _vllm_outcome(rule: Rule) -> str:
    match rule:
        case Renamed(to):
            return f"`{to}`"
        case Converted(to, _, note):
            return f"`{to}`: {note}"
        case Implied(note) | Ignored(note):
            return f"Not needed: {note}"
        case Refused(note):
            return f"No equivalent: {note}"


PAGES = {"cli.md": cli_page, "sglang-flags.md": sglang_flags_page, "vllm-flags.md": vllm_flags_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        Path(sys.argv[1], file_name).write_text(page())
