"""Runs the doctor's checks, and prints each finding as it is made."""

import asyncio
from collections.abc import AsyncIterator

from ...common.errors import SetupError
from ...transfer.transports.availability import default_backend, probe_backends
from ..process.child import probe_gpus
from ..process.environment import read_cluster_keys
from ..process.parent import GpusFound
from .checks import Finding, Host, PairCheck, check_host
from .settings import DoctorSettings


async def run_doctor(settings: DoctorSettings) -> None:
    findings = PairCheck(settings, read_cluster_keys()).findings() if settings.prefill else _this_host()
    failures = 0
    async for verdict, subject, text in findings:
        printable = "".join(each if each.isprintable() else " " for each in text)  # some of it is a peer's
        print(f"{verdict:<5} {subject:<14} {printable}", flush=True)
        failures += verdict == "FAIL"
    if failures:
        raise SetupError(f"{failures} check(s) failed")


async def _this_host() -> AsyncIterator[Finding]:
    try:
        found, gpu_problem = await probe_gpus(), None
    except SetupError as error:
        found, gpu_problem = GpusFound([]), str(error)
    backends = await asyncio.to_thread(probe_backends, found.cuda)
    for finding in check_host(Host(found.gpus, backends, default_backend(), gpu_problem=gpu_problem)):
        yield finding
