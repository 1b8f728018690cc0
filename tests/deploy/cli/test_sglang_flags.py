"""Command lines and variables that were written for SGLang."""

import argparse
import re
import socket

import pytest
from sglang_router.router_args import RouterArgs

from support.servers import processes
from twostroke.common.config.router import RouterSettings, WorkerUrl
from twostroke.common.config.server import WorkerSettings
from twostroke.deploy.cli.flags import spellings
from twostroke.deploy.cli.main import parse
from twostroke.deploy.cli.rules import Renamed, rule_for
from twostroke.deploy.cli.sglang_flags import ROUTER_FLAGS, WORKER_FLAGS

HAND_OFF = "SGLANG_DISAGGREGATION_"


def settings_of(line):
    return parse(line.split())[1]


def refusal_of(line, capsys):
    with pytest.raises(SystemExit) as stopped:
        parse(line.split())
    assert stopped.value.code == 2
    (message,) = capsys.readouterr().err.splitlines()
    return message


@pytest.mark.parametrize(
    ("sglang_line", "own_line", "warned"),
    [
        (
            "serve --model m --tp 2 --dp 2 --mem-frac=0.8 --context-len 99 --dtype half --log-level WARN",
            "serve --model m --tp-size 2 --dp-size 2 --mem-fraction-static 0.8 --context-length 99 "
            "--dtype float16 --log-level warning",
            [],
        ),
        (
            "serve --model m --pp-size 1 --kv-cache-dtype auto --ep 1 --enable-metrics --nccl-init-addr a:1 "
            "--disaggregation-decode-tp 4 --disable-decode-cuda-graph",
            "serve --model m --dist-init-addr a:1 --disable-cuda-graph",
            [],
        ),
        (
            "serve --model m --pp-async-batch-depth 2 -pp 2 -tp=4 -dp 3 --disaggregation-prefill-pp 8",
            "serve --model m --pipeline-parallel-size 2 --tp-size 4 --dp-size 3",
            ["--pp-async-batch-depth"],
        ),
        (
            "serve --model m --quantization w8a8_fp8 --kv-cache-dtype fp8",
            "serve --model m --quantization fp8 --kv-cache-dtype fp8_e4m3",
            ["--quantization"],
        ),
        (
            "up --cuda-graph-bs 1 2 4 --model m --trust-remote --nccl-port=2 --random-seed -1 --decode 2",
            "up --model m --decode 2",
            ["--cuda-graph-bs", "--trust-remote-code", "--nccl-port", "--random-seed"],
        ),
        (
            "router --prefill http://a:1 http://b:1 --prefill-bootstrap-ports 7 8 "
            "--decode http://c:1 http://d:1 --policy po2 --timeout 600 --log-interval 5",
            "router --prefill http://a:1 7 --prefill http://b:1 8 --decode http://c:1 --decode http://d:1 "
            "--policy power_of_two --request-timeout-secs 600",
            ["--log-interval"],
        ),
        (
            "router --prefill-bootstrap-ports 7 --prefill http://a:1 http://b:1",
            "router --prefill http://a:1 7 --prefill http://b:1 7",
            [],
        ),
        (
            "router --pd-disaggregation --mini-lb --prefill-policy cache_aware --prometheus-port 1 "
            "--tls-cert-path c",
            "router --port 30000 --mini-lb --prefill-policy cache_aware --ssl-certfile c",
            ["--prometheus-port", "--prefill-policy"],
        ),
        (
            "serve m --model-type llm --context-length 25.6k --max-total-tokens=64Ki --enable-hicache "
            "--no-enable-tf32-matmul --language-model-only --attn-dp-size 1 --model-impl sglang",
            "serve --model m --context-length 25600 --max-total-tokens 65536 --enable-hierarchical-cache "
            "--model-impl native --disable-multimodal",
            [],
        ),
        (
            'decode m --cuda-graph-bs-decode 1 2 4 --radix-eviction-policy-config {"a":-1} --kv-canary log '
            "--max-device-loras 4 --load-format fastsafetensors --max-running 9 --context 99",
            "decode --model m --load-format safetensors --max-running-requests 9 --context-length 99",
            [
                "--cuda-graph-bs-decode",
                "--radix-eviction-policy-config",
                "--kv-canary",
                "--max-device-loras",
                "--load-format",
            ],
        ),
        (
            "up m --speculative-algo NGRAM --speculative-num-st 2 --log-requests-form json",
            "up --model m --speculative-algo NGRAM --speculative-num-steps 2 --log-format json",
            [],
        ),
        ("router --port 9 --pd-disaggregation", "router --port 9", []),
        (
            "router --policy cache_aware --cache-threshold 0.5 --max-tree-size 9",
            "router",
            ["--cache-threshold", "--max-tree-size"],
        ),
    ],
)
def test_an_sglang_command_line_gives_the_same_settings_as_its_translation(
    sglang_line, own_line, warned, capsys
):
    settings = settings_of(sglang_line)
    assert re.findall(r"warning: (\S+)", capsys.readouterr().err) == warned
    assert settings == settings_of(own_line)


def test_an_unsupported_policy_warns_and_names_its_replacement(capsys):
    assert settings_of("router --policy bucket --prefill a:1 none").prefill == (WorkerUrl(url="a:1"),)
    assert "--policy bucket becomes power_of_two" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    [
        "--attn-cp-size 2",
        "--dcp-size=2",
        "--quantization-param-path scales.json",
        "--speculative-eagle-topk 4",
        "--speculative-token-map m",
        "--revision v2",
        "--revision auto",
        "--dry-run",
        "--model-type diffusion",
        "--enable-return-routed-experts",
        "--schedule-low-priority-values-first",
        "--default-priority-value -1",
        "--weight-cache-mode daemon",
        "--model-checksum",
    ],
)
def test_a_flag_that_would_change_results_is_refused_by_name(flag, capsys):
    assert f"{re.split('[ =]', flag)[0]} is not supported: " in refusal_of(f"serve --model m {flag}", capsys)


def test_the_command_warns_of_an_ignored_flag_and_goes_on_to_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:  # This ends the command before it loads a model.
        port = str(taken.getsockname()[1])
        result = processes.run("serve", "m", "--port", port, "--fp8-gemm-backend", "auto")
    warning, error = result.stderr.splitlines()
    assert "--fp8-gemm-backend has no effect" in warning
    assert result.returncode == 1 and port in error


def test_the_command_names_all_refused_flags_at_once():
    result = processes.run("prefill", "m", "--attn-cp-size", "8", "--tp", "16", "--dcp-size", "2")
    assert result.returncode == 2
    assert re.findall(r"(\S+) is not supported", result.stderr) == ["--attn-cp-size", "--dcp-size"]


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("algo ngram", 4),
        ("algorithm NGRAM num-draft-tokens 16 ngram-max-bfs-breadth 10", 15),
        ("algorithm STANDALONE draft-model d num-steps 3 eagle-topk 1 num-draft-tokens 4", 3),
    ],
)
def test_sglangs_speculative_flags_set_the_draft_length(flags, tokens):
    line = re.sub(r"(\S+ \S+)", r"--speculative-\1", flags)
    assert settings_of(f"decode --model m {line}").engine.draft_tokens == tokens


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --model m --speculative-algorithm DFLASH", "--speculative-algo: invalid choice: 'dflash'"),
        ("serve --model m --speculative-algorithm STANDALONE", "needs --speculative-draft-model-path"),
        ("serve --model m --speculative-algorithm EAGLE3", "needs --speculative-draft-model-path"),
        ("serve --model m --speculative-algorithm NEXTN --pp-size 2", "cannot go with --pp-size 2"),
        ("up --model m --speculative-draft-model-path d", "needs --speculative-algorithm"),
        ("serve --model m --speculative-num-steps 3", "needs --speculative-algorithm"),
        (
            "up --model m --speculative-algo NGRAM --speculative-num-steps 3"
            " --speculative-num-draft-tokens 8",
            "is 4, not 8",
        ),
        ("router --service-discovery --selector a=b", "needs --prefill-selector or --decode-selector"),
        ("router --decode-selector a=b", "--decode-selector needs --service-discovery"),
        ("router --service-discovery --decode-selector a=b decode", "such as app=decode, not 'decode'"),
        ("router --service-discovery --decode-selector a!=b", "not 'a!=b'"),
        ("router --service-discovery --prefill-selector a=b --decode-selector a=b c=d", "the same pods"),
        ("router --service-discovery --service-discovery-namespace a/b", "cannot be a namespace"),
        ("router --prefill http://a:1 --prefill-bootstrap-ports 7 8", "one for each of the 1"),
        ("serve --model m --disaggregation-transfer-backend ascend", "'ascend'"),
        ("router --mini-lb --local-prefill-tokens 128", "cannot honour --local-prefill-tokens"),
        ("serve --model m --quantization gguf", "--quantization: invalid choice: 'gguf'"),
        ("serve --model m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: invalid choice: 'fp8_e5m2'"),
        ("serve --model m --disable", "--disable is ambiguous"),
        ("serve --model m --pdlb-url http://a:1", "needs a prefill or a decode worker"),
        ("serve --model m --ssl-keyfile k", "needs --ssl-certfile"),
        ("serve --model m --apikey hunter2", "--apikey"),
        ("serve --model m --a=hunter2", "ambiguous"),
        ("router --api-key hunter2é", "printable ASCII"),
        ("router --api-key a hunter2", "--api-key takes one key"),
        ("serve m --admin-api-key a hunter2", "--admin-api-key takes one key"),
        ("serve m --model n", "unrecognized argument: m"),
        ("serve m --context-length 32K", "invalid int value: '32K'"),
        ("serve m --trust-remote-code -x", "unrecognized argument: -x"),
        ("router --api-key=", "printable ASCII"),
    ],
)
def test_other_mistakes_are_named_and_no_key_is_repeated(line, cause, capsys):
    message = refusal_of(line, capsys)
    assert cause in message and "hunter2" not in message


def test_every_flag_of_sglangs_router_is_known():
    theirs = argparse.ArgumentParser(add_help=False)
    RouterArgs.add_cli_args(theirs)
    flags = set(re.findall(r"\[(--[a-z0-9-]+)", theirs.format_usage()))
    assert len(flags) > 80
    assert {
        flag for flag in flags - spellings(RouterSettings).keys() if not rule_for(flag, ROUTER_FLAGS)
    } == set()


@pytest.mark.parametrize(("kind", "table"), [(WorkerSettings, WORKER_FLAGS), (RouterSettings, ROUTER_FLAGS)])
def test_the_tables_hide_none_of_our_flags_and_rename_to_real_ones(kind, table):
    ours = spellings(kind)
    assert not ours.keys() & table.keys()
    assert {rule.to for rule in table.values() if isinstance(rule, Renamed)} <= ours.keys()


@pytest.mark.parametrize(
    ("variables", "line", "setting", "value"),
    [
        ({f"{HAND_OFF}BOOTSTRAP_TIMEOUT": "600"}, "prefill", "disaggregation_timeout", 600),
        ({f"{HAND_OFF}BOOTSTRAP_TIMEOUT": "600"}, "decode", "disaggregation_timeout", 10),
        ({f"{HAND_OFF}WAITING_TIMEOUT": "1"}, "decode", "disaggregation_timeout", 2),
        (
            {f"{HAND_OFF}WAITING_TIMEOUT": "60"},
            "decode --disaggregation-timeout 7",
            "disaggregation_timeout",
            7,
        ),
        (
            {f"{HAND_OFF}WAITING_TIMEOUT": "60", f"{HAND_OFF}HEARTBEAT_MAX_FAILURE": "3"},
            "decode",
            "disaggregation_timeout",
            15,
        ),
        ({"SGLANG_REQ_RUNNING_TIMEOUT": "-1"}, "serve", "request_timeout_secs", None),
        ({"SGLANG_REQ_WAITING_TIMEOUT": "2.5"}, "serve", "first_token_timeout_secs", 2.5),
        ({"SGLANG_TIMEOUT_KEEP_ALIVE": "5"}, "serve", "keep_alive_timeout", 5),
        (
            {"SGLANG_HOST_IP": "10.0.0.1", "HOST_IP": "10.0.0.2"},
            "decode --host ::",
            "advertise_host",
            "10.0.0.1",
        ),
        ({"HOST_IP": "10.0.0.2"}, "decode", "advertise_host", None),
        ({"HOST_IP": "10.0.0.2"}, "up --host 0.0.0.0", "advertise_host", None),
        ({"TWOSTROKE_API_KEY": "hunter2"}, "up", "api_key", "hunter2"),
        ({"TWOSTROKE_API_KEY": ""}, "up", "api_key", None),
        ({"TWOSTROKE_ADMIN_API_KEY": "a"}, "serve --admin-api-key hunter2", "admin_api_key", "hunter2"),
    ],
)
def test_environment_variables_apply_unless_a_flag_overrides_them(
    variables, line, setting, value, monkeypatch
):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    settings = settings_of(f"{line} --model m")
    assert getattr(settings, setting) == value
    assert "hunter2" not in repr(settings)


def test_a_non_numeric_variable_is_named_in_the_error(monkeypatch, capsys):
    monkeypatch.setenv(f"{HAND_OFF}WAITING_TIMEOUT", "soon")
    assert "WAITING_TIMEOUT must be a number, not 'soon'" in refusal_of("decode --model m", capsys)
