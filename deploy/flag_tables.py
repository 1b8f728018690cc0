"""`python -m twostroke.deploy.flag_tables docs/cli.md` rewrites the manual's tables from the settings."""

import sys
from dataclasses import MISSING
from pathlib import Path

from ..common.setting import flag_of
from .cli import COMMANDS
from .flags import choices_of, help_of, leaf_fields

HEADING = "## Flags\n"


def flag_tables() -> str:
    worker = _rows("serve")
    sections = {
        "`serve`, `prefill` and `decode`": worker,
        "`up`, where it differs from a worker": [row for row in _rows("up") if row not in worker],
        "`router`": _rows("router"),
        "`bench`": _rows("bench"),
        "`doctor`": _rows("doctor"),
    }
    text = f"{HEADING}\n`python -m {__spec__.name} docs/cli.md` writes this section from the settings.\n"
    for title, rows in sections.items():
        text += f"\n### {title}\n\n| Flag | Meaning |\n|---|---|\n{''.join(rows)}"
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


if __name__ == "__main__":
    manual = Path(sys.argv[1])
    manual.write_text(manual.read_text().partition(HEADING)[0] + flag_tables())
