"""The CPU thread count follows the cores that other programs leave free. Nothing here is timed."""

import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from support.harness.real_engine import LocalEngine
from support.servers.processes import wait_until
from twostroke.engine.runner import torch_threads
from twostroke.engine.runner.executor import ThreadExecutor
from twostroke.engine.runner.torch_threads import CpuTimes, count_free_cores, read_cpu_times


@pytest.fixture(autouse=True)
def restore_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("cores", "busy_s", "own_s", "free"),
    [
        (2, 0.0, 0.0, 2),
        (2, 2.0, 1.85, 2),  # our own threads, the API process and a client
        (2, 2.0, 1.5, 1),  # one busy program beside two of our threads
        (2, 2.0, 1.0, 1),  # the same beside one of our threads
        (2, 1.0, 1.0, 2),  # the program has ended
        (2, 2.0, 0.0, 0),
        (16, 16.0, 12.8, 13),
        (2, 0.0, 2.0, 2),  # a sandbox whose /proc/stat shows only zeros
    ],
)
def test_free_cores_are_those_that_other_programs_do_not_use(cores, busy_s, own_s, free):
    assert count_free_cores(cores, CpuTimes(5, 70, 30), CpuTimes(6, 70 + busy_s, 30 + own_s)) == free


def test_only_busy_time_on_our_own_cores_counts(tmp_path):
    rows = ["cpu  9 9 9 9 9 9 9 9 0 0", "cpu0 900 0 0 0 0 0 0 0 0 0", "cpu1 100 20 3 5000 700 4 5 60 0 0"]
    (tmp_path / "stat").write_text("\n".join([*rows, "intr 1 2"]))
    assert read_cpu_times({1}, tmp_path / "stat").busy_s == 132 / os.sysconf("SC_CLK_TCK")


def threads_of_next_step(arguments):
    """Returns a function that runs one step on a CPU executor and returns its thread count."""
    counts = []
    runner = SimpleNamespace(forward=lambda *_, **__: counts.append(torch.get_num_threads()))
    executor = ThreadExecutor(runner, wake=lambda: None, **arguments)

    def step():
        executor.forward(None, False)
        wait_until(executor.forward_done)
        return counts.pop()

    return step


@pytest.mark.parametrize(("sharers", "expected"), [(1, [4, 3, 1, 4]), (2, [4, 1, 1, 3])])
def test_an_executor_gives_threads_up_and_takes_them_back(monkeypatch, sharers, expected):
    monitor = SimpleNamespace(free_cores=0)
    monkeypatch.setattr(torch_threads, "_process_monitor", lambda: monitor)
    step, counts = threads_of_next_step({"threads": 4, "sharers": sharers}), []
    for monitor.free_cores in (16, 3, 0, 6):
        counts.append(step())
    assert counts == expected


def test_real_load_that_arrives_later_takes_threads_away():
    """One busy program runs on each of two cores, or on the only one, and the executor may use every core."""
    cores = sorted(os.sched_getaffinity(0))
    step = threads_of_next_step({"threads": len(cores) + 1})
    step()
    with ExitStack() as stack:
        for core in cores[:2]:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
            os.sched_setaffinity(process.pid, {core})
        wait_until(lambda: step() <= max(1, len(cores) - 2))


def test_load_that_arrives_during_a_step_takes_effect_at_the_next_layer(monkeypatch):
    monitor, counts = SimpleNamespace(free_cores=2), []
    monkeypatch.setattr(torch_threads, "_process_monitor", lambda: monitor)

    def forward(batch, mark, on_layer, on_drafts):
        counts.append(torch.get_num_threads())
        monitor.free_cores = 0
        on_layer()
        counts.append(torch.get_num_threads())

    executor = ThreadExecutor(SimpleNamespace(forward=forward), 2, lambda: None)
    executor.forward(None, False)
    wait_until(executor.forward_done)
    assert counts == [2, 1]


def test_a_real_model_loads_and_runs_with_one_thread_on_busy_cores(tiny_model, monkeypatch):
    counts, use_threads = [], torch_threads.use_threads
    monitor = SimpleNamespace(free_cores=0)
    monkeypatch.setattr(torch_threads, "_process_monitor", lambda: monitor)
    monkeypatch.setattr(
        torch_threads, "use_threads", lambda count: counts.append(count) or use_threads(count)
    )
    engine = LocalEngine(tiny_model("llama"), cpu_threads=2)
    assert counts == [1]  # the thread that loads the weights
    engine.generate([[1, 2, 3]], 2)
    monitor.free_cores = 2
    engine.generate([[1, 2, 3]], 2)
    assert counts == [1, 1, 2]
