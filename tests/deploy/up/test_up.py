"""`twostroke up` with real servers: start-up, restarts, draining and signals."""

import contextlib
import http.client
import json
import os
import pty
import re
import shlex
import signal
import ssl
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from support.servers import processes
from support.servers.certificates import write_certificate
from support.servers.clusters import SPLIT, generate, stream
from support.servers.processes import get_json, is_alive, post_json, read_metric, status_of, wait_until

PROMPT_STOP_S = 15
REQUEST = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}


def pid_of(cluster, name):
    return int(cluster.wait_for_log(rf"{name}: ready at .*pid (\d+)")[1])


@pytest.mark.slow
def test_an_ipv6_cluster_serves_its_curl_example_and_gives_up_on_a_crashing_worker(long_model):
    name = 'it\'s "mine" $HOME'
    flags = ("--decode", 2, "--host", "::1", "--policy", "round_robin", "--page-size", 8, *SPLIT)
    with processes.start("up", *long_model, *flags, "--served-model-name", name) as cluster:
        workers = get_json(f"{cluster.url}/workers")["workers"]
        assert [worker["worker_type"] for worker in workers] == ["prefill", "decode", "decode"]
        for worker in workers:
            assert worker["is_healthy"]
            assert worker["url"].startswith("http://[::1]:")
            assert get_json(f"{worker['url']}/server_info")["page_size"] == 8
        assert "libtorch" not in Path(f"/proc/{cluster.pid}/maps").read_text()
        assert "\x1b" not in cluster.log

        pasted = cluster.wait_for_log(r"(?s)\n(curl .*}'\n)\s*$")[1]
        program, *_, url = shlex.split(pasted.partition("\\\n")[0])
        status, answer = post_json(url, json.loads(shlex.split(pasted)[-1]))
        assert (program, status, answer["model"]) == ("curl", 200, name)

        def decode_workers(field):
            return [worker[field] for worker in get_json(f"{cluster.url}/workers")["workers"][1:]]

        expected = generate(cluster, [1, 2, 3], 600)
        with stream(cluster, [1, 2, 3], 600) as events:
            index = decode_workers("load").index(1)
            psutil.Process(pid_of(cluster, victim := f"decode-{index}")).children()[0].kill()
            assert list(events)[-1]["output_ids"] == expected
        cluster.wait_for_log(
            f"{victim} stopped: the engine was ended by signal 9 .*; restarting it in 0.25 s"
        )
        ready = cluster.wait_for_log(rf"up \| {victim}: ready at (\S+) .*pid (\d+)")
        assert ready[1] == decode_workers("url")[index]
        wait_until(lambda: all(decode_workers("is_healthy")))
        assert [cluster.post("/v1/completions", REQUEST)[0] for _ in range(2)] == [200, 200]
        assert read_metric(ready[1], "twostroke_kv_transfer_bytes_total") > 0

        for life in range(4):
            pids = wait_until(lambda n=life: re.findall(r"starting again \(pid (\d+)", cluster.log)[n:])
            cluster.descendants()
            os.kill(int(pids[0]), signal.SIGKILL)
        assert cluster.wait_exit(PROMPT_STOP_S) == 1
        assert re.findall(r"restarting it in (\S+) s", cluster.log) == ["0.25", "0.5", "1", "2"]
        assert cluster.log.splitlines()[-1].startswith(
            f"twostroke up: error: giving up on {victim}, which has died 5 times in a row"
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_single_pdmux_worker_is_not_degraded_and_requests_survive_its_restart(long_model, device, tmp_path):
    """On a single Hopper GPU it needs no flag."""
    is_default = (
        device == "cuda" and torch.cuda.device_count() == 1 and torch.cuda.get_device_capability() == (9, 0)
    )
    flags = "--device", device, *([] if is_default else ["--enable-pdmux"])
    with processes.start("up", *long_model, *flags) as cluster:
        (worker,) = get_json(f"{cluster.url}/workers")["workers"]
        assert get_json(f"{worker['url']}/server_info")["disaggregation_mode"] == "null"
        assert get_json(f"{cluster.url}/readiness")["status"] != "degraded"
        assert read_metric(cluster.url, "twostroke_degraded") == 0
        assert "decode: 1 of 1" in processes.run("status", "--url", cluster.url).stdout
        (pool,) = get_json(f"{cluster.url}/status.json")["pools"]
        assert [each["stage"] for each in pool["stages"]] == ["queue", "prefill", "decode"]
        planned = processes.run("plan", "--profile", tmp_path / "p", "--measure", cluster.url)
        assert "start `up` with --prefill 1" in planned.stderr

        other_name = worker["url"].replace("127.0.0.1", "localhost")
        status, refusal = cluster.post("/workers", {"url": other_name, "worker_type": "prefill"})
        assert status == 400 and "this router has no pools" in str(refusal)
        for order in ("role", "cordon", "uncordon"):
            status, refusal = cluster.post(f"/workers/{worker['id']}/{order}", {"role": "prefill"})
            assert status == 409 and "start `up` with --prefill and --decode" in str(refusal)

        expected = generate(cluster, [1, 2, 3], 1000)
        engine = psutil.Process(pid_of(cluster, "worker")).children()[0]
        with stream(cluster, [1, 2, 3], 1000) as events:
            next(events)
            engine.kill()
            assert list(events)[-1]["output_ids"] == expected
        assert "restarting it" in cluster.log and "whole requests" not in cluster.log


@pytest.mark.slow
def test_bench_measures_a_cluster_whose_router_is_restarted_and_which_drains_until_ctrl_c(long_model):
    with processes.start(
        "up", *long_model, "--retry-max-retries", 3, "--shutdown-grace-period-secs", 120
    ) as cluster:
        assert cluster.readiness == "ready"
        settings = get_json(f"{cluster.url}/server_info")
        assert (settings["retry_max_retries"], settings["local_prefill_tokens"]) == (3, 128)
        load = ("--url", cluster.url, "--num-requests", 6, "--output-len", 8, "--json", "-")
        by_ids = json.loads(processes.run("bench", *load, "--input-len", 40, "--concurrency", 3).stdout)
        assert [by_ids[key] for key in ("completed", "prompt_tokens", "output_tokens")] == [6, 240, 48]
        assert by_ids["cached_prompt_tokens"] == 0 < cluster.metric("twostroke_local_prefills_total")
        by_chat = json.loads(processes.run("bench", *load, "--endpoint", "chat", "--rate", 50).stdout)
        assert [by_chat[key] for key in ("completed", "output_tokens")] == [6, 48]

        os.kill(pid_of(cluster, "router"), signal.SIGKILL)
        cluster.wait_for_log(r"router was ended by signal 9 .*; restarting it")
        assert status_of(f"{cluster.url}/readiness") == 503
        with stream(cluster.wait_ready(), [4], 60_000) as endless, stream(cluster, [1, 2, 3], 300) as events:
            everybody = [psutil.Process(cluster.pid), *filter(is_alive, cluster.descendants())]
            for process in everybody:  # as systemd does
                process.terminate()
            assert len(list(events)[-1]["output_ids"]) == 300
            cluster.wait_for_log("draining")
            cluster.process.send_signal(signal.SIGINT)
            assert list(endless)[-1]["error"]["code"] == 503
        assert cluster.process.wait(PROMPT_STOP_S) == 0
        assert len(everybody) >= 6 and not any(map(is_alive, everybody))
        assert cluster.log.endswith("up | draining, for at most 120 s\n")


def test_a_cluster_with_https_and_keys_shows_no_key_and_a_killed_launcher_leaves_no_process(
    long_model, tmp_path
):
    certificate, key = write_certificate(tmp_path).values()
    flags = (
        "--ssl-certfile",
        certificate,
        "--ssl-keyfile",
        key,
        "--api-key",
        "user-secret",
        "--log-level",
        "debug",
    )
    with processes.start(
        "up", *long_model, *flags, env={"TWOSTROKE_ADMIN_API_KEY": "admin-secret"}
    ) as cluster:
        trusting = ssl.create_default_context(cafile=certificate)

        def status_with(key, path):
            connection = http.client.HTTPSConnection(cluster.url.removeprefix("https://"), context=trusting)
            with contextlib.closing(connection):
                connection.request("POST", path, json.dumps(REQUEST), {"Authorization": f"Bearer {key}"})
                return connection.getresponse().status

        keys = ("wrong", "user-secret", "admin-secret")
        assert [status_with(key, "/v1/completions") for key in keys] == [401, 200, 200]
        assert [status_with(key, "/flush_cache") for key in keys] == [401, 403, 200]
        assert status_with("wrong", "/health_generate") == 200
        assert "Bearer $TWOSTROKE_API_KEY" in cluster.log
        assert "-secret" not in cluster.log + str([child.cmdline() for child in cluster.descendants()])
        frozen = psutil.Process(pid_of(cluster, "decode-0"))
        for process in (frozen, *frozen.children()):
            process.suspend()
        cluster.process.kill()
        assert len(cluster.descendants()) >= 5
        assert cluster.wait_exit(PROMPT_STOP_S) == -signal.SIGKILL


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda stop: stop.name
)
def test_a_signal_during_start_up_leaves_no_process(stop, long_model):
    # Under nohup the test run itself ignores SIGHUP, and `up` would inherit that.
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with processes.start("up", *long_model) as cluster:
        signal.signal(signal.SIGHUP, previous)
        wait_until(lambda: len(cluster.descendants()) >= 5, what="a router, two workers and their engines")
        cluster.process.send_signal(stop)
        assert cluster.wait_exit(2 * PROMPT_STOP_S) == (-stop if stop == signal.SIGKILL else 0)
        assert "Serving" not in cluster.log
        assert "Traceback" not in cluster.log


def test_a_child_that_dies_during_start_up_stops_the_rest(long_model):
    with processes.start("up", *long_model) as cluster:
        wait_until(lambda: len(cluster.descendants()) >= 5, what="a router, two workers and their engines")
        next(child for child in cluster.descendants() if "router" in child.cmdline()).kill()
        assert cluster.wait_exit(PROMPT_STOP_S) == 1
        assert cluster.log.splitlines()[-1].startswith("twostroke up: error: router was ended by signal 9")
        assert "Traceback" not in cluster.log


def test_a_terminal_shows_live_rows_and_gets_its_cursor_back(long_model):
    ours, theirs = pty.openpty()
    command = [*processes.COMMAND, "up", *map(str, long_model), "--port", "0"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("TTY_")} | {
        "TERM": "xterm"
    }
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as launcher:
        os.close(theirs)
        try:
            shown = b""
            while not re.search(
                rb"(?s)\x1b\[\?25l.*decode-0.*0:00:0", shown
            ):  # the cursor hides, rows follow
                shown += os.read(ours, 4096)
            launcher.send_signal(signal.SIGINT)
            while b"\x1b[?25h" not in shown:
                shown += os.read(ours, 4096)
            assert launcher.wait(PROMPT_STOP_S) == 0
        finally:
            launcher.kill()
            os.close(ours)
