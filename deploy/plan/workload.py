"""The requests to plan for: drawn at a rate, or read from a trace file."""

import csv
import json
import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import msgspec

from ...common.errors import SetupError
from ..bench.arrivals import Arrival
from .sizing import Load

BLOCK_TOKENS = 512  # that each of a trace's `hash_ids` stands for

_COLUMNS = ("timestamp", "input_length", "output_length")
_LONGEST_HEADER = 4096
_LEAST_WINDOW_S = 120.0
_LEAST_REQUESTS = 500


def read_trace(path: str) -> list[Arrival]:
    """JSON lines, or CSV with a header. In the order of their arrival."""
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")  # a JSON string may hold other line breaks
    except OSError as error:
        raise SetupError(f"cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"the trace {path} is not UTF-8 text") from None
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;")]
    is_json = bool(numbered) and numbered[0][1].lstrip().startswith(("{", "["))
    header = (0, "") if is_json or not numbered else numbered.pop(0)
    delimiter = max(",;\t", key=header[1].count)
    columns = _columns(path, *header, delimiter) if header[0] else []
    arrivals = []
    for number, line in numbered:
        try:
            fields = json.loads(line) if is_json else _row(columns, _cells(line, delimiter))
            arrivals.append(msgspec.convert(fields, Arrival, strict=False))
        except json.JSONDecodeError as error:
            raise SetupError(f"{path}, line {number}, is not one JSON object: {error.msg}") from None
        except (ValueError, RecursionError, csv.Error, msgspec.ValidationError) as error:
            raise SetupError(f"{path}, line {number}: {error}, in {line[:80]!r}") from None
    if len({arrival.timestamp for arrival in arrivals}) < 2:
        raise SetupError(f"the trace {path} shows no rate: it needs requests at two times or more")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)


def busiest(arrivals: Sequence[Arrival]) -> Sequence[Arrival]:
    """The stretch with the most tokens. Pools that serve it serve the rest, which would take long to play."""
    times = [arrival.timestamp for arrival in arrivals]
    window_ms = max(1000 * _LEAST_WINDOW_S, (times[-1] - times[0]) * _LEAST_REQUESTS / len(times))
    tokens = [0, *accumulate(arrival.input_length + arrival.output_length for arrival in arrivals)]
    spans = ((first, bisect_right(times, time + window_ms)) for first, time in enumerate(times))
    first, end = max(spans, key=lambda span: tokens[span[1]] - tokens[span[0]])
    return arrivals[first:end]


def load_of(arrivals: Sequence[Arrival]) -> Load:
    duration_s = max(1.0, (arrivals[-1].timestamp - arrivals[0].timestamp) / 1000)
    return Load(
        len(arrivals) / duration_s,
        statistics.fmean(arrival.input_length for arrival in arrivals),
        statistics.fmean(arrival.output_length for arrival in arrivals),
        statistics.fmean(_seen_before(arrivals)),
    )


def _seen_before(arrivals: Sequence[Arrival]) -> Iterator[int]:
    """The leading tokens of each prompt that an earlier one had."""
    seen: set[int] = set()
    for arrival in arrivals:
        prefixes = list(accumulate(arrival.hash_ids, lambda prefix, block: hash((prefix, block))))
        yield min(arrival.input_length, BLOCK_TOKENS * len(seen.intersection(prefixes)))
        seen.update(prefixes)


def _columns(path: str, number: int, line: str, delimiter: str) -> list[str]:
    names = [name.lower() for name in _cells(line[:_LONGEST_HEADER], delimiter)]
    if any(names.count(name) != 1 for name in _COLUMNS):
        raise SetupError(
            f"{path}, line {number}, is neither a JSON object nor a CSV header that has each of "
            f"{', '.join(_COLUMNS)} once: {line[:80]!r}"
        )
    return names


def _row(columns: list[str], cells: list[str]) -> dict[str, object]:
    if len(cells) != len(columns):
        raise ValueError(f"there are {len(cells)} cells under {len(columns)} columns")
    row: dict[str, object] = dict(zip(columns, cells, strict=True))
    for name in _COLUMNS[1:]:
        if not str(row[name]).removesuffix(".0").isdigit():  # 1.000 may mean a thousand
            raise ValueError(f"`{name}` must be a whole number, without separators")
    ids = str(row.pop("hash_ids", "")).strip("[]").replace(",", " ")
    return row | {"hash_ids": ids.split()}


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
