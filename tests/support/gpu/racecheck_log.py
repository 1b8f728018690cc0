"""`python racecheck_log.py LOG` fails unless the log is complete, and clean apart from one false report.

Triton starts specialised warpgroups by writing to shared memory before a barrier at which they wait.
racecheck reports that as a race once any barrier has come before it, even in a kernel without shared memory
of its own. Those reads are in code that Triton generates, so they carry the line number of a `def`. Ours
never do.
"""

import re
import sys
from pathlib import Path

GEMM_SOURCE = Path(__file__).parents[3] / "engine" / "kernels" / "gemm" / "hopper.py"


def is_of_starting_warps(report):
    source, reads = (
        GEMM_SOURCE.read_text().splitlines(),
        re.findall(r"Read access at \S+ in (\S+):(\d+)", report),
    )
    return len(reads) == report.count("Read access") > 0 and all(
        name == GEMM_SOURCE.name
        and source[int(line) - 1].startswith(("def _hopper_gemm(", "def _start_warpgroups("))
        for name, line in reads
    )


def problems_in(log):
    *reports, last = re.split(r"^=+ *\n", log.replace("========= COMPUTE-SANITIZER\n", ""), flags=re.M)
    is_complete = re.fullmatch(r"=+ RACECHECK SUMMARY: .*\n", last)
    return [each for each in reports if not is_of_starting_warps(each)] + (
        [] if is_complete else [last or "No summary"]
    )


if __name__ == "__main__":
    problems = problems_in(Path(sys.argv[1]).read_text())
    print(*problems, f"racecheck: {len(problems)} problems", sep="\n")
    sys.exit(bool(problems))
