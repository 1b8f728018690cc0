"""Tests `twostroke plan`: its files, its fit, its predictions and advice, and measuring a real pair."""

import json
import math
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest
from msgspec.structs import replace

from support.servers.certificates import write_certificate
from support.servers.clusters import CPU, Cluster, wait_until_empty
from support.servers.fake_engine import worker_info
from support.servers.processes import run
from twostroke.common.config.server import ServerSettings
from twostroke.common.errors import SetupError
from twostroke.common.net.tls import server_context
from twostroke.deploy.bench.settings import Lengths
from twostroke.deploy.bench.workload import Arrival, draw_arrivals
from twostroke.deploy.cli.main import parse
from twostroke.deploy.plan.command import run_command
from twostroke.deploy.plan.fit import Batch, Burst, Contention, Timings, fit
from twostroke.deploy.plan.output import _advice
from twostroke.deploy.plan.prediction import Layout, predict
from twostroke.deploy.plan.profile import Profile, Sharing, profile_text, read_profile
from twostroke.deploy.plan.sizing import Load, Slo, pool_sizes
from twostroke.deploy.plan.trace_file import read_trace
from twostroke.deploy.plan.workload import busiest_window, mean_load

# A decode step takes 10 ms, and a prefill of 100 tokens or more takes 1 ms for every 10 tokens.
PROFILE = Profile(
    prompt_steps=[(100, 10.0), (1000, 100.0)],
    decode_steps=[(1, 10.0), (100, 10.0)],
    prompt_attention_ns=0,
    decode_attention_ns=0,
    kv_bytes_per_token=100_000,
    max_total_tokens=16_000,
)
HEADER = "timestamp,input_length,output_length\n"


def plan(*words):
    run_command(parse(["plan", *map(str, words)])[1])


def saved(folder, profile=PROFILE):
    (folder / "profile.json").write_text(profile_text(profile))
    return folder / "profile.json"


def ttfts_ms(traces):
    return [1000 * (trace.token_times_s[0] - trace.started_s) for trace in traces]


def about(value):
    return pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("layout", [Layout(1, 1, 512), Layout(0, 1, 512)])
def test_a_lone_request_takes_its_steps_and_the_overhead(layout):
    profile = replace(PROFILE, prompt_attention_ns=10, decode_attention_ns=1000, overhead_ms=3)
    (trace,) = predict(profile, layout, [Arrival(0, 2000, 4)])
    assert ttfts_ms([trace]) == about([200 + 20 + 3]) and trace.itls_ms == about([12] * 3)


def test_a_prefill_stalls_decode_when_unsplit_slows_it_on_a_shared_device_and_spares_it_on_two():
    profile, arrivals = (
        replace(PROFILE, sharing=Sharing(3, [2, 2.5])),
        [Arrival(0, 1000, 100), Arrival(205, 2000, 1)],
    )
    unsplit, shared, apart = (
        predict(profile, layout, arrivals)
        for layout in (Layout(0, 1), Layout(1, 1, is_shared=True), Layout(1, 1))
    )
    assert [max(each[0].itls_ms) for each in (unsplit, shared, apart)] == about([200.1, 25, 10])
    assert [ttfts_ms(each)[1] for each in (shared, apart)] == about([600, 200])


def test_prompts_queue_for_a_worker_and_for_a_slow_link():
    arrivals = [Arrival(0, 1600, 2), Arrival(1, 1600, 2)]
    assert ttfts_ms(predict(PROFILE, Layout(1, 1), arrivals)) == about([160, 319])
    assert ttfts_ms(predict(PROFILE, Layout(1, 1), arrivals, 0.8e9)) == about([360, 559])


def test_idle_time_is_skipped_but_not_while_a_request_runs():
    arrivals = [Arrival(0, 1000, 600), Arrival(5000, 2000, 1), Arrival(1.8e12, 1000, 1)]
    first, second, third = predict(PROFILE, Layout(0, 1), arrivals)
    assert second.started_s - first.started_s == pytest.approx(5) and max(first.itls_ms) == about(200.1)
    assert ttfts_ms([third]) == about([100]) and third.started_s - first.ended_s < 5


def test_a_trace_may_hold_any_text_in_its_other_fields(tmp_path):
    rows = [
        {"timestamp": at, "input_length": 5, "output_length": 6, "text": "a\u2028b\x85c"} for at in (0, 9)
    ]
    (tmp_path / "trace").write_text("\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8")
    assert read_trace(str(tmp_path / "trace")) == [Arrival(0, 5, 6), Arrival(9, 5, 6)]


def test_a_shared_prefix_is_computed_once():
    arrivals = [Arrival(0, 3024, 1, (7, 8)), Arrival(1000, 3024, 1, (7, 8)), Arrival(2000, 3024, 1, (9, 8))]
    assert ttfts_ms(predict(PROFILE, Layout(0, 1), arrivals)) == about([302.4, 200, 302.4])
    assert mean_load(arrivals).cached_tokens == 1024 / 3


@pytest.mark.parametrize(("slowdown", "slowdowns"), [(1.0, [1.0, 1.1]), (2.2, [2.0, 2.6])])
def test_the_fit_finds_the_times_that_made_the_measurements(slowdown, slowdowns):
    true = replace(
        PROFILE,
        decode_steps=[(1, 10.0), (16, 13.0)],
        prompt_attention_ns=4,
        decode_attention_ns=50,
        overhead_ms=2,
        overhead_ns_per_token=3000,
    )

    def ttft_s(length, slowdown=1.0):
        return true.overhead_s(length) + slowdown * true.prefill_s(length)

    def batch(rows, context):
        return Batch(rows, context, [true.step_s(rows, rows * context)])

    found = fit(
        Timings(
            worker_info("decode", kv_page_bytes=1600, page_size=16),
            {2: [ttft_s(2) + 0.002]}  # the first series meets a cold server
            | {length: [ttft_s(length), ttft_s(length), 9.0] for length in (16, 100, 1000, 2000, 4000)},
            Burst(2000, [ttft_s(2000) + ahead * true.prefill_s(2000) for ahead in range(8)]),
            [batch(1, 50), batch(16, 50)],
            batch(16, 2000),
            Contention(
                [ttft_s(2000, slowdown)],
                [Batch(8, 900, [each * true.step_s(8, 7200) for each in [*slowdowns, 1.5]])],
            ),
        )
    )
    for step in ((8, 20_000, 0, 0), (0, 0, 3000, 4.5e6), (10, 9000, 500, 1e6)):
        assert found.step_s(*step) == pytest.approx(true.step_s(*step), rel=0.002)
    assert found.overhead_s(3000) == pytest.approx(true.overhead_s(3000), rel=0.01)
    assert found.sharing == (Sharing(slowdown, slowdowns) if slowdown > 1 else None)


@pytest.mark.parametrize(
    ("load", "slo", "sizes"),
    [
        (Load(0, 0, 0), Slo(), (1, 1)),
        (Load(40, 1000, 2), Slo(10, 1), (5, 1)),  # Four workers would be 100% utilised.
        (Load(40, 1000, 2, cached_tokens=800), Slo(10, 1), (1, 1)),
        (Load(40, 1000, 2), Slo(0.3, 1), (6, 1)),
        (Load(40, 1000, 2), Slo(0.01, 0.001), (5, 1)),  # No pool size meets this SLO.
        (Load(4, 100, 1500), Slo(), (1, 12)),  # A KV cache holds ten requests.
    ],
)
def test_each_pool_grows_with_its_own_bottleneck(load, slo, sizes):
    assert pool_sizes(PROFILE, load, slo) == sizes


def test_the_decode_pool_grows_until_its_steps_meet_the_itl_limit():
    profile, load = replace(PROFILE, decode_steps=[(1, 10.0), (11, 20.0)]), Load(10, 10, 100)
    assert [pool_sizes(profile, load, Slo(itl_s=itl_s)).decode for itl_s in (0.05, 0.015)] == [2, 5]


def write_trace(folder, arrivals):
    (folder / "trace.jsonl").write_bytes(b"\n".join(map(msgspec.json.encode, arrivals)))
    return folder / "trace.jsonl"


def test_a_tight_itl_limit_gets_the_smallest_disaggregated_layout_and_the_estimate_is_close(tmp_path, capsys):
    profile = replace(PROFILE, prompt_steps=[(10, 40.0), (1000, 200.0)])
    arrivals = draw_arrivals(7, Lengths(1000, 1000), Lengths(30, 30), 60)
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "plot.svg"
    plan(
        "--profile",
        saved(tmp_path, profile),
        "--trace",
        write_trace(tmp_path, arrivals),
        "--gap-limit-ms",
        31,
        *files,
    )
    assert "Recommended: 2 prefill + 1 decode" in capsys.readouterr().out
    result = json.loads((tmp_path / "out.json").read_text())
    assert next(each for each in result["tried"] if each["good_share"] >= 0.9) == result["recommended"]
    assert {(1, 0), (0, 3)} <= {
        (e["prefill"], e["unsplit"]) for e in result["tried"] if e["good_share"] < 0.9
    }
    assert pool_sizes(profile, mean_load(arrivals), Slo(itl_s=0.031)) in [(2, 1), (3, 1)]
    assert "Recommended: 2 prefill + 1 decode" in (tmp_path / "plot.svg").read_text()


def test_a_light_load_needs_no_disaggregation(tmp_path, capsys):
    plan("--profile", saved(tmp_path), "--rate", 20, "--input-len", "20-60", "--output-len", 3, "--json", "-")
    chosen = json.loads(capsys.readouterr().out)["recommended"]
    assert (chosen["devices"], chosen["unsplit"], chosen["good_share"]) == (1, 1, 1)


def test_the_advice_says_when_one_command_cannot_start_the_layout():
    assert _advice(Layout(64, 64)).endswith("(twostroke up --prefill 64 --decode 64)")
    assert _advice(Layout(0, 64)) == "no disaggregation (twostroke serve --dp-size 64)"
    assert _advice(Layout(3, 65)).startswith("3 prefill + 65 decode. `twostroke up` starts at most 64")
    assert _advice(Layout(0, 65)).endswith("over 2 of: twostroke serve --dp-size 33)")


def test_only_a_request_that_is_handed_off_pays_the_handoff_overhead():
    profile = replace(PROFILE, overhead_ms=7, handoff_ms=4, local_prefill_tokens=100)
    arrivals = [Arrival(0, 100, 1), Arrival(1000, 200, 1)]
    assert ttfts_ms(predict(profile, Layout(1, 1), arrivals)) == about([13, 27])
    assert ttfts_ms(predict(profile, Layout(0, 1), arrivals)) == about([13, 23])


def test_limits_that_no_layout_meets_end_with_status_1(tmp_path, capsys):
    trace = write_trace(tmp_path, draw_arrivals(1, Lengths(1000, 1000), Lengths(2, 2), 3))
    with pytest.raises(SystemExit, match="1"):
        plan("--profile", saved(tmp_path), "--trace", trace, "--first-token-limit-ms", 100.001)
    assert "None of these layouts meets the limits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input-len 100 --gap-limit-ms 9", "meets --gap-limit-ms 9: an idle worker needs 10.0 ms"),
        ("--input-len 12000", "meets --first-token-limit-ms 1000: an idle worker needs 1200.0 ms"),
        ("--input-len 15999", "16001 tokens does not fit"),
        ("--input-len 1000 --rate 1e6", "at most 256 are simulated"),
        ("--input-len 100 --json no/such/folder", "cannot write no/such/folder"),
        ("--input-len 100 --json profile.json", "different files"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_cause(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=cause):
        plan("--profile", saved(tmp_path), "--rate", 1, "--output-len", 2, *flags.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give a workload"),
        ("--measure http://127.0.0.1:1 --gap-limit-ms 9", "give a workload"),
        ("--measure localhost", "needs an address"),
        ("--trace t --ssl-ca-certs c", "needs --measure"),
        ("--rate 1 --input-len 5", "must be given together"),
        ("--trace t --rate 1", "its own times"),
        ("--trace t --plot p.txt", "ends in .png"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(capsys, flags, cause):
    with pytest.raises(SystemExit):
        plan("--profile", "p", *flags.split())
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "has version 2, and this release reads 1"),
        ({"overhed_ms": 1}, "unknown field `overhed_ms`"),
        ({"overhead_ms": math.nan}, r"\$.overhead_ms"),
        ({"decode_steps": [[1, 5]]}, r"length >= 2 - at `\$.decode_steps"),
        ({"prompt_steps": [[8, 5], [8, 6]]}, "`prompt_steps` must rise"),
        ({"handoff_ms": 1}, "a part of `overhead_ms`"),
        ({"chunked_prefill_size": 0}, "must be positive, or -1"),
        ("[]", "is not a profile"),
        ("{", "is not JSON: .* line 1"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, change, cause):
    path = saved(tmp_path)
    assert read_profile(path) == PROFILE
    path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=cause):
        read_profile(path)


@pytest.mark.parametrize(
    "text",
    [
        '{"timestamp": 9.5, "input_length": 3.0, "output_length": 4, "user": "a"}\n\n'
        '{"timestamp": 0, "input_length": 1, "output_length": 2}',
        HEADER + "0,1,2\n9.5,3,4\n",
        '\ufeff"Output_Length"; timestamp ;input_length;note\r\n2;0;1;a, b\r\n;;;\r\n4;9.5;3;\r\n',
        "timestamp\tinput_length\toutput_length\n0\t1\t2\n9.5\t3\t4",
        HEADER.replace("\n", ",note\n") + "0,1,2,a;b\n9.5,3,4,\n",
    ],
)
def test_traces_are_read_as_they_are_commonly_saved(tmp_path, text):
    (tmp_path / "trace").write_bytes(text.encode())
    assert read_trace(tmp_path / "trace") == [Arrival(0, 1, 2), Arrival(9.5, 3, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "shows no rate"),
        (HEADER + "5,1,1\n5,1,1", "shows no rate"),
        ("0,1,2", "line 1, is neither a JSON object nor a CSV header"),
        (HEADER + "0,1,000,2", "line 2: there are 4 cells under 3 columns"),
        (HEADER + "0,1.000,2", "line 2: .*input_length"),
        (HEADER + "\n0,1,0", "line 3: .*>= 1.*output_length"),
        (HEADER + "2024-01-02 10:00,1,2", "line 2: .*timestamp"),
        ('{"timestamp": 0, "input_length": 1}', "line 1: .*missing required field `output_length`"),
        ('[\n{"timestamp": 0}]', "line 1, is not one JSON object"),
        ("\udcff", "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "trace").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(SetupError, match=cause):
        read_trace(tmp_path / "trace")


def test_a_long_trace_is_planned_for_its_busiest_window():
    arrivals = [Arrival(100 * index, 900 if 5000 <= index <= 6200 else 10, 1) for index in range(9000)]
    assert busiest_window(arrivals) == arrivals[5000:6201]


def test_a_server_that_is_not_there_leaves_no_profile(tmp_path):
    with socket.socket() as closed, pytest.raises(SetupError, match="cannot reach"):
        closed.bind(("127.0.0.1", 0))
        plan("--profile", tmp_path / "p", "--measure", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert not list(tmp_path.iterdir())


def test_an_https_server_is_trusted_by_the_given_authority(tmp_path):
    tls = write_certificate(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = server_context(ServerSettings(**tls)).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        words = "--profile", tmp_path / "p", "--measure", f"https://127.0.0.1:{server.server_port}"
        with pytest.raises(SetupError, match="not trusted"):
            plan(*words)
        with pytest.raises(SetupError, match="server_info gave HTTP 501"):
            plan(*words, "--ssl-ca-certs", tls["ssl_certfile"])
        server.shutdown()


@pytest.mark.slow
def test_a_real_pair_is_measured_and_planned_for(long_model, tmp_path):
    (_, model, *_), path = long_model, tmp_path / "profile.json"
    trace = write_trace(tmp_path, [Arrival(0, 20, 5), Arrival(1000, 20, 5)])
    limits = "--first-token-limit-ms", 60_000, "--gap-limit-ms", 60_000
    flags = "--context-length", 2048, "--max-total-tokens", 16_384, "--max-running-requests", 4
    with Cluster(model, *CPU, *flags) as cluster:
        with pytest.raises(SetupError, match=r"one of each role, but .* has decode"):
            plan("--profile", path, "--measure", cluster.decode.url)
        done = run("plan", "--profile", path, "--measure", cluster.router.url, "--trace", trace, *limits)
        assert done.returncode == 0 and "Recommended: no disaggregation" in done.stdout, done.stderr
        wait_until_empty(cluster.prefill, cluster.decode)
    profile = read_profile(path)
    assert [rows for rows, _ in profile.decode_steps] == [1, 4]
    assert (profile.max_total_tokens, profile.chunked_prefill_size, profile.kv_bytes_per_token) == (
        16_384,
        512,
        1024,
    )
