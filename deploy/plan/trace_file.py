"""Reads the file of `plan --trace`, which is JSON lines or CSV with a header.

Spreadsheets save numbers and quotes in many ways. A file that could be misread is refused, with the line and
the cause.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...common.errors import SetupError
from ..bench.workload import Arrival

_COLUMNS = ("timestamp", "input_length", "output_length")
_MAX_CELL_CHARS = 2**30  # an ignored column may hold whole prompts
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,'\u2019_\s]\d{2,3})*[.,'\u2019_\s]\d{3}([.,]\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # 1.200 is 1200 in much of Europe
_NUMBER_CELL = re.compile(r'[\s"]*\d[\d.eE+]*[\s"]*')


def read_trace(path: str) -> list[Arrival]:
    """Returns the file's requests in the order of their arrival. Raises `SetupError` for a bad file."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"the trace {path} is not UTF-8 text") from None
    read_records = _json_records if text.lstrip().startswith(("{", "[")) else _csv_records
    arrivals = []
    dotted: list[tuple[int, str]] = []  # the timestamps that have a point, and their lines
    for number, record in read_records(path, text):
        try:
            _check_separators(record)
            arrivals.append(msgspec.convert(record, Arrival, strict=False))
        except (ValueError, msgspec.ValidationError) as error:
            shown = {name: record[name] for name in _COLUMNS if name in record}
            raise SetupError(f"{path}, line {number}: {error}, in {str(shown)[:120]}") from None
        if isinstance(timestamp := record["timestamp"], str) and "." in timestamp:
            dotted.append((number, timestamp))
    # A single timestamp such as 0.5 or 1200.25 shows that the file's points are decimal points.
    if dotted and all(_THOUSANDS_OR_DECIMAL.fullmatch(timestamp) for _, timestamp in dotted):
        number, timestamp = dotted[0]
        raise SetupError(
            f"{path}, line {number}: the point in the timestamp {timestamp} may be a thousands separator; "
            f"write {timestamp.replace('.', '')} if it is, or {timestamp}0 if it is a decimal point"
        )
    if len({arrival.timestamp for arrival in arrivals}) < 2:
        raise SetupError(f"the trace {path} shows no rate: it needs requests at two times or more")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)


def _json_records(path: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object with the number of its line."""
    for number, line in enumerate(text.split("\n"), 1):  # a JSON string may hold other line breaks
        if not line.strip(" \t,;"):
            continue
        try:
            record = json.loads(line, parse_float=str)  # as written, since 1.200 is ambiguous here too
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise SetupError(f"{path}, line {number}, is not one JSON object: {cause}") from None
        if not isinstance(record, dict):
            raise SetupError(f"{path}, line {number}, is not one JSON object: {line[:80]!r}")
        yield number, record


def _csv_records(path: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row by column name, with the number of the line on which it begins."""
    header = next((line for line in text.split("\n") if line.strip(" \t,;")), "")
    delimiter = max(",;\t", key=header.count)
    columns: list[str] = []
    for number, cells, lines in _csv_rows(text, delimiter):
        if len(lines) > 1 and _has_unclosed_quote(lines, delimiter, columns):
            raise SetupError(
                f"{path}, line {number}, has a quoted cell that is not closed, so later rows would be lost; "
                'close the quote, and write a quote inside a quoted cell as ""'
            )
        if not columns:
            columns = [name.lower() for name in cells]
            if any(columns.count(name) != 1 for name in _COLUMNS):
                raise SetupError(
                    f"{path}, line {number}, is neither a JSON object nor a CSV header that has each of "
                    f"{', '.join(_COLUMNS)} once: {header[:80]!r}"
                )
        elif len(cells) != len(columns):
            advice = "; remove thousands separators, and quote text" if len(cells) > len(columns) else ""
            raise SetupError(
                f"{path}, line {number}: there are {len(cells)} cells under {len(columns)} columns{advice}"
            )
        else:
            row = dict(zip(columns, cells, strict=True))
            yield number, row | {"hash_ids": row.get("hash_ids", "").strip("[]").replace(",", " ").split()}


def _csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields the first line number, the cells and the non-blank source lines of each row that is not blank.

    The reader is lenient, so it accepts text after a closing quote, as in `"Hi" she said` or `"0" , "1"`.
    """
    csv.field_size_limit(_MAX_CELL_CHARS)
    lines, start = io.StringIO(text).readlines(), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cell.strip(" \t,;") for cell in row):
            source = [line for line in lines[start : reader.line_num] if line.strip(" \t,;\n")]
            yield start + 1, [cell.strip() for cell in row], source
        start = reader.line_num


def _has_unclosed_quote(lines: list[str], delimiter: str, columns: list[str]) -> bool:
    """Returns whether a row spans these lines because of a stray quote, and not a cell with line breaks.

    Such a row must be strictly valid CSV, apart from spaces after a closing quote. Two stray quotes can pair
    up into valid CSV, so the row is also refused if two of its lines each look like a request. A line with an
    escaped quote does not count, because only a program that quotes correctly writes one.
    """
    unpadded = [re.sub(rf'" +(?={delimiter}|$)', '"', line) for line in lines]
    try:
        list(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    rows = [dict(zip(columns, line.split(delimiter), strict=False)) for line in lines if '""' not in line]
    return sum(all(_NUMBER_CELL.fullmatch(row.get(name, "")) for name in _COLUMNS) for row in rows) > 1


def _check_separators(record: dict[str, Any]) -> None:
    """Raises `ValueError` for a number that is written with thousands separators or a decimal comma."""
    for name in _COLUMNS:
        if not isinstance(value := record.get(name), str):
            continue
        if name == "timestamp" and re.fullmatch(r"\d+\.\d+", value):
            continue  # `read_trace` decides from the whole column what the point means
        if _GROUPED_DIGITS.fullmatch(value):
            raise ValueError(f"`{name}` seems to have a thousands separator; write it with digits alone")
        if re.fullmatch(r"\d+,\d+", value):
            raise ValueError(f"`{name}` has a decimal comma; write a decimal point")
