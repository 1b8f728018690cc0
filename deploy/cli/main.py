"""The `twostroke` command: its subcommands, their parsers, and the entry point.

Only the settings classes are imported up front. A command imports the rest when it runs, so `--help` is quick
and never imports torch.
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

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
from .flags import Parser, add_flags, build_settings, read_secrets, spellings
from .sglang_flags import ROUTER_FLAGS, WORKER_FLAGS
from .sglang_translate import read_variables, translate

_MODEL = "--model Qwen/Qwen3-8B"
_PAIR = "--prefill http://127.0.0.1:30000 --decode http://127.0.0.1:30001"
_WORKLOAD = "--rate 4 --input-len 1024 --output-len 128"
_WORKER_COMMON = "model_path host port tp_size context_length mem_fraction_static"


@dataclass(frozen=True)
class Command:
    """A subcommand. `--help` and the reference page show its summary, its example, and then its flags."""

    summary: str
    settings: type[Settings]
    example: str  # the flags of a typical call
    common: str  # the names of the settings that most users need, separated by spaces
    fixed: Mapping[str, object] = field(default_factory=dict)  # values that its flags cannot change


def _disaggregated_worker(role: str, flags: str) -> Command:
    common = f"{_WORKER_COMMON} base_gpu_id disaggregation_transfer_backend pdlb_url"
    fixed = {"disaggregation_mode": role}
    return Command(f"Run one {role} worker", WorkerSettings, f"{_MODEL} {flags}", common, fixed)


COMMANDS = {
    "up": Command(
        "Run a router and its workers, on this machine or on Ray",
        UpSettings,
        f"{_MODEL} --prefill 1 --decode 1",
        "model_path prefill decode tp_size host port context_length mem_fraction_static api_key",
        {"disaggregation_mode": "null", "node_rank": 0}
        | dict.fromkeys(("advertise_host", "pdlb_url", "dist_init_addr")),
    ),
    "serve": Command(
        "Run one colocated worker, which does both prefill and decode",
        WorkerSettings,
        f"{_MODEL} --tp-size 2",
        f"{_WORKER_COMMON} dp_size quantization api_key",
    ),
    "prefill": _disaggregated_worker("prefill", "--port 30000"),
    "decode": _disaggregated_worker("decode", "--port 30001 --base-gpu-id 1"),
    "router": Command(
        "Run a router in front of workers", RouterSettings, _PAIR, "prefill decode host port policy api_key"
    ),
    "scale": Command(
        "Resize the pools of `up --ray`",
        ScaleSettings,
        "--decode 4",
        "prefill decode url timeout_s admin_api_key",
    ),
    "bench": Command(
        "Measure the TTFT, ITL and goodput of any OpenAI-compatible server",
        BenchSettings,
        f"--url http://127.0.0.1:8000 {_WORKLOAD}",
        "url rate concurrency num_requests input_len output_len sweep json",
    ),
    "status": Command(
        "Show a router's pools, queues, cache hits, KV transfers and latencies",
        StatusSettings,
        "--url http://127.0.0.1:8000",
        "url json api_key ssl_ca_certs",
    ),
    "plan": Command(
        "Recommend pool sizes for a workload",
        PlanSettings,
        f"--profile profile.json --measure http://127.0.0.1:30000 {_WORKLOAD}",
        "profile measure rate input_len output_len first_token_limit_ms gap_limit_ms",
    ),
    "doctor": Command(
        "Check KV transfer on this host, or between two workers",
        DoctorSettings,
        _PAIR,
        "prefill decode tokens timeout_s api_key",
    ),
}


def build_parser() -> tuple[Parser, dict[str, argparse.ArgumentParser]]:
    """Returns the top-level parser, and the parser of each command by its name."""
    parser = Parser(
        prog="twostroke",
        description="Serves language models with prefill and decode on separate workers.",
        epilog=f"Start with `twostroke up {_MODEL}`. `twostroke COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"twostroke {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            prog=f"twostroke {name}",
            usage="%(prog)s [flags]",
            description=f"{command.summary}.\n\nExample:\n  twostroke {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
        )
        subparser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
        add_flags(subparser, command.settings, command.common.split(), hidden=command.fixed)
    return parser, dict(subparsers.choices)


def parse(arguments: list[str]) -> tuple[str, Settings]:
    """Returns the command's name and its settings. A usage error is printed, and exits with status 2."""
    parser, subparsers = build_parser()
    name, *words = arguments or ["--help"]
    if name not in COMMANDS:
        try:
            parser.parse_args([name])  # This prints the help or the version and exits, or else it fails.
        except SetupError as error:
            parser.exit(2, f"twostroke: error: {error}\n")
    command = COMMANDS[name]
    parse_words = partial(_parse_settings, command=command, parser=subparsers[name])
    try:
        settings, warnings = parse_words(words)
    except SetupError as error:
        from .vllm_advice import advise  # A command line that parses does not pay for vLLM's table.

        advice = advise(name, command.settings, words, parse_words)
        parser.exit(2, f"twostroke {name}: error: {advice or error}\n")
    for warning in warnings:
        print(f"twostroke {name}: warning: {warning}", file=sys.stderr)
    return name, settings


def _parse_settings(
    words: list[str], command: Command, parser: argparse.ArgumentParser
) -> tuple[Settings, list[str]]:
    """Translates SGLang's flags and parses the result. Returns the settings and the warnings to print.

    A flag takes precedence over an environment variable.
    """
    is_worker = issubclass(command.settings, WorkerSettings)
    rules = WORKER_FLAGS if is_worker else ROUTER_FLAGS if command.settings is RouterSettings else {}
    words, warnings = translate(words, spellings(command.settings), rules)
    parsed, unknown = parser.parse_known_args(words)
    if unknown:  # Only the first is printed, because the words after it may be a secret.
        raise SetupError(f"unrecognized argument: {unknown[0].partition('=')[0]}; see `{parser.prog} --help`")
    given = vars(parsed)
    for setting, value in command.fixed.items():
        if given.setdefault(setting, value) != value:
            raise SetupError(f"{flag_of(setting)} {given[setting]} contradicts the value this command sets")
    if is_worker:
        values, more_warnings = read_variables(os.environ, given)
        given, warnings = values | given, warnings + more_warnings
    return build_settings(command.settings, read_secrets(os.environ, command.settings) | given), warnings


def _run(settings: Settings, fail: Callable[[str], None]) -> None:
    """Imports and runs the command to which these settings belong."""
    from ..process.signals import run_and_exit

    match settings:
        case UpSettings():
            from ..server.listener import bind_http
            from ..up.launcher import run_cluster

            run_and_exit(partial(run_cluster, settings, bind_http(settings)), fail)
        case WorkerSettings() | RouterSettings():
            with importing():
                from ..server.listener import bind_http
                from ..server.main import run_server

            run_server(settings, bind_http(settings), fail)
        case ScaleSettings():
            from ..ray.scale import run_scale

            run_and_exit(lambda _: run_scale(settings), fail)
        case DoctorSettings():
            from ..doctor.command import run_doctor

            run_and_exit(lambda _: run_doctor(settings), fail)
        case BenchSettings():
            from ..bench import command as bench

            bench.run_command(settings)
        case PlanSettings():
            from ..plan import command as plan

            plan.run_command(settings)
        case StatusSettings():
            from ..status.command import run_status

            run_status(settings)


def main() -> None:
    # Until a command has something to clean up, Ctrl-C ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    name, settings = parse(sys.argv[1:])

    def fail(message: str) -> None:
        print(f"twostroke {name}: error: {' '.join(message.split())}", file=sys.stderr)

    try:
        _run(settings, fail)
    except SetupError as error:
        fail(str(error))
        sys.exit(1)
