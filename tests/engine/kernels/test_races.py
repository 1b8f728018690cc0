"""Tests which of racecheck's reports `make sanitize` ignores."""

import pytest

from support.gpu.racecheck_log import GEMM_SOURCE, problems_in

START, SUMMARY = (
    "========= COMPUTE-SANITIZER\n",
    "========= RACECHECK SUMMARY: 1 hazard displayed (1 error)\n",
)


def line_of(text):
    return next(number for number, line in enumerate(GEMM_SOURCE.read_text().splitlines(), 1) if text in line)


def report(*accesses):
    lines = [f"{kind} access at _hopper_gemm+0x140 in {place}" for kind, place in accesses]
    return "========= Error: Race reported between " + "\n=========     and ".join(lines) + "\n========= \n"


STARTING, OURS = (f"hopper.py:{line_of(text)}" for text in ("def _start_warpgroups(", "mbarrier.init(full"))


def test_the_false_report_about_warp_specialisation_is_ignored():
    assert problems_in(START + report(("Write", OURS), ("Read", STARTING)) + SUMMARY) == []


@pytest.mark.parametrize(
    "accesses",
    [
        [("Write", STARTING), ("Read", OURS)],
        [("Write", STARTING), ("Read", STARTING), ("Read", OURS)],
        [("Write", STARTING), ("Write", STARTING)],
        [("Write", STARTING), ("Read", STARTING.replace("hopper", "norm"))],
    ],
)
def test_every_other_report_counts(accesses):
    assert problems_in(START + report(*accesses) + SUMMARY) == [
        report(*accesses).removesuffix("========= \n")
    ]


@pytest.mark.parametrize("rest", ["", "========= Error: process didn't terminate successfully\n" + SUMMARY])
def test_a_run_that_did_not_finish_is_not_clean(rest):
    assert len(problems_in(START + rest)) == 1
