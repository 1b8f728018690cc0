"""One real cluster as an operator sees it: in Prometheus, in traces, in its log, and on its status page."""

import contextlib
import json
import re
import secrets
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.servers.clusters import CPU, SPLIT, greedy
from support.servers.fake_servers import PendingRequest
from support.servers.otlp_collector import over_http
from support.servers.processes import open_request, read_samples, run, start, wait_until
from support.system import namespaces
from support.system.browser import chromium
from support.system.monitoring import (
    ALERTS,
    DASHBOARD,
    METRICS_PAGE,
    RANK_PANELS,
    filled,
    legends_of,
    prometheus,
    promtool,
)
from support.system.trace_viewer import trace_viewer

pytestmark = pytest.mark.system  # a network namespace, Prometheus, otel-tui, tmux and Chromium

KEY, ADMIN_KEY = "the-api-key", "the-admin-key"
MODEL = "<img src=x onerror=alert(1)> [bold]m"
TEXT = "Rhubarb grows in the dark. " * 4
CALLER = "00f067aa0ba902b7"  # the id of the client's span
LONG_HEALTH_TIMEOUT = "--health-check-timeout-secs", 200
FAST_SPAN_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
SPANS = {
    "router": ["POST /generate", "tokenize", "attempt"],
    "prefill": ["reservation", "queue", "prefill", "transfer"],
    "decode": ["admission", "receive", "queue", "decode"],
}


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    with namespaces.private() as host, host.entered(), contextlib.ExitStack() as stack:
        collector = stack.enter_context(over_http())
        flags = "--model", tiny_model("llama"), *CPU, "--served-model-name", MODEL, "--api-key", KEY
        flags += "--admin-api-key", ADMIN_KEY
        flags += "--log-format", "json", "--log-level", "info", "--log-requests"
        flags += *LONG_HEALTH_TIMEOUT, "--disaggregation-timeout", 200  # tests keep an engine frozen
        flags += "--enable-trace", "--otlp-traces-endpoint", collector.endpoint, *SPLIT
        up = stack.enter_context(start("up", *flags, env=FAST_SPAN_EXPORT))
        cluster = SimpleNamespace(up=up, url=up.url, collector=collector)
        cluster.workers = {
            role: SimpleNamespace(url=url, pid=int(pid))
            for role, url, pid in re.findall(r"^(\w+)-0: ready at (\S+) .*pid (\d+)", up.log, re.MULTILINE)
        }
        cluster.urls = [up.url, *(worker.url for worker in cluster.workers.values())]
        cluster.query = stack.enter_context(prometheus(tmp_path_factory.mktemp("prometheus"), cluster.urls))
        yield cluster


def begin(url, body, trace_id=None, path="/generate", key=KEY):
    headers = {"Authorization": f"Bearer {key}"}
    if trace_id:
        headers["traceparent"] = f"00-{trace_id}-{CALLER}-01"
    address = urlsplit(url)
    return PendingRequest(SimpleNamespace(host=address.hostname, port=address.port), path, body, headers)


def ask(url, trace_id=None, **fields):
    """Sends a prompt with a shared prefix and a new ending, so that only some of its pages are cached."""
    body = greedy(None, 8) | {"text": TEXT + secrets.token_hex(24)} | fields
    with begin(url, body, trace_id) as request:
        return request.result()


def admin_post(url, path):
    with begin(url, {}, path=path, key=ADMIN_KEY) as request:
        return request.response.status


def log_of(cluster):
    """Returns the JSON lines of the log. The other lines are `up`'s progress messages."""
    return [json.loads(line) for line in cluster.up.log.splitlines(True) if re.fullmatch(r"{.*}\n", line)]


def test_a_request_is_one_connected_trace_under_the_callers_span(cluster):
    trace_id = secrets.token_hex(16)
    status, answer = ask(cluster.url, trace_id, rid="mine")
    spans = cluster.collector.trace(trace_id, 11)
    names = {role: [span.name for span in spans if span.service == f"twostroke-{role}"] for role in SPANS}
    assert status == 200 and {role: sorted(each) for role, each in names.items()} == {
        role: sorted(each) for role, each in SPANS.items()
    }
    assert (names["prefill"], names["decode"]) == (SPANS["prefill"], SPANS["decode"])
    by_name = {span.name: span for span in spans}
    root, attempt = by_name["POST /generate"], by_name["attempt"]
    assert (root.parent, by_name["tokenize"].parent, attempt.parent) == (CALLER, root.id, root.id)
    assert root.attributes["twostroke.request_id"] == "mine"
    assert root.attributes["twostroke.prompt_tokens"] == answer["meta_info"]["prompt_tokens"]
    for role, worker in cluster.workers.items():
        stages = [span for span in spans if span.service == f"twostroke-{role}"]
        assert {(span.parent, span.attributes["twostroke.worker"]) for span in stages} == {
            (attempt.id, worker.url)
        }
        assert root.start_ns <= attempt.start_ns <= stages[0].start_ns < stages[-1].end_ns <= root.end_ns
    assert not any(span.error for span in spans) and b"Rhubarb" not in cluster.collector.raw


def test_a_real_receiver_draws_a_request_as_one_tree(cluster):
    workers = [word for role, worker in cluster.workers.items() for word in (f"--{role}", worker.url)]
    flags = *workers, "--api-key", KEY, *SPLIT, *LONG_HEALTH_TIMEOUT, "--otlp-traces-endpoint"
    with trace_viewer() as viewer, start("router", *flags, viewer.endpoint, env=FAST_SPAN_EXPORT) as router:
        assert ask(router.wait_ready().url)[0] == 200
        root, *below = viewer.tree(11)
        assert viewer.services() == {f"twostroke-{role}" for role in SPANS}
    assert [root, *below[:2]] == [(0, "POST /generate"), (1, "tokenize"), (1, "attempt")]
    assert sorted(below[2:]) == sorted((2, name) for name in SPANS["prefill"] + SPANS["decode"])


def test_a_worker_traces_a_request_to_its_own_port_and_its_engine_loads_no_exporter(cluster):
    trace_id, decode = secrets.token_hex(16), cluster.workers["decode"]
    assert ask(decode.url, trace_id)[0] == 200
    spans = cluster.collector.trace(trace_id, 5)
    assert [span.name for span in spans if span.service == "twostroke-decode"] == [
        "queue",
        "prefill",
        "decode",
    ]
    assert sorted(span.parent in {each.id for each in spans} for span in spans) == [False] + [True] * 4
    api = psutil.Process(decode.pid)
    has_protobuf = [
        any("google/_upb" in part.path for part in each.memory_maps()) for each in (api, api.children()[0])
    ]
    assert has_protobuf == [True, False]


def test_the_log_is_json_with_the_requests_id_and_none_of_its_text(cluster):
    trace_id, refused_id = secrets.token_hex(16), secrets.token_hex(16)
    _, answer = ask(cluster.url, trace_id)
    status, refusal = ask(cluster.url, refused_id, sampling_params={"logit_bias": {"Rhubarb": 1}})
    assert status == 400 and "Rhubarb" in refusal["message"]
    wait_until(lambda: any(line.get("trace_id") == refused_id for line in log_of(cluster)))
    (line,) = [line for line in log_of(cluster) if line.get("request_id") == answer["meta_info"]["id"]]
    expected = {"server": "router", "level": "info", "status": 200, "output_tokens": 8, "trace_id": trace_id}
    assert line.items() >= expected.items() and 0 < line["first_token_s"] < line["duration_s"]
    assert {"router", "prefill", "decode", "prefill engine"} <= {line["process"] for line in log_of(cluster)}
    cluster.collector.trace(refused_id, 1)
    assert " | " not in cluster.up.log and "Rhubarb" not in cluster.up.log
    assert b"Rhubarb" not in cluster.collector.raw


def test_the_status_page_asks_for_the_key_shows_live_figures_and_escapes_html(cluster):
    with chromium() as page:
        page.open(f"{cluster.url}/status")
        wait_until(lambda: page.texts("#state") == ["locked"])
        page.enter("#key", "a-wrong-key")
        wait_until(lambda: page.texts("#cause") == ["The router does not accept that key."])
        assert not page.texts("section")
        page.enter("#key", KEY)
        wait_until(lambda: page.texts("#state") == ["ready"])
        assert page.texts("#model") == [MODEL] and not page.evaluate("document.images.length")
        for role, worker in cluster.workers.items():
            assert page.texts(f"#{role} .workers td:first-child") == [worker.url.removeprefix("http://")]
            assert len(page.texts(f"#{role} .stages tbody tr")) >= len(SPANS[role])

        assert ask(cluster.url)[0] == ask(cluster.url)[0] == 200
        wait_until(lambda: all(re.search("[1-9]", figure) for figure in page.texts("#cards strong")))
        assert len(page.texts("#cards strong")) == 6
        with frozen(cluster.workers["prefill"]), begin(cluster.url, greedy(None, 8) | {"text": TEXT[::-1]}):
            wait_until(lambda: page.texts("#decode .stages td:nth-child(2)")[:4] == ["0", "1", "0", "0"])
        worker_route = f"/workers/{cluster.workers['decode'].url}"
        assert admin_post(cluster.url, f"{worker_route}/cordon") == 200
        wait_until(lambda: page.texts("#decode .problem") == ["it is cordoned"])
        assert (
            page.texts("#state") == ["degraded"]
            and admin_post(cluster.url, f"{worker_route}/uncordon") == 200
        )
        wait_until(lambda: page.texts("#state") == ["ready"])
        page.resize(380, 700)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.call(
            "Network.emulateNetworkConditions",
            offline=True,
            latency=0,
            downloadThroughput=-1,
            uploadThroughput=-1,
        )
        wait_until(lambda: page.texts("#state") == ["unreachable"])
        fetched = {each["request"]["url"] for each in page.seen("Network.requestWillBeSent")} - {"data:,"}
        assert fetched == {f"{cluster.url}/status", f"{cluster.url}/status.json"}
        assert not page.seen("Runtime.exceptionThrown")
        assert {each["entry"]["source"] for each in page.seen("Log.entryAdded")} <= {
            "network",
            "recommendation",
        }


@contextlib.contextmanager
def frozen(worker):
    (engine,) = psutil.Process(worker.pid).children()
    engine.suspend()
    try:
        yield engine
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            engine.resume()


def test_status_prints_the_pools(cluster):
    result = run("status", "--url", cluster.url, env={"TWOSTROKE_API_KEY": KEY})
    assert (result.returncode, result.stderr) == (0, "") and result.stdout.startswith(f"ready  {MODEL}\n")
    for role, worker in cluster.workers.items():
        assert f"{role}: 1 of 1 usable" in result.stdout and worker.url in result.stdout


def test_every_query_of_the_dashboard_and_every_metric_of_the_rules_finds_a_real_series(cluster):
    """`test_attention_rank_load.py` checks the other panels, on workers that have ranks and experts."""
    panels = [panel for panel in DASHBOARD["panels"] if panel not in RANK_PANELS]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    queries = [*map(filled, expressions)]
    for rule in ALERTS.values():
        cluster.query(rule["expr"])
        queries += re.findall(r'twostroke_\w+(?:{stage="\w+"})?', rule["expr"])
    queries += re.findall(r"twostroke_\w+", json.dumps(DASHBOARD["templating"]))
    wait_until(lambda: len(cluster.query("up == 1")) == 3)
    assert ask(cluster.url)[0] == 200
    for query in queries:  # a rate needs two scrapes
        wait_until(lambda query=query: cluster.query(query), what=query)
    for panel in panels:
        legends = legends_of(panel, cluster.query)
        assert len(set(legends)) == len(legends), panel["title"]


def test_metrics_are_well_formed_and_all_documented(cluster):
    assert ask(cluster.url)[0] == 200
    for url in cluster.urls:
        with open_request(f"{url}/metrics") as response:
            text = response.read().decode()
        for family in text_string_to_metric_families(text):
            name = re.sub("^(twostroke_|sglang:)", "", family.name) + "_total" * (family.type == "counter")
            assert re.search(f"`{name}[`{{]", METRICS_PAGE), name
        ours = [line for line in text.splitlines(True) if "sglang:" not in line]
        assert promtool("check", "metrics", text="".join(ours)) == ""
    prefill = cluster.workers["prefill"].url
    for name in ("queue_time_seconds", "kv_transfer_latency_ms", "kv_transfer_speed_gb_s"):
        assert sum(read_samples(prefill, f"sglang:{name}_count").values()) > 0


def test_a_retry_shows_in_the_trace_and_the_log(cluster):
    """This test must come last, because it kills the decode worker."""
    trace_id, body = secrets.token_hex(16), greedy(None, 8) | {"text": TEXT.upper()}
    with frozen(cluster.workers["decode"]) as engine, begin(cluster.url, body, trace_id) as request:
        wait_until(lambda: sum(read_samples(cluster.url, "twostroke_worker_load").values()) == 2)
        engine.kill()
        assert request.result()[0] == 200

    first, second = [span for span in cluster.collector.trace(trace_id, 8) if span.name == "attempt"]
    assert "was lost" in first.error and second.error is None and first.parent == second.parent
    assert [span.attributes["twostroke.attempt"] for span in (first, second)] == [1, 2]
    assert "decode" in [span.name for span in cluster.collector.spans if span.parent == second.id]

    def logged():
        return [line["message"] for line in log_of(cluster) if line.get("trace_id") == trace_id]

    wait_until(lambda: logged() == ["attempt failed", "request ended"])
