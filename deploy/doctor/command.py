"""The entry point of `twostroke doctor`. It runs the checks, and prints each finding as it arrives."""

import asyncio
from collections.abc import AsyncIterator

from ...common.errors import SetupError
from ...transfer.transports.availability import default_backend, probe_backends
from ..process.child import probe_gpus
from ..process.environment import read_cluster_keys
from ..process.parent import GpusFound
from .checks import Finding, Host, check_host, check_pair
from .settings import DoctorSettings


async def run_doctor(settings: DoctorSettings) -> None:
    """Checks a pair of workers or this host. Raises `SetupError` at the end if any check failed."""
    findings = check_pair(settings, read_cluster_keys()) if settings.prefill else _check_this_host()
    failures = 0
    async for verdict, subject, text in findings:
        printable = "".join(each if each.isprintable() else " " for each in text)  # A peer wrote some of it.
        print(f"{verdict:<5} {subject:<14} {printable}", flush=True)
        failures += verdict == "FAIL"
    if failures:
        raise SetupError(f"{failures} check(s) failed")


async def _check_this_host() -> AsyncIterator[Finding]:
    try:
        found, gpu_problem = await probe_gpus(), None
    except SetupError as error:
        found, gpu_problem = GpusFound([]), str(error)
    backends = await asyncio.to_thread(probe_backends, found.cuda)
    for finding in check_host(Host(found.gpus, backends, default_backend(), gpu_problem=gpu_problem)):
        yield finding
