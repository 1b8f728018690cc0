"""`python races.py LOG`: fails unless racecheck's log is whole, and clean but for one false report.

Triton starts groups of warps by writing to shared memory before a barrier that they wait at. racecheck takes
that for a race once any barrier has come before it, even in a kernel that has no shared memory of its own.
The reads are Triton's code, and so bear the line of a `def`. Ours have lines of their own.
"""

import re
import sys
from pathlib import Path

RING = Path(__file__).parents[2] / "engine" / "kernels" / "gemm" / "hopper.py"


def is_of_starting_warps(report):
    source, reads = RING.read_text().splitlines(), re.findall(r"Read access at \S+ in (\S+):(\d+)", report)
    return len(reads) == report.count("Read access") > 0 and all(
        name == RING.name and source[int(line) - 1].startswith(("def _ring(", "def _divide("))
        for name, line in reads
    )


def problems_in(log):
    *reports, last = re.split(r"^=+ *\n", log.replace("========= COMPUTE-SANITIZER\n", ""), flags=re.M)
    is_whole = re.fullmatch(r"=+ RACECHECK SUMMARY: .*\n", last)
    return [each for each in reports if not is_of_starting_warps(each)] + (
        [] if is_whole else [last or "No summary"]
    )


if __name__ == "__main__":
    problems = problems_in(Path(sys.argv[1]).read_text())
    print(*problems, f"racecheck: {len(problems)} problems", sep="\n")
    sys.exit(bool(problems))
