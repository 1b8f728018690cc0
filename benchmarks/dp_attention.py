"""Measures what DP attention costs the host: an idle worker's CPU time, and the agreement on each step.

    python -m twostroke.benchmarks.dp_attention --ranks 4 --step-ms 10

Neither needs a GPU. The idle worker is a real one, with a tiny model on the CPU. For the agreement, each rank
is a process with the real scheduler, engine and ZMQ link, and a device that only waits for `--step-ms`. Rank
1 has the requests and all others take idle steps, which is the case with the most messages in a row. The
agreement is overlapped if every rank launches a step before its device has finished the previous one.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

from twostroke.common.auth.cluster_key import ClusterKeys
from twostroke.common.distributed.rendezvous import await_ranks, join_ranks, listen_for_ranks
from twostroke.common.net.address import ANY_PORT, Address
from twostroke.common.net.reactor import Reactor
from twostroke.common.protocol.engine import EngineStats, Sampling
from twostroke.deploy.simulator.model import stand_in_specs
from twostroke.engine.data_parallel.agreement import join_agreement
from twostroke.engine.data_parallel.engine import DpAttentionEngine
from twostroke.engine.kv_cache.page_pool import PagePool
from twostroke.engine.request import Request
from twostroke.engine.scheduler.config import SchedulerConfig
from twostroke.engine.scheduler.output import ProcessorInput, RunnerOutput, SchedulerOutput
from twostroke.engine.scheduler.scheduler import Scheduler

from .servers import TWOSTROKE, serving
from .shapes import ModelShape, write_dummy_model

_STEPS, _REQUESTS = 500, 32
_IDLE_S = 10.0
_TINY_MODEL = ModelShape("tiny", layers=2, hidden=64, mlp=64, heads=8, tied=True, vocab=4096).config | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


class _WaitingDevice:
    """An `Executor` whose steps take a fixed time, one after another. It records how early each arrives."""

    needs_polling = False

    def __init__(self, step_s: float) -> None:
        self.leads_s: list[float] = []  # from each launch to the previous step's end; negative if it is late
        self.sampled_ends_at = 0.0
        self._step_s, self._ends_at, self._num_tokens = step_s, 0.0, 0

    def forward(self, batch: SchedulerOutput, track_completion: bool) -> None:
        now = time.monotonic()
        if self._ends_at:
            self.leads_s.append(self._ends_at - now)
        self._ends_at = max(now, self._ends_at) + self._step_s

    def forward_done(self) -> bool:
        return time.monotonic() >= self._ends_at

    def drafts(self) -> None:
        return None

    def sample(self, batch: SchedulerOutput, inputs: list[ProcessorInput]) -> None:
        self.sampled_ends_at, self._num_tokens = self._ends_at, len(batch.spans)

    def result(self) -> RunnerOutput | None:
        return RunnerOutput([1] * self._num_tokens) if time.monotonic() >= self.sampled_ends_at else None

    def layer_slices_done(self) -> int:
        return 0


def _run_rank(rank: int, size: int, step_s: float, addresses: "SimpleQueue[Address]", done: Barrier) -> None:
    """Runs one attention rank for `_STEPS` steps, and prints its figures."""
    if rank == 0:
        sock, port = listen_for_ranks("127.0.0.1", ANY_PORT, ClusterKeys())
        for _ in range(size - 1):
            addresses.put(Address("127.0.0.1", port))
        ranks = await_ranks(sock, Address("127.0.0.1", port), size, lambda _: None)
    else:
        ranks = join_ranks(addresses.get(), rank, size, ClusterKeys(), lambda _: None)
    config = SchedulerConfig(stand_in_specs(page_size=16), 1024, _REQUESTS, 1024, growth_tokens=0)
    scheduler, reactor = Scheduler(config, PagePool(4096), EngineStats()), Reactor()
    device = _WaitingDevice(step_s)
    engine = DpAttentionEngine(scheduler, device, time.monotonic, join_agreement(ranks, 1, reactor))
    for _ in range(_REQUESTS if rank == 1 else 0):
        scheduler.add(Request("", [1], Sampling(_STEPS)))
    while len(device.leads_s) < _STEPS - 1:
        if not engine.advance():
            remaining_s = device.sampled_ends_at - time.monotonic()
            reactor.poll(remaining_s if remaining_s > -step_s else step_s)
        scheduler.outbox.clear()
    leads_s = device.leads_s
    print(
        f"rank {rank}: {sum(lead > 0 for lead in leads_s) / len(leads_s):.1%} of steps were launched before "
        f"the previous one had ended, by a median of {statistics.median(leads_s) * 1e3:.2f} ms; the device "
        f"waited {statistics.mean(max(0.0, -lead) for lead in leads_s) * 1e6:.0f} µs a step"
    )
    done.wait()  # The link must stay open until all ranks have their last message.


def measure_agreement(size: int, step_s: float) -> None:
    context = multiprocessing.get_context("fork")
    shared = size, step_s, context.SimpleQueue(), context.Barrier(size)
    processes = [context.Process(target=_run_rank, args=(rank, *shared)) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def measure_idle_worker(size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_dummy_model(Path(folder), _TINY_MODEL)
        flags = ["--device", "cpu", "--load-format", "dummy", "--context-length", "64"]
        flags += ["--tp-size", str(size), "--attn-dp-size", str(size)]
        with serving(*TWOSTROKE, "serve", "--model", folder, *flags) as worker:
            ranks = [
                each
                for each in worker.process.children(recursive=True)
                if "worker.main" in str(each.cmdline())
            ]
            before_s = [sum(each.cpu_times()[:2]) for each in ranks]
            time.sleep(_IDLE_S)
            shares = [
                (sum(each.cpu_times()[:2]) - s) / _IDLE_S for each, s in zip(ranks, before_s, strict=True)
            ]
    print(f"an idle worker's ranks use {', '.join(f'{share:.1%}' for share in shares)} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4, choices=(2, 4, 8))
    parser.add_argument("--step-ms", type=float, default=10.0)
    options = parser.parse_args()
    measure_agreement(options.ranks, options.step_ms / 1000)
    measure_idle_worker(options.ranks)


if __name__ == "__main__":
    main()
