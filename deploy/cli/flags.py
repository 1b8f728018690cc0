"""Turns a settings class into flags, and the parsed flags back into settings."""

import argparse
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin

from ...common.auth.allowed_peers import ANY_PEER, AllowedPeers
from ...common.config.base import Settings, flag_of
from ...common.config.router import WorkerUrl
from ...common.errors import SetupError
from ...common.net.address import Address, bare_host

S = TypeVar("S", bound=Settings)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print the whole usage first."""
        self.exit(2, f"{self.prog}: error: {message}\n")


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings], hidden: Collection[str] = ()) -> None:
    """A flag that is not given stays out of the parsed values, so that the class's own default applies."""
    for declared in leaf_fields(kind):
        parser.add_argument(
            flag_of(declared.name),
            *declared.metadata["aliases"],
            default=argparse.SUPPRESS,
            required=declared.default is MISSING,
            help=argparse.SUPPRESS if declared.name in hidden else help_of(declared).replace("%", "%%"),
            **_syntax(declared),
        )


def build_settings(kind: type[S], given: dict[str, Any]) -> S:
    values: dict[str, Any] = {}
    for declared in fields(kind):
        if nested := _nested_class(declared):
            values[declared.name] = build_settings(nested, given)
        elif declared.name in given:
            value = given[declared.name]
            if declared.type == tuple[WorkerUrl, ...]:
                value = tuple(_worker_url(flag_of(declared.name), *words) for words in value)
            elif declared.type in (tuple[str, ...], tuple[float, ...]):
                value = tuple(value)
            elif declared.type is AllowedPeers:
                value = AllowedPeers(tuple(network for each in value for network in each.networks))
            values[declared.name] = value
    return kind(**values)


def spellings(kind: type[Settings]) -> dict[str, str]:
    """Every spelling of every flag, with its first."""
    return {"--help": "--help"} | {
        spelling: flag_of(declared.name)
        for declared in leaf_fields(kind)
        for spelling in (flag_of(declared.name), *declared.metadata["aliases"])
    }


def secrets_in(environ: Mapping[str, str], kind: type[Settings]) -> dict[str, str]:
    """The values that the environment gives, by setting. An empty variable gives none."""
    variables = {declared.name: declared.metadata["secret_in"] for declared in _all_leaves(kind)}
    return {name: environ[variable] for name, variable in variables.items() if environ.get(variable or "")}


def _nested_class(declared: Field[Any]) -> type[Settings] | None:
    kind = declared.type
    return kind if isinstance(kind, type) and is_dataclass(kind) and issubclass(kind, Settings) else None


def leaf_fields(kind: type[Settings]) -> Iterator[Field[Any]]:
    """Those that have a flag."""
    return (declared for declared in _all_leaves(kind) if declared.metadata["has_flag"])


def _all_leaves(kind: type[Settings]) -> Iterator[Field[Any]]:
    for declared in fields(kind):
        nested = _nested_class(declared)
        yield from _all_leaves(nested) if nested else [declared]


def help_of(declared: Field[Any]) -> str:
    text: str = declared.metadata["help"]
    if declared.default not in (MISSING, None, (), ANY_PEER) and declared.type is not bool:
        text += f" (default: {declared.default})"
    if variable := declared.metadata["secret_in"]:
        text += f" (default: `${variable}`)"
    return text


def choices_of(declared: Field[Any]) -> tuple[str, ...]:
    choices: tuple[str, ...] = _syntax(declared).get("choices", ())
    return choices


def _syntax(declared: Field[Any]) -> dict[str, Any]:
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
        return {"action": "extend", "nargs": "+", "metavar": "KEY=VALUE"}
    if kind == tuple[float, ...]:
        return {"action": "extend", "nargs": "+", "type": _explained(_finite), "metavar": "X"}
    if kind is AllowedPeers:
        return {"action": "extend", "nargs": "+", "type": _explained(kind.parse), "metavar": "CIDR"}
    if kind is int:
        return {"type": int, "metavar": "N"}
    if kind is float:
        return {"type": _explained(_finite), "metavar": "X"}
    if declared.metadata["secret_in"]:  # the settings check it, and never repeat it
        return {"metavar": "KEY"}
    if kind is str:
        return {"type": _explained(_host if declared.name.endswith("host") else _text), "metavar": "TEXT"}
    return {"type": _explained(kind.parse), "metavar": "HOST:PORT" if kind is Address else "N[-N]"}


def _explained(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse drops the text of a `ValueError`."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text!r} is not a finite number")
    return value


def _text(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} is empty or not printable")
    return text


def _host(text: str) -> str:
    return _text(bare_host(text))


def _worker_url(flag: str, url: str, port: str = "none", *extra: str) -> WorkerUrl:
    if not extra and port.lower() == "none":
        return WorkerUrl(url=url)
    if not extra and port.isascii() and port.isdigit() and 1 <= int(port) <= 65535:
        return WorkerUrl(url=url, bootstrap_port=int(port))
    raise SetupError(
        f"{flag} takes one URL and then a bootstrap port from 1 to 65535 or `none`, "
        f"not {' '.join([port, *extra])!r}; repeat the flag for each worker"
    )
