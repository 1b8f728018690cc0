"""Goodput over HTTP on one GPU: `serve` at several chunk sizes, two processes, two lanes, and any peer.

With the 8B shape, allow 3 to 4 minutes for each of the five servers, or 2.5 with `--gap-limits-ms 25`.
Each run is written to --out as it ends, and the report covers every server that is there, so --only can
spread the servers over several calls. Start a peer yourself, on the folder that `--only` without a name
leaves in --out, and measure it while none of ours runs: `--peer NAME=URL --only NAME`.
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

from .card import Card, in_own_process, measure_card
from .servers import STRICT, TWOSTROKE, serving
from .shapes import ANY_SHAPE, ModelShape

TARGET_GAP_MS = 25
TARGET_RATES = {"H200": 10, "H100": 8}
TARGET_SPLIT_GAIN = 1.1
PAIR, LANES, UNSPLIT = "two-processes", "pdmux", "serve-"
# What matters most is first. Each chunk is about the largest whose step keeps to one of the gap limits.
SERVERS = {
    LANES: ["up", "--enable-pdmux"],
    PAIR: ["up", *STRICT],
    **{f"{UNSPLIT}{chunk}": ["serve", "--chunked-prefill-size", str(chunk)] for chunk in (512, 256, 1536)},
}


class Saved(msgspec.Struct):
    """One server's file."""

    card: Card
    command: str
    sweep: SweepResult


async def measure(sweep: Sweep, saved: Saved, out: Path) -> None:
    await sweep.prepare()
    saved.sweep.servers.append(server := sweep.result)
    async for run in sweep.runs():
        print(describe_run(server.name, run), flush=True)
        (out / f"{server.name}.server.json").write_bytes(msgspec.json.encode(saved))
    (out / f"{server.name}.server.json").write_bytes(msgspec.json.encode(saved))  # with its problem


def most_requests_per_s(shape: ModelShape, sweep: SweepResult, card: Card, gap_ms: float) -> float:
    """Whichever runs out first: FLOPs, or bytes, with the weights read only once in each gap."""
    assert card.rates
    prompts, answers = (
        range(each.shortest, each.longest + 1)
        for each in map(Lengths.parse, (sweep.input_len, sweep.output_len))
    )
    prompt, answer = statistics.fmean(prompts), statistics.fmean(answers)
    flops = statistics.fmean(map(shape.prompt_flops, prompts)) + answer * shape.step_bytes  # 2 for a weight
    spare_bytes_per_s = max(0.0, card.rates.copy_bytes_per_s - shape.step_bytes * 1000 / gap_ms)
    kv_bytes = answer * (prompt + answer / 2) * shape.token_kv_bytes
    return min(card.rates.flops_per_s / flops, spare_bytes_per_s / kv_bytes)


def ratio(ours: Goodput | None, other: Goodput | None) -> str:
    """With its range, since each goodput lies between a rate that held and one that did not."""
    if not (ours and ours.rate and other):
        return ""
    low = f"{ours.rate / other.missed_rate:.2f}" if other.missed_rate else "0"
    if not other.rate:
        return f"over {low}"
    high = f"{ours.missed_rate / other.rate:.2f}" if ours.missed_rate else "any"
    return f"{ours.rate / other.rate:.2f} ({low} to {high})"


def show_targets(shape: ModelShape, result: SweepResult, card: Card) -> None:
    rate = next((rate for name, rate in TARGET_RATES.items() if name in card.name), None)
    print(f"\nThe targets are for gaps within {TARGET_GAP_MS} ms.\n")
    print("| Gaps within | Figure | Measured | Target |\n|---|---|---|---|")
    for index, gap_ms in enumerate(result.gap_limits_ms):
        found = {server.name: server.goodput[index] for server in result.servers}
        unsplit = [name for name in found if name.startswith(UNSPLIT)]
        split = [name for name in found if name.startswith((PAIR, LANES))]
        peers = [name for name in found if name not in (*unsplit, *split)]
        baseline, best = (
            max(names, key=lambda name: found[name].rate or 0, default="") for names in (unsplit, split)
        )
        rows: list[tuple[str, str, object]] = [
            (f"{name}, requests/s", str(found[name]), rate if name == best else None) for name in found
        ]
        if card.rates:
            rows.append(
                (
                    "The card's limit, requests/s",
                    f"{most_requests_per_s(shape, result, card, gap_ms):.1f}",
                    None,
                )
            )
        targets = {(best, baseline): "over 1", (LANES, PAIR): TARGET_SPLIT_GAIN}
        for ours, other in (*targets, *((best, peer) for peer in peers)):
            if ours in found and other in found:
                rows.append(
                    (f"{ours} / {other}", ratio(found[ours], found[other]), targets.get((ours, other)))
                )
        for figure, value, target in rows:
            wanted = target if target and gap_ms == TARGET_GAP_MS else ""
            print(f"| {gap_ms:g} ms | {figure} | {value} | {wanted} |")


def report(shape: ModelShape, result: SweepResult, out: Path) -> None:
    cards = []
    servers: list[ServerResult] = []
    for path in sorted(out.glob("*.server.json")):
        saved = msgspec.json.decode(path.read_bytes(), type=Saved)
        if msgspec.structs.replace(saved.sweep, servers=[]) != result:
            print(f"{path} is left out, since it was measured with other settings")
            continue
        print(f"{saved.sweep.servers[0].name} ({saved.command}) on {saved.card}")
        servers += saved.sweep.servers
        cards.append(saved.card)
    if servers:
        result.servers = servers
        print_sweep(result)
        if len({card.name for card in cards}) > 1:
            print("These servers ran on different cards, so they cannot be compared.")
        else:
            show_targets(shape, result, cards[0])
        write_json(str(out / "sweep.json"), result)
        write_plot(str(out / "goodput.png"), result)


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to our servers.", allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs and the plot")
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument("--only", nargs="*", metavar="NAME", help=f"of {', '.join(SERVERS)} and those added")
    parser.add_argument(
        "--ours",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help=f"such as '{LANES}-15=serve --enable-pdmux --gap-target-ms 15'; NAME starts as its kind does",
    )
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--peer-endpoint", choices=["completions", "chat"], default="completions")
    parser.add_argument("--gap-limits-ms", type=float, nargs="+", default=[15.0, 25.0, 50.0])
    parser.add_argument(
        "--rate", type=float, default=8.0, help="where a search starts; a peer's at a quarter"
    )
    parser.add_argument("--rates", type=float, nargs="+", default=[], help="in place of a search")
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
    of_peers = replace(settings, endpoint=options.peer_endpoint, rate=settings.rate and settings.rate / 4)
    model, failures = ("--model", str(shape.write(out)), "--load-format", "dummy"), 0
    card = in_own_process(measure_card) if names else Card("", None)
    allow_many_connections()
    gc.freeze()
    for name in names:
        try:
            if name in peers:
                saved = Saved(card, peers[name], empty_result(settings))
                uvloop.run(measure(Sweep(of_peers, name, peers[name], halvings=2), saved, out))
                continue
            with serving(*TWOSTROKE, *commands[name], *model, *flags) as server:
                saved = Saved(card, shlex.join([*commands[name], *flags]), empty_result(settings))
                # Low rates take longest, and that far below the target it is enough to know of a miss.
                uvloop.run(measure(Sweep(settings, name, server.url, halvings=1), saved, out))
        except (SystemExit, SetupError) as error:  # the others can still use the card
            print(f"{name} failed: {error}", flush=True)
            failures += 1
    report(shape, empty_result(settings), out)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
