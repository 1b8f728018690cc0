"""Answers a command line that was written for `vllm serve` with the flags to use, and the corrected command.

`main.py` calls `advise` only after a command line has failed to parse. vLLM's flags are explained and not
accepted, because many differ in their units or meaning. The advice repeats only the values that reach
the corrected command, and never a key.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...common.config.base import Settings, flag_of
from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from .flags import argparse_options, flag_fields, spellings
from .rules import (
    Argument,
    Converted,
    Ignored,
    Implied,
    Refused,
    Renamed,
    Rule,
    expand_abbreviation,
    rule_for,
    split_arguments,
)
from .sglang_flags import VALUES, WORKER_FLAGS
from .vllm_flags import ALIASES, SHARED_FLAGS, VLLM_FLAGS
from .vllm_values import parse_json_object

_VLLM_PORT = "8000"
_URL_WITH_CREDENTIALS = re.compile(r"://([^/]*:[^/]*@|.*\?)")
_OFF_BY_DEFAULT = Implied("it is off unless a flag turns it on")


@dataclass
class _Flag:
    """One flag of the command line. The dotted keys of a JSON flag are merged into one of these."""

    spelling: str  # as the user wrote it
    name: str  # the long name in vLLM's table, or Twostroke's canonical flag
    values: list[str]
    rule: Rule | None  # None for one of Twostroke's flags, and for an unknown one
    is_only_vllms: bool  # whether the flag shows that the command line was written for vLLM


@dataclass
class _Correction:
    """The advice and the corrected command, as they are built."""

    kind: type[Settings]
    lines: list[str] = field(default_factory=list)
    arguments: list[Argument] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    derived: set[str] = field(default_factory=set)  # flags whose given value a conversion has replaced

    def add(self, flag: _Flag, given: Mapping[str, str]) -> None:
        """Adds the advice for one flag, and the flags that replace it."""
        match flag.rule:
            case None if flag.name not in spellings(self.kind):
                self._leave_out(flag, "is not a flag of vLLM or of Twostroke")
            case None if flag.name in self.derived:
                pass
            case None:
                self._replace(flag, [Argument(flag.name, flag.values)])
            case Renamed(to):
                self._replace(flag, [Argument(to, flag.values)])
            case Converted(_, convert, note):
                try:
                    self._replace(flag, split_arguments(convert(given[flag.name], given))[1], note)
                except ValueError as error:
                    self._leave_out(flag, f"has no equivalent: {error}")
            case Refused(note) as rule if not rule.allows(flag.values):
                self._leave_out(flag, f"has no equivalent: {note}")
            case Refused():
                self.lines.append(f"{flag.spelling} is not needed: that value is what Twostroke does anyway")
            case Implied(note) | Ignored(note):
                self.lines.append(f"{flag.spelling} is not needed: {note}")

    def _replace(self, flag: _Flag, arguments: list[Argument], note: str = "") -> None:
        if problem := next(filter(None, map(self._find_problem, arguments)), None):
            self._leave_out(flag, problem)
            return
        if flag.name == "--enable-expert-parallel":  # With DP ranks it changes the TP size too.
            self.derived |= {each.flag for each in arguments}
            self.arguments = [each for each in self.arguments if each.flag not in self.derived]
        self.arguments += [each for each in arguments if each not in self.arguments]
        if not arguments:
            self.lines.append(f"{flag.spelling} is not needed: {note}")
        elif note or flag.is_only_vllms:
            self.lines.append(f"{flag.spelling} becomes {self.quote(arguments)}{note and ': '}{note}")

    def _find_problem(self, argument: Argument) -> str | None:
        """Returns why these values cannot go into the corrected command, if they cannot."""
        if any(map(_URL_WITH_CREDENTIALS.search, argument.values)):
            return "has a URL that may hold a password, so it is not repeated here"
        declared = next(
            (each for each in flag_fields(self.kind) if flag_of(each.name) == argument.flag), None
        )
        choices = argparse_options(declared).get("choices") if declared else None
        if choices and argument.values:
            value = argument.values[0]
            if value not in choices and value.lower() not in (*choices, *VALUES.get(argument.flag, ())):
                return f"has no equivalent for this value: {argument.flag} takes {', '.join(choices)}"
        return None

    def _leave_out(self, flag: _Flag, reason: str) -> None:
        self.lines.append(f"{flag.spelling} {reason}")
        self.left_out.append(flag.spelling)

    def quote(self, arguments: list[Argument]) -> str:
        """Returns the arguments as shell text, with an environment variable in place of each key.

        The flag stays in the command, so that the server refuses to start if that variable is not set.
        """
        variables = {flag_of(each.name): each.metadata["secret_in"] for each in flag_fields(self.kind)}
        return " ".join(
            f'{each.flag} "${variables[each.flag]}"' if variables.get(each.flag) else shlex.join(each.words())
            for each in arguments
        )


def advise(
    command: str, kind: type[Settings], words: list[str], parse: Callable[[list[str]], object]
) -> str | None:
    """Returns the error message for a worker's command line with vLLM's flags, or None if it has none.

    `parse` raises `SetupError` for words that the command does not accept. It checks the corrected command.
    """
    if not issubclass(kind, WorkerSettings):
        return None
    leading, arguments = split_arguments(words)
    flags = _resolve_flags(arguments, spellings(kind))
    if not any(flag.is_only_vllms for flag in flags):
        return None
    given = {flag.name: flag.values[0] if flag.values else "" for flag in flags}
    correction = _Correction(kind, arguments=[Argument("--model-path", leading)] if leading else [])
    for flag in flags:
        correction.add(flag, given)
    if command == "serve" and "--port" not in given:
        correction.arguments.append(Argument("--port", [_VLLM_PORT]))
        correction.lines.append(f"--port {_VLLM_PORT} is added, because Twostroke's default is another port")
    if "--host" not in given:
        correction.lines.append("--host is 127.0.0.1 by default, whereas vLLM listens on all interfaces")
    try:
        parse([word for each in correction.arguments for word in each.words()])
    except SetupError as error:
        correction.lines.append(f"One more change is needed: {error}")
    without = f", but without {', '.join(correction.left_out)}" if correction.left_out else ""
    return (
        "this command has vLLM's flags, and Twostroke's are different.\n"
        + "".join(f"  {line}\n" for line in correction.lines)
        + f"With Twostroke's flags{without}, the command is:\n"
        + f"  twostroke {command} {correction.quote(correction.arguments)}"
    )


def _resolve_flags(arguments: list[Argument], own: Mapping[str, str]) -> list[_Flag]:
    """Finds each flag's long name and rule, and merges `--flag.key value` into the flag's JSON value."""
    flags: list[_Flag] = []
    objects: dict[str, tuple[_Flag, dict[str, object]]] = {}
    for argument in arguments:
        spelling, dot, key = argument.flag.partition(".")
        name = re.sub(r"^-O\d$", "-O", spelling.replace("_", "-"))
        name, _, key = (ALIASES.get(name, name) + dot + key).partition(".")
        flag = _resolve_flag(spelling, name, argument.values, own)
        entries = _json_entries(name, key, " ".join(argument.values))
        if not entries or name not in objects:
            flags.append(flag)
        if not entries:
            continue
        merged, config = objects.setdefault(name, (flag, {}))
        if spelling not in merged.spelling.split(" with "):
            merged.spelling += f" with {spelling}"
        config |= entries
        merged.values = [json.dumps(config)]
        merged.is_only_vllms |= bool(key and merged.rule)
    return flags


def _json_entries(name: str, key: str, value: str) -> dict[str, object]:
    """Returns the entries that a dotted key or a whole object adds to a JSON flag's value."""
    if key:
        return {key: value}
    try:
        return parse_json_object(value) if name.endswith("-config") else {}
    except ValueError:  # The flag's own rule reports this.
        return {}


def _resolve_flag(spelling: str, name: str, values: list[str], own: Mapping[str, str]) -> _Flag:
    is_respelled = name != spelling
    if name in own:
        rule = SHARED_FLAGS.get(own[name])
        takes_several_only_in_vllm = isinstance(rule, Converted) and len(values) > 1
        return _Flag(spelling, own[name], values, rule, is_respelled or takes_several_only_in_vllm)
    sglang_rule = rule_for(name, WORKER_FLAGS)
    name, rule = _find_vllm_rule(name)
    if rule is not None:
        is_only_vllms = is_respelled or sglang_rule is None or isinstance(rule, Converted)
        return _Flag(spelling, name, values, rule, is_only_vllms)
    try:
        name = expand_abbreviation(name, own, WORKER_FLAGS)
    except SetupError:  # The prefix is ambiguous, so the advice calls the flag unknown.
        return _Flag(spelling, name, values, None, is_only_vllms=False)
    return _Flag(spelling, name, values, None if name in own else rule_for(name, WORKER_FLAGS), False)


def _find_vllm_rule(name: str) -> tuple[str, Rule | None]:
    """Returns a flag's name in the table, and its rule.

    vLLM negates the switch `--enable-x` as `--no-enable-x` or `--disable-x`, and `--disable-x` likewise.
    """
    if rule := rule_for(name, VLLM_FLAGS):
        return name, rule
    written = name.replace("--no-", "--", 1) if name.startswith("--no-") else name
    inverse = re.sub(r"^--(en|dis)able-", lambda m: "--disable-" if m[1] == "en" else "--enable-", written)
    for switch in dict.fromkeys((written, inverse)):
        rule = rule_for(switch, VLLM_FLAGS)
        if rule is None:
            continue
        if (written != name) == (switch != written):  # Two negations cancel each other.
            return switch, rule
        negated = switch.replace("--", "--no-", 1)
        if negated in VLLM_FLAGS:
            return negated, VLLM_FLAGS[negated]
        if isinstance(rule, Implied):
            return negated, Refused(rule.note)
        return negated, rule if isinstance(rule, Ignored) else _OFF_BY_DEFAULT
    return name, None
