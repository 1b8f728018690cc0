"""The `twostroke` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ... import __version__
from ...common.config.base import Settings, flag_of
from ...common.config.router import RouterSettings
from ...common.config.server import WorkerSettings
from ...common.errors import SetupError
from ..bench.settings import BenchSettings
from ..doctor.settings import DoctorSettings
from ..plan.settings import PlanSettings
from ..process.imports import importing
from ..ray.settings import ScaleSettings
from ..status.settings import StatusSettings
from ..up.settings import UpSettings
from .flags import Parser, add_flags, build_settings, secrets_in, spellings
from .sglang_flags import ROUTER_FLAGS, WORKER_FLAGS
from .sglang_translate import read_variables, translate

Fail = Callable[[str], None]


def _up(settings: UpSettings, fail: Fail) -> NoReturn:
    from ..process.signals import run_and_exit
    from ..server.listener import bind_http
    from ..up.launcher import run_cluster

    listener = bind_http(settings)
    run_and_exit(lambda signals: run_cluster(settings, listener, signals), fail)


def _server(settings: WorkerSettings | RouterSettings, fail: Fail) -> NoReturn:
    with importing():
        from ..server.listener import bind_http
        from ..server.main import run_server

    run_server(settings, bind_http(settings), fail)


def _bench(settings: BenchSettings, fail: Fail) -> None:
    from ..bench.command import run_command

    run_command(settings)


def _status(settings: StatusSettings, fail: Fail) -> None:
    from ..status.command import run_status

    run_status(settings)


def _plan(settings: PlanSettings, fail: Fail) -> None:
    from ..plan.command import run_command

    run_command(settings)


def _doctor(settings: DoctorSettings, fail: Fail) -> NoReturn:
    from ..doctor.command import run_doctor
    from ..process.signals import run_and_exit

    run_and_exit(lambda _: run_doctor(settings), fail)


def _scale(settings: ScaleSettings, fail: Fail) -> NoReturn:
    from ..process.signals import run_and_exit
    from ..ray.scale import run_scale

    run_and_exit(lambda _: run_scale(settings), fail)


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type[Settings]
    run: Callable[[Any, Fail], None]
    fixed: dict[str, object] = field(default_factory=dict)  # settings that the command itself decides


COMMANDS = {
    "up": Command(
        "Run a whole cluster, on this machine or on Ray",
        UpSettings,
        _up,
        {
            "disaggregation_mode": "null",
            "advertise_host": None,
            "pdlb_url": None,
            "node_rank": 0,
            "dist_init_addr": None,
        },
    ),
    "prefill": Command(
        "Run one worker that computes prompts", WorkerSettings, _server, {"disaggregation_mode": "prefill"}
    ),
    "decode": Command(
        "Run one worker that writes answers", WorkerSettings, _server, {"disaggregation_mode": "decode"}
    ),
    "serve": Command("Run one worker that does both phases", WorkerSettings, _server),
    "router": Command("Give prefill and decode workers one address", RouterSettings, _server),
    "scale": Command("Set the sizes of the pools of `up --ray`", ScaleSettings, _scale),
    "bench": Command("Measure any OpenAI-compatible server under load", BenchSettings, _bench),
    "status": Command(
        "Show a router's pools, queues, cache hits, transfers and latency", StatusSettings, _status
    ),
    "plan": Command("Recommend pool sizes for a workload", PlanSettings, _plan),
    "doctor": Command("Check this host, or a pair of workers, for moving KV pages", DoctorSettings, _doctor),
}


def build_parser() -> tuple[Parser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command."""
    parser = Parser(
        prog="twostroke", description="Serves language models with prefill and decode on separate workers."
    )
    parser.add_argument("--version", action="version", version=f"twostroke {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.summary, description=f"{command.summary}.", prog=f"twostroke {name}"
        )
        add_flags(subparser, command.settings, hidden=command.fixed)
        subparser.usage = "%(prog)s [flags]"
    return parser, dict(subparsers.choices)


def parse(arguments: list[str]) -> tuple[str, Settings]:
    """The command's name and its settings. A mistake ends the process with one line and status 2."""
    parser, subparsers = build_parser()
    if not arguments or arguments[0] not in COMMANDS:
        parser.parse_args(arguments[:1] or ["--help"])  # which ends the process
    name, words = arguments[0], arguments[1:]
    try:
        settings, warnings = _settings_from(words, COMMANDS[name], subparsers[name])
    except SetupError as error:
        subparsers[name].error(str(error))
    for warning in warnings:
        print(f"twostroke {name}: warning: {warning}", file=sys.stderr)
    return name, settings


def _settings_from(
    words: list[str], command: Command, parser: argparse.ArgumentParser
) -> tuple[Settings, list[str]]:
    """Returns the warnings too."""
    is_worker = issubclass(command.settings, WorkerSettings)
    theirs = WORKER_FLAGS if is_worker else ROUTER_FLAGS if command.settings is RouterSettings else {}
    words, warnings = translate(words, spellings(command.settings), theirs)
    parsed, unknown = parser.parse_known_args(words)
    if unknown:  # what follows the first may be a key
        raise SetupError(f"unrecognized argument: {unknown[0].partition('=')[0]}; see `{parser.prog} --help`")
    given = vars(parsed)
    for setting, value in command.fixed.items():
        if given.setdefault(setting, value) != value:
            raise SetupError(
                f"{flag_of(setting)} {given[setting]} contradicts this command, which sets it itself"
            )
    if is_worker:
        values, more_warnings = read_variables(os.environ, given)
        given, warnings = values | given, warnings + more_warnings
    return build_settings(command.settings, secrets_in(os.environ, command.settings) | given), warnings


def main() -> None:
    # Until a command has something to clean up, Ctrl-C ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    name, settings = parse(sys.argv[1:])

    def fail(message: str) -> None:
        print(f"twostroke {name}: error: {' '.join(message.split())}", file=sys.stderr)

    try:
        COMMANDS[name].run(settings, fail)
    except SetupError as error:
        fail(str(error))
        sys.exit(1)
