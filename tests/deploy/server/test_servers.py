"""How workers and routers start and stop."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from support.servers import processes
from support.servers.clusters import STRICT, kv_bytes
from support.servers.processes import open_request, status_of, stream_events, wait_until

PROMPT_STOP_S = 10

start = partial(processes.start, command=processes.COMMAND)  # Each server does its own imports.


def has_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def listening_port(pid):
    ports = [each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
    return ports and ports[0]


def test_a_worker_answers_while_it_loads_drains_on_sigterm_and_stops_on_a_second(long_model, endless_request):
    with start("serve", *long_model, "--shutdown-grace-period-secs", 120) as worker:
        os.kill(worker.engine_pid, signal.SIGSTOP)  # so that it cannot finish loading
        url = f"http://127.0.0.1:{wait_until(lambda: listening_port(worker.pid))}"
        assert [status_of(f"{url}/{route}") for route in ("health", "readiness")] == [503, 503]
        os.kill(worker.engine_pid, signal.SIGCONT)

        assert worker.url == url
        assert status_of(f"{url}/readiness") == 200
        assert has_torch(worker.engine_pid)
        assert not has_torch(worker.pid)

        engine_pid = worker.engine_pid
        with open_request(f"{url}/v1/completions", endless_request) as response:
            next(stream_events(response))
            worker.process.terminate()
            wait_until(lambda: status_of(f"{url}/readiness") == 503)
            assert worker.metric("twostroke_num_running_reqs") == 1
            worker.process.terminate()
            assert list(stream_events(response))[-1]["error"]["code"] == 503
            assert worker.wait_exit(PROMPT_STOP_S) == 0
        assert not psutil.pid_exists(engine_pid)
        assert "Traceback" not in worker.log
        assert "/v1/completions" not in worker.log


@pytest.mark.slow
def test_separately_started_ipv6_servers_serve_and_exit_cleanly_on_each_signal(long_model):
    with (
        start("prefill", *long_model, "--host", "[::1]", "--disaggregation-bootstrap-port", 0) as prefill,
        start("decode", *long_model, "--host", "::1") as decode,
        start(
            "router", "--host", "::1", "--prefill", prefill.url, "none", "--decode", decode.url, *STRICT
        ) as router,
    ):
        assert router.wait_ready().url.startswith("http://[::1]:")
        status, answer = router.post("/v1/completions", {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True})
        assert (status, answer["usage"]["completion_tokens"]) == (200, 4)
        assert kv_bytes(decode) and not has_torch(router.pid)

        router.process.send_signal(signal.SIGINT)
        assert router.wait_exit(PROMPT_STOP_S) == 0

        os.kill(decode.engine_pid, signal.SIGKILL)
        assert decode.wait_exit(PROMPT_STOP_S) == 1
        assert decode.log.splitlines()[-1].startswith(
            "twostroke decode: error: the engine was ended by signal 9"
        )

        prefill.process.kill()
        prefill.wait_exit(PROMPT_STOP_S)  # which waits for its orphaned engine too
        assert not any("Traceback" in server.log for server in (prefill, decode, router))


def test_a_signal_just_before_the_loop_runs_is_not_lost():
    script = """if True:
        import asyncio, signal, uvloop
        from twostroke.deploy.process.signals import run_and_exit

        class Loop(uvloop.Loop):
            def run_until_complete(self, task):
                signal.raise_signal(signal.SIGTERM)
                super().run_until_complete(task)

        uvloop.new_event_loop = Loop
        run_and_exit(lambda _: asyncio.Event().wait(), print)
    """
    assert processes.run("-c", script, command=[sys.executable], timeout_s=30).returncode == -signal.SIGTERM


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_worker_stops_while_it_loads_even_if_its_engine_is_stuck(stop, long_model):
    with start("serve", *long_model) as worker:
        engine_pid = worker.engine_pid
        os.kill(engine_pid, signal.SIGSTOP)
        worker.process.send_signal(stop)
        assert worker.wait_exit(PROMPT_STOP_S) == 0
        assert not psutil.pid_exists(engine_pid)
        assert "Traceback" not in worker.log


@pytest.mark.slow
def test_a_cpu_engine_imports_neither_triton_nor_a_model_of_transformers(tiny_model):
    flags = ("--model", tiny_model("llama"), "--device", "cpu", "--max-total-tokens", 64)
    without_shortcuts = {"PYTHONPATH": "", "PYTHONPROFILEIMPORTTIME": "1"}
    with start("serve", *flags, env=without_shortcuts) as worker:
        imported = {line.rpartition("|")[2].strip() for line in worker.wait_ready().log.splitlines()}
    assert "torch" in imported and not imported & {"transformers.modeling_utils", "triton"}
