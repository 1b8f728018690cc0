"""The kinds of rule for another engine's flags, and the splitting of a command line into flags and values.

The tables in `sglang_flags.py` and `vllm_flags.py` are made of these rules.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...common.errors import SetupError

# Short flags look like `-tp`, `-sc.method` and `-O3`. Any other word with one dash is a value.
_SHORT_FLAG = re.compile(r"-([a-z]{1,3}|O\d?)(\..+)?")


@dataclass(frozen=True)
class Renamed:
    """The flag is another name for one of Twostroke's."""

    to: str


class Converted(NamedTuple):
    """The flag becomes flags of Twostroke's whose values or meaning differ. Only vLLM's table has these.

    `convert` takes the flag's value and the values of all flags, by their long names. It returns Twostroke's
    words, which may be none. It raises `ValueError` with the reason if this value has no equivalent.
    """

    to: str
    convert: Callable[[str, Mapping[str, str]], list[str]]
    note: str


@dataclass(frozen=True)
class Implied:
    """The flag asks for something that Twostroke always does."""

    note: str = "it is always on"


@dataclass(frozen=True)
class Ignored:
    """The flag cannot change a model's output."""

    note: str


@dataclass(frozen=True)
class Refused:
    """The flag would change the output or the cluster's topology, and Twostroke has no equivalent.

    A value in `harmless` asks for no such change, and is accepted.
    """

    note: str
    harmless: tuple[str, ...] = ()

    def allows(self, values: list[str]) -> bool:
        return len(values) == 1 and values[0] in self.harmless


Rule = Renamed | Converted | Implied | Ignored | Refused


def rule_table(*rows: tuple[Rule, str]) -> dict[str, Rule]:
    """Returns the rule of each flag. A row has a rule and its flags, separated by white space.

    A `*` in a flag matches any ending. A refused flag lists its harmless values as `--flag=A,B`.
    """
    table: dict[str, Rule] = {}
    for rule, entries in rows:
        for entry in entries.split():
            flag, _, harmless = entry.partition("=")
            if harmless and isinstance(rule, Refused):
                table[flag] = Refused(rule.note, tuple(harmless.split(",")))
            else:
                table[flag] = rule
    return table


def rule_for(flag: str, rules: Mapping[str, Rule]) -> Rule | None:
    """Returns the rule for this exact flag, or else that of the first pattern that matches it."""
    if flag in rules:
        return rules[flag]
    return next((rule for name, rule in rules.items() if "*" in name and fnmatchcase(flag, name)), None)


@dataclass
class Argument:
    """One flag of a command line, with the words that follow it."""

    flag: str
    values: list[str] = field(default_factory=list)
    is_joined: bool = False  # The form `--flag=value`, in which a value may begin with a dash.

    def words(self) -> list[str]:
        if self.is_joined:
            return [f"{self.flag}={self.values[0]}", *self.values[1:]]
        return [self.flag, *self.values]


def split_arguments(words: list[str]) -> tuple[list[str], list[Argument]]:
    """Returns the words before the first flag, and each flag with its values."""
    leading: list[str] = []
    flags: list[Argument] = []
    for word in words:
        flag, joined, value = word.partition("=")
        if flag.startswith("--") or _SHORT_FLAG.fullmatch(flag):
            flags.append(Argument(flag, [value] if joined else [], bool(joined)))
        else:
            (flags[-1].values if flags else leading).append(word)
    return leading, flags


def expand_abbreviation(flag: str, aliases: Mapping[str, str], others: Collection[str]) -> str:
    """Returns the canonical flag. As in argparse, a unique prefix stands for the whole flag.

    `aliases` maps the command's own flags to their canonical forms. They take precedence over the `others`,
    so a flag that another engine adds cannot make an abbreviation of Twostroke's ambiguous.
    """
    if flag in aliases or flag in others or not flag.startswith("--"):
        return aliases.get(flag, flag)
    own_names = {canonical for name, canonical in aliases.items() if name.startswith(flag)}
    names = own_names or {name for name in others if name.startswith(flag)}
    if len(names) > 1:
        raise SetupError(f"{flag} is ambiguous: it could be {', '.join(sorted(names)[:8])}")
    return names.pop() if names else flag


def expand_suffix(text: str, multipliers: Mapping[str, int]) -> str:
    """Returns a count such as `32k` as plain digits. Text without one of these suffixes is unchanged."""
    match = re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?([A-Za-z]+)", text)
    if match is None or match[3] not in multipliers:
        return text
    whole, decimals, suffix = match.groups("")
    return str(int(whole + decimals) * multipliers[suffix] // 10 ** len(decimals))
