"""Compares the goodput of several ways to serve one model on one GPU, over HTTP.

It runs `bench --sweep` against pdmux, against separate prefill and decode processes, against a colocated
`serve` at three chunk sizes, and against any other server, such as vLLM. The weights are random. With the 8B
shape, allow 3 to 4 minutes for each of our five servers, or 2.5 with `--gap-limits-ms 25`.

Each result is saved in --out at once, and the report covers every server saved there, so --only can spread
the work over several calls. To measure another server, first pass `--only` without a name, which writes the
model's folder to --out. Start that server on the folder, and pass `--peer NAME=URL --only NAME`.
"""

import argparse
import gc
import shlex
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import uvloop

from twostroke.common.errors import SetupError
from twostroke.deploy.bench.command import describe_run, print_sweep
from twostroke.deploy.bench.goodput import Goodput, ServerResult, SweepResult
from twostroke.deploy.bench.outputs import write_json
from twostroke.deploy.bench.plot import write_plot
from twostroke.deploy.bench.settings import BenchSettings, Lengths, SweepSettings
from twostroke.deploy.bench.sweep import Sweep, empty_result
from twostroke.deploy.process.signals import allow_many_connections

from .hardware import Hardware, measure_hardware, run_in_subprocess
from .servers import STRICT, TWOSTROKE, serving
from .shapes import ANY_SHAPE, ModelShape

TARGET_ITL_MS = 25
TARGET_RATES = {"H200": 14, "H100": 8}
TARGET_PDMUX_GAIN = 1.1
TWO_PROCESSES, PDMUX, COLOCATED = "two-processes", "pdmux", "serve-"
# The most important servers run first. Each chunk size is about the largest that meets one of the ITL limits.
SERVERS = {
    PDMUX: ["up", "--enable-pdmux"],
    TWO_PROCESSES: ["up", *STRICT],
    **{f"{COLOCATED}{chunk}": ["serve", "--chunked-prefill-size", str(chunk)] for chunk in (512, 256, 1536)},
}


class SavedRun(msgspec.Struct):
    """The contents of one server's result file in --out."""

    card: Hardware
    command: str
    sweep: SweepResult


async def measure(sweep: Sweep, saved: SavedRun, out: Path) -> None:
    await sweep.prepare()
    saved.sweep.servers.append(server := sweep.result)
    async for run in sweep.runs():
        print(describe_run(server.name, run), flush=True)
        (out / f"{server.name}.server.json").write_bytes(msgspec.json.encode(saved))
    (out / f"{server.name}.server.json").write_bytes(msgspec.json.encode(saved))  # adds the problem, if any


def max_requests_per_s(shape: ModelShape, sweep: SweepResult, card: Hardware, itl_ms: float) -> float:
    """Returns the request rate that exhausts the GPU's FLOPs or its bandwidth, whichever comes first.

    It assumes that the weights are read only once per ITL.
    """
    assert card.rates
    prompts, answers = (
        range(each.shortest, each.longest + 1)
        for each in map(Lengths.parse, (sweep.input_len, sweep.output_len))
    )
    prompt, answer = statistics.fmean(prompts), statistics.fmean(answers)
    flops = statistics.fmean(map(shape.prompt_flops, prompts))
    flops += answer * shape.step_bytes  # a bf16 weight has 2 bytes, and costs 2 FLOPs per token
    spare_bytes_per_s = max(0.0, card.rates.copy_bytes_per_s - shape.step_bytes * 1000 / itl_ms)
    kv_bytes = answer * (prompt + answer / 2) * shape.token_kv_bytes
    return min(card.rates.flops_per_s / flops, spare_bytes_per_s / kv_bytes)


def ratio(ours: Goodput | None, other: Goodput | None) -> str:
    """Formats the ratio of two goodputs with its range, since each lies between a passed and a
    failed rate.
    """
    if not (ours and ours.rate and other):
        return ""
    low = f"{ours.rate / other.missed_rate:.2f}" if other.missed_rate else "0"
    if not other.rate:
        return f"over {low}"
    high = f"{ours.missed_rate / other.rate:.2f}" if ours.missed_rate else "any"
    return f"{ours.rate / other.rate:.2f} ({low} to {high})"


def show_targets(shape: ModelShape, result: SweepResult, card: Hardware) -> None:
    rate = next((rate for name, rate in TARGET_RATES.items() if name in card.name), None)
    print(f"\nThe targets are for an ITL limit of {TARGET_ITL_MS} ms.\n")
    print("| ITL limit | Figure | Measured | Target |\n|---|---|---|---|")
    for index, itl_ms in enumerate(result.gap_limits_ms):
        found = {server.name: server.goodput[index] for server in result.servers}
        colocated = [name for name in found if name.startswith(COLOCATED)]
        disaggregated = [name for name in found if name.startswith((TWO_PROCESSES, PDMUX))]
        peers = [name for name in found if name not in (*colocated, *disaggregated)]
        baseline, best = (
            max(names, key=lambda name: found[name].rate or 0, default="")
            for names in (colocated, disaggregated)
        )
        rows: list[tuple[str, str, object]] = [
            (f"{name}, requests/s", str(found[name]), rate if name == best else None) for name in found
        ]
        if card.rates:
            limit = max_requests_per_s(shape, result, card, itl_ms)
            rows.append(("The GPU's limit, requests/s", f"{limit:.1f}", None))
        targets = {(best, baseline): "over 1", (PDMUX, TWO_PROCESSES): TARGET_PDMUX_GAIN}
        for ours, other in (*targets, *((best, peer) for peer in peers)):
            if ours in found and other in found:
                rows.append(
                    (f"{ours} / {other}", ratio(found[ours], found[other]), targets.get((ours, other)))
                )
        for figure, value, target in rows:
            wanted = target if target and itl_ms == TARGET_ITL_MS else ""
            print(f"| {itl_ms:g} ms | {figure} | {value} | {wanted} |")


def report(shape: ModelShape, result: SweepResult, out: Path) -> None:
    devices = []
    servers: list[ServerResult] = []
    for path in sorted(out.glob("*.server.json")):
        saved = msgspec.json.decode(path.read_bytes(), type=SavedRun)
        if msgspec.structs.replace(saved.sweep, servers=[]) != result:
            print(f"{path} is left out, since it was measured with other settings")
            continue
        print(f"{saved.sweep.servers[0].name} ({saved.command}) on {saved.card}")
        servers += saved.sweep.servers
        devices.append(saved.card)
    if servers:
        result.servers = servers
        print_sweep(result)
        if len({card.name for card in devices}) > 1:
            print("These servers ran on different GPUs, so they cannot be compared.")
        else:
            show_targets(shape, result, devices[0])
        write_json(str(out / "sweep.json"), result)
        write_plot(str(out / "goodput.png"), result)


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to our servers.", allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs and the plot")
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument(
        "--only", nargs="*", metavar="NAME", help=f"the servers to run: {', '.join(SERVERS)}, or added ones"
    )
    parser.add_argument(
        "--ours",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help=f"add a server, such as '{PDMUX}-15=serve --enable-pdmux --gap-target-ms 15'. "
        f"NAME must begin with {PDMUX}, {TWO_PROCESSES} or {COLOCATED}",
    )
    parser.add_argument(
        "--peer", action="append", default=[], metavar="NAME=URL", help="add a running server"
    )
    parser.add_argument("--peer-endpoint", choices=["completions", "chat"], default="completions")
    parser.add_argument(
        "--gap-limits-ms", type=float, nargs="+", default=[15.0, 25.0, 50.0], help="ITL limits"
    )
    parser.add_argument(
        "--rate", type=float, default=8.0, help="the first rate of a search; a peer starts at a quarter of it"
    )
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[], help="rates to run in place of a search"
    )
    parser.add_argument("--duration-s", type=float, default=15.0)
    parser.add_argument("--input-len", type=Lengths.parse, default=Lengths(1024, 3072))
    parser.add_argument("--output-len", type=Lengths.parse, default=Lengths(256, 256))
    return parser.parse_known_args()


def main() -> None:
    options, flags = parse_options()
    shape, out = ANY_SHAPE[options.shape], options.out
    added, peers = (
        dict(each.partition("=")[::2] for each in given) for given in (options.ours, options.peer)
    )
    commands = SERVERS | {name: shlex.split(command) for name, command in added.items()}
    names = [*commands, *peers] if options.only is None else options.only
    if unknown := set(names) - {*commands, *peers}:
        sys.exit(f"--only does not know {', '.join(unknown)}")
    settings = BenchSettings(
        vocab_size=shape.vocab,
        input_len=options.input_len,
        output_len=options.output_len,
        warmup_requests=2,
        timeout_s=60,
        rate=None if options.rates else options.rate,
        sweep_options=SweepSettings(
            sweep=True,
            rates=tuple(options.rates),
            gap_limits_ms=tuple(options.gap_limits_ms),
            duration_s=options.duration_s,
        ),
    )
    peer_settings = replace(
        settings, endpoint=options.peer_endpoint, rate=settings.rate and settings.rate / 4
    )
    model, failures = ("--model", str(shape.write(out)), "--load-format", "dummy"), 0
    card = run_in_subprocess(measure_hardware) if names else Hardware("", None)
    allow_many_connections()
    gc.freeze()
    for name in names:
        try:
            if name in peers:
                saved = SavedRun(card, peers[name], empty_result(settings))
                uvloop.run(measure(Sweep(peer_settings, name, peers[name], halvings=2), saved, out))
                continue
            with serving(*TWOSTROKE, *commands[name], *model, *flags) as server:
                saved = SavedRun(card, shlex.join([*commands[name], *flags]), empty_result(settings))
                # Low rates take longest, and a goodput that far below the target need not be exact.
                uvloop.run(measure(Sweep(settings, name, server.url, halvings=1), saved, out))
        except (SystemExit, SetupError) as error:  # the others can still run
            print(f"{name} failed: {error}", flush=True)
            failures += 1
    report(shape, empty_result(settings), out)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
