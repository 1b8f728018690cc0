"""Derives argparse flags from a settings class, and builds the settings from the parsed values."""

import argparse
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin

from ...common.auth.allowed_peers import ANY_PEER, AllowedPeers
from ...common.config.base import Group, Settings, flag_of
from ...common.config.router import WorkerUrl
from ...common.errors import SetupError
from ...common.net.address import Address, bare_host

COMMON_HEADING = "Common flags"

S = TypeVar("S", bound=Settings)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises `SetupError`. argparse would print the whole usage text, and exit."""
        raise SetupError(message)


def group_flags(kind: type[Settings], common: Sequence[str]) -> dict[str, list[Field[Any]]]:
    """Returns the fields that have flags, by heading: first the `common` ones, and then each `Group`."""
    by_name = {declared.name: declared for declared in flag_fields(kind)}
    sections = {COMMON_HEADING: [by_name.pop(name) for name in common]}
    for group in Group:
        sections[group.value] = [each for each in by_name.values() if each.metadata["group"] is group]
    return sections


def add_flags(parser: Parser, kind: type[Settings], common: Sequence[str], hidden: Collection[str]) -> None:
    """Adds a settings class's flags under their headings. `--help` omits the `hidden` ones.

    argparse gets no defaults, so those of the settings class apply.
    """
    for heading, members in group_flags(kind, common).items():
        section = parser.add_argument_group(heading)
        for declared in members:
            section.add_argument(
                *flags_of(declared),
                default=argparse.SUPPRESS,
                required=declared.default is MISSING,
                help=argparse.SUPPRESS if declared.name in hidden else help_of(declared).replace("%", "%%"),
                **argparse_options(declared),
            )


def flags_of(declared: Field[Any]) -> tuple[str, ...]:
    """Returns a setting's canonical flag, followed by its aliases."""
    return flag_of(declared.name), *declared.metadata["aliases"]


def build_settings(kind: type[S], given: dict[str, Any]) -> S:
    """Builds a settings class, and those nested in it, from the flat values that argparse parsed."""
    values: dict[str, Any] = {}
    for declared in fields(kind):
        if nested := _nested_class(declared):
            values[declared.name] = build_settings(nested, given)
        elif declared.name in given:
            value = given[declared.name]
            if declared.type == tuple[WorkerUrl, ...]:
                value = tuple(_parse_worker_url(flag_of(declared.name), *words) for words in value)
            elif declared.type in (tuple[str, ...], tuple[int, ...], tuple[float, ...]):
                value = tuple(value)
            elif declared.type is AllowedPeers:
                value = AllowedPeers(tuple(network for each in value for network in each.networks))
            values[declared.name] = value
    return kind(**values)


def spellings(kind: type[Settings]) -> dict[str, str]:
    """Maps every flag and alias to its canonical flag."""
    canonical = {flag: flag_of(each.name) for each in flag_fields(kind) for flag in flags_of(each)}
    return {"--help": "--help"} | canonical


def read_secrets(environ: Mapping[str, str], kind: type[Settings]) -> dict[str, str]:
    """Returns the secrets that the environment supplies, by setting name. An empty variable is ignored."""
    variables = {declared.name: declared.metadata["secret_in"] for declared in _leaf_fields(kind)}
    return {name: environ[variable] for name, variable in variables.items() if environ.get(variable or "")}


def _nested_class(declared: Field[Any]) -> type[Settings] | None:
    kind = declared.type
    return kind if isinstance(kind, type) and issubclass(kind, Settings) else None


def flag_fields(kind: type[Settings]) -> Iterator[Field[Any]]:
    """Yields the fields that have a flag, including those of nested settings classes."""
    return (declared for declared in _leaf_fields(kind) if declared.metadata["has_flag"])


def _leaf_fields(kind: type[Settings]) -> Iterator[Field[Any]]:
    for declared in fields(kind):
        nested = _nested_class(declared)
        yield from _leaf_fields(nested) if nested else [declared]


def help_of(declared: Field[Any]) -> str:
    """Returns a setting's help text, followed by its default."""
    text: str = declared.metadata["help"]
    if declared.default not in (MISSING, None, (), ANY_PEER) and declared.type is not bool:
        text += f" (default: {declared.default})"
    if variable := declared.metadata["secret_in"]:
        text += f" (default: `${variable}`)"
    return text


def argparse_options(declared: Field[Any]) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that follow from a setting's type."""
    kind: Any = declared.type
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if kind == tuple[WorkerUrl, ...]:
        if declared.name == "prefill":
            return {"action": "append", "nargs": "+", "metavar": ("URL", "PORT")}
        return {"action": "append", "nargs": 1, "metavar": "URL"}
    if kind == tuple[str, ...]:
        is_allow_list = declared.name.startswith("allowed_")
        return {"action": "extend", "nargs": "+", "metavar": "TEXT" if is_allow_list else "KEY=VALUE"}
    if kind == tuple[int, ...]:
        return {"action": "extend", "nargs": "+", "type": int, "metavar": "N"}
    if kind == tuple[float, ...]:
        return {"action": "extend", "nargs": "+", "type": _with_error_text(_parse_float), "metavar": "X"}
    if kind is AllowedPeers:
        return {"action": "extend", "nargs": "+", "type": _with_error_text(kind.parse), "metavar": "CIDR"}
    if kind is int:
        return {"type": int, "metavar": "N"}
    if kind is float:
        return {"type": _with_error_text(_parse_float), "metavar": "X"}
    if declared.metadata["secret_in"]:  # `Settings` validates a secret, since argparse would print it.
        return {"metavar": "KEY"}
    if kind is str:
        parse = _parse_host if declared.name.endswith("host") else _parse_text
        return {"type": _with_error_text(parse), "metavar": "TEXT"}
    metavar = "HOST:PORT" if kind is Address else "WxH" if declared.name == "image_size" else "N[-N]"
    return {"type": _with_error_text(kind.parse), "metavar": metavar}


def _with_error_text(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Wraps a parser so that the user sees the text of its `ValueError`, which argparse would drop."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _parse_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text!r} is not a finite number")
    return value


def _parse_text(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} is empty or not printable")
    return text


def _parse_host(text: str) -> str:
    return _parse_text(bare_host(text))


def _parse_worker_url(flag: str, url: str, port: str = "none", *extra: str) -> WorkerUrl:
    if not extra and port.lower() == "none":
        return WorkerUrl(url=url)
    if not extra and port.isascii() and port.isdigit() and 1 <= int(port) <= 65535:
        return WorkerUrl(url=url, bootstrap_port=int(port))
    raise SetupError(
        f"{flag} takes one URL and then a bootstrap port from 1 to 65535 or `none`, "
        f"not {' '.join([port, *extra])!r}; repeat the flag for each worker"
    )
