"""The trace reader gives the right requests or one line that names the cause, and never crashes."""

import csv
import io
import json
import os
import random

import pytest

from twostroke.common.errors import SetupError
from twostroke.deploy.bench.workload import Arrival
from twostroke.deploy.plan.trace_file import read_trace
from twostroke.deploy.plan.workload import busiest_window, mean_load

SEEDS = int(os.environ.get("TWOSTROKE_TEST_SEEDS", 500))
HEADER = "timestamp;input_length;output_length;note\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "trace").write_bytes(text.encode(errors="surrogateescape"))
        return read_trace(str(tmp_path / "trace"))

    return read_text


def with_timestamps(*timestamps):
    return HEADER + "".join(f"{timestamp};5;6;\n" for timestamp in timestamps)


@pytest.mark.parametrize(
    "timestamp",
    ["1.200", "1,200", "1 200", "1\u202f200", "1'200", "1.200.000", "1.200,5", "1,200.5", "1,20,000"],
)
def test_a_thousands_separator_in_a_timestamp_is_named(read, timestamp):
    with pytest.raises(SetupError, match=r"line 3: .*thousands separator"):
        read(with_timestamps("950", timestamp, "12.482"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (with_timestamps(0, "9,5"), "line 3: `timestamp` has a decimal comma"),
        (HEADER + "0;1.000;6;", "line 2: `input_length` .*thousands separator"),
        ("timestamp,input_length,output_length\n1,200,5,6", "line 2: .*thousands separators"),
        ('{"timestamp": 1.200, "input_length": 5, "output_length": 6}', "line 1: .*thousands separator"),
        ('{"timestamp": 0, "input_length": "1.000", "output_length": 6}', "line 1: .*thousands separator"),
        (HEADER + '0;5;6;\n1;5;6;"open\n2;5;6;\n', "line 3, has a quoted cell that is not closed"),
        (HEADER + '0;5;6;"two\nlines"\n1;5;0;', "line 4: .*output_length"),
    ],
)
def test_a_trace_that_could_be_misread_is_refused_with_its_line(read, text, cause):
    with pytest.raises(SetupError, match=cause):
        read(text)


@pytest.mark.parametrize("timestamps", [("0.000", "1.200"), ("1.200", "1200.250"), ("1.2000", "12.482")])
def test_one_clear_decimal_point_settles_the_others(read, timestamps):
    assert read(with_timestamps(*timestamps)) == [Arrival(float(each), 5, 6) for each in timestamps]


@pytest.mark.parametrize("note", ['"a\nb"', '"a\r\n\r\n3;4;5;""b"""', "x" * 200_000], ids=len)
def test_an_ignored_column_may_hold_any_text(read, note):
    assert read(f"{HEADER}0;1;2;{note}\n9;3;4;\n") == [Arrival(0, 1, 2), Arrival(9, 3, 4)]


@pytest.mark.parametrize(
    "rows",
    [
        '0;1;2;"Hi" she said\n9;3;4;"Bye" he said\n',
        '"0" ; "1" ; "2" ; "a;b" \n"9" ; "3" ; "4" ; ""\n',
        '"0" ; "1" ; "2" ; "two\nlines" \n9;3;4;\n',
        '0;1;2;a 5" disk\n9;3;4;a 3" disk\n',
        '0;1;2;"she said "Hi" twice"\n9;3;4;\n',
        '0;1;2;\n9;3;4;"cut off in the last row\n\n',
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_loose_quoting_that_loses_no_row_is_accepted(read, rows, delimiter):
    assert read((HEADER + rows).replace(";", delimiter)) == [Arrival(0, 1, 2), Arrival(9, 3, 4)]


@pytest.mark.parametrize("later_note", ["", '"Hi" she said', '"quoted"', '""', 'a disk of 5"', '"'])
@pytest.mark.parametrize("note_column", range(4))
def test_an_unclosed_quote_is_refused_whichever_later_quote_would_close_it(read, later_note, note_column):
    rows = [["timestamp", "input_length", "output_length"], *([str(at), "5", "6"] for at in range(4))]
    for row, note in zip(rows, ["note", "", '"open', later_note, ""], strict=True):
        row.insert(note_column, note)
    with pytest.raises(SetupError, match="line 3, has a quoted cell that is not closed"):
        read("\n".join(map(",".join, rows)))


DEBRIS = [*'",;\t\n\r\0 .-[]{}:e\ufeff\u2028٣²\udcff', "nan", "1e999", "9" * 5000, "[" * 2000, "null", "true"]


def random_trace(rng):
    """Returns some requests, and a file that Python's own writers made of them."""
    arrivals = [
        Arrival(1000 * at + rng.choice([0, 0.5]), rng.randint(1, 9000), 7, tuple(range(rng.randint(0, 3))))
        for at in range(rng.randint(2, 4))
    ]
    rows = [
        {name: getattr(each, name) for name in Arrival.__struct_fields__}
        | {"hash_ids": list(each.hash_ids), "note": "".join(rng.choices('a,;"\n\r\t ', k=rng.randint(0, 6)))}
        for each in arrivals
    ]
    if rng.random() < 0.3:
        return arrivals, "\n".join(map(json.dumps, rows))
    file = io.StringIO()
    writer = csv.DictWriter(file, rng.sample(list(rows[0]), len(rows[0])), delimiter=rng.choice(",;\t"))
    writer.writeheader()
    writer.writerows(rows)
    return arrivals, file.getvalue()


def test_a_written_trace_is_read_back_and_a_damaged_one_never_crashes(read):
    refusals = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        arrivals, text = random_trace(rng)
        assert read(text) == arrivals, seed
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(["", *DEBRIS]) + text[at + rng.choice([0, 0, 1, 5]) :]
        try:
            assert mean_load(busiest_window(read(text))).requests_per_s > 0, seed
        except SetupError as error:
            assert "\n" not in str(error) and len(str(error)) < 500, seed
            refusals += 1
    assert 0 < refusals < SEEDS
