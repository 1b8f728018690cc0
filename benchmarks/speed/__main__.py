"""Measures decode steps, TTFT and throughput over HTTP on one GPU, and compares each with its floor.

By default it starts `twostroke serve` with random weights, and passes it any flags that it does not know. To
compare with another server, such as vLLM:

    python -m benchmarks.speed --shape Qwen3-30B-A3B --write-model model   # start that server on this folder
    python -m benchmarks.speed --url http://127.0.0.1:8000 --save other.json   # and then stop it
    python -m benchmarks.speed --shape Qwen3-30B-A3B --compare other.json
"""

import argparse
import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import uvloop

from twostroke.deploy.process.signals import allow_many_connections

from ..hardware import measure_hardware, run_in_subprocess
from ..servers import TWOSTROKE, serving
from .floors import work_of_rows
from .models import Model
from .rows import DEFAULT_ROWS, Row, measure_rows, parse_row

Seconds = Mapping[str, float]  # by the row's name


def measure_twostroke(model: Model, rows: Sequence[Row], flags: Sequence[str]) -> tuple[Seconds, Seconds]:
    """Returns the rows' times, and their floors if there is a GPU."""
    hardware = run_in_subprocess(measure_hardware)
    print(hardware, flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = model.write(Path(temporary))
        with serving(*TWOSTROKE, "serve", *model.serve_flags(folder), *flags) as server:
            times = uvloop.run(measure_rows(server.url, rows))
        if hardware.rates is None:
            return times, {}
        work = run_in_subprocess(partial(work_of_rows, model, folder, rows))
    return times, {name: each.floor_s(hardware.rates) for name, each in work.items()}


def print_table(times: Seconds, floors: Seconds, others: Seconds) -> None:
    print("| Row | ms | Floor | Of the limit | Other server | Speed-up |\n|---|---|---|---|---|---|")
    for name, time_s in times.items():
        cells = [name, f"{time_s * 1e3:.2f}"]
        for reference, ratio_format in ((floors.get(name), ".0%"), (others.get(name), ".2f")):
            cells += (
                [f"{reference * 1e3:.2f}", format(reference / time_s, ratio_format)]
                if reference
                else ["", ""]
            )
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    Model.add_arguments(parser)
    parser.add_argument(
        "--rows",
        type=parse_row,
        nargs="+",
        default=DEFAULT_ROWS,
        help="such as decode-32, ttft-2048 or burst-256",
    )
    parser.add_argument("--write-model", type=Path, help="only write the model's folder there")
    parser.add_argument("--url", help="measure this running server; the table then has no floors")
    parser.add_argument("--save", type=Path, help="a JSON file for the times")
    parser.add_argument("--compare", type=Path, help="another server's times, from --save")
    options, serve_flags = parser.parse_known_args()
    model = Model.from_arguments(options)
    if serve_flags and (options.url or options.write_model):
        parser.error(f"no server is started, so {serve_flags[0]} would have no effect")
    if options.write_model:
        model.write(options.write_model)
        return
    others = json.loads(options.compare.read_text()) if options.compare else {}
    allow_many_connections()
    times, floors = (
        (uvloop.run(measure_rows(options.url, options.rows)), {})
        if options.url
        else measure_twostroke(model, options.rows, serve_flags)
    )
    if options.save:
        options.save.write_text(json.dumps(times))
    print_table(times, floors, others)


if __name__ == "__main__":
    main()
