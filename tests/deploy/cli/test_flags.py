"""Flags are parsed into settings, and invalid ones give a one-line error."""

import msgspec
import pytest

from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.router import WorkerUrl
from twostroke.common.config.server import WorkerSettings
from twostroke.common.net.address import Address, PortRange
from twostroke.deploy.cli.main import parse


def settings_of(line):
    return parse(line.split())[1]


def test_flags_that_are_not_given_keep_the_declared_defaults():
    assert settings_of("serve --model m") == WorkerSettings(engine=EngineSettings(model_path="m"))


def test_every_kind_of_value_reaches_its_setting_and_survives_the_pipe_to_a_child():
    settings = settings_of(
        "serve --model-path m --port 9000-9003 --dtype float32 --chunked-prefill-size -1 "
        "--mem-fraction-static 0.25 --disable-radix-cache --disaggregation-mode prefill "
        "--disaggregation-bootstrap-port 7000 --disaggregation-transfer-backend tcp"
    )
    assert settings == WorkerSettings(
        port=PortRange(9000, 9003),
        disaggregation_mode="prefill",
        disaggregation_bootstrap_port=PortRange(7000, 7000),
        disaggregation_transfer_backend="tcp",
        engine=EngineSettings(
            model_path="m",
            dtype="float32",
            chunked_prefill_size=-1,
            mem_fraction_static=0.25,
            disable_radix_cache=True,
        ),
    )
    assert msgspec.json.decode(msgspec.json.encode(settings), type=WorkerSettings) == settings


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_command_fixes_the_mode(role):
    assert settings_of(f"{role} --model m").disaggregation_mode == role
    assert settings_of(f"{role} --model m --disaggregation-mode {role}").disaggregation_mode == role


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_host_may_have_brackets(host):
    settings = settings_of(f"serve --model m --host {host} --advertise-host {host}")
    assert (settings.host, settings.advertise_host) == ("::1", "::1")


@pytest.mark.parametrize(("text", "host"), [("node-0:5000", "node-0"), ("[fd00::1]:5000", "fd00::1")])
def test_dist_init_addr_takes_a_name_or_an_ip_address(text, host):
    settings = settings_of(f"serve --model m --tp 4 --nnodes 2 --node-rank 1 --dist-init-addr {text}")
    assert (settings.engine.tp_size, settings.engine.dist_init_addr) == (4, Address(host, 5000))
    assert msgspec.json.decode(msgspec.json.encode(settings), type=WorkerSettings) == settings


def test_repeated_allowed_peers_accumulate():
    settings = settings_of(
        "decode --model m --allowed-peers 10.0.0.0/8,::1 fd00::/8 --allowed-peers 127.0.0.1"
    )
    assert settings.allowed_peers.networks == ("10.0.0.0/8", "::1/128", "fd00::/8", "127.0.0.1/32")
    assert msgspec.json.decode(msgspec.json.encode(settings), type=WorkerSettings) == settings


def test_a_routers_prefill_and_decode_flags_can_be_repeated():
    settings = settings_of(
        "router --prefill http://a:1 9000 --decode http://d:4 --prefill http://[::1]:2 none "
        "--prefill http://c:3 --decode http://[::1]:5"
    )
    assert settings.prefill == (
        WorkerUrl(url="http://a:1", bootstrap_port=9000),
        WorkerUrl(url="http://[::1]:2"),
        WorkerUrl(url="http://c:3"),
    )
    assert settings.decode == (WorkerUrl(url="http://d:4"), WorkerUrl(url="http://[::1]:5"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve", "--model-path"),
        ("launch", "invalid choice"),
        ("serve --model m --pp 3 --nnodes 2", "times --pp-size 3 must be a multiple of --nnodes 2"),
        ("serve --model m --pp 9 --tp 8", "is 72 ranks"),
        ("serve --model m --pp 2 --enable-pdmux", "--pp-size 2"),
        ("serve --model m --tp 65", "at most 64"),
        ("serve --model m --tp 3 --nnodes 2 --dist-init-addr a:1", "multiple of --nnodes 2"),
        ("serve --model m --node-rank 1", "less than --nnodes 1"),
        ("serve --model m --tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("serve --model m --dist-init-addr a", "must end in a port"),
        ("serve --model m --dist-init-addr [::1]:0", "must end in a port"),
        ("serve --model m --dist-init-addr ::1:5000", "in brackets"),
        ("serve --model m --dist-init-addr [a]:5000", "in brackets"),
        ("serve --model m --dist-init-addr http://a:5000", "must start with a name"),
        ("decode --model m --allowed-peers 10.0.0.1/8", "neither an IP address nor a network"),
        ("decode --model m --allowed-peers 10.0.0.0/8,node-1", "'node-1' is neither"),
        ("decode --model m --allowed-peers 224.0.0.1", "can never be a peer"),
        ("serve --model m --port 70000", "'70000' is neither a port"),
        ("serve --model m --page-size 24", "power of two, not 24"),
        ("serve --model m --page-size many", "'many'"),
        ("serve --model m --mem-fraction-static 1.5", "at most 1, not 1.5"),
        ("serve --model m --watchdog-timeout inf", "finite"),
        ("serve --model m --dtype int3", "'int3'"),
        ("serve --model m --host []", "empty"),
        ("prefill --model m --disaggregation-mode decode", "contradicts"),
        ("decode --model m --disaggregation-mode null", "contradicts"),
        ("router --prefill http://a:1 7 http://b:2", "repeat the flag"),
        ("router --prefill http://a:1 0", "from 1 to 65535"),
        ("router --decode http://a:1 9000", "9000"),
        ("up --model m --decode 0", "at least 1"),
        ("up --model m --disaggregation-mode prefill", "contradicts"),
        ("up --model m --advertise-host a", "contradicts"),
        ("up --model m --token-port 7000", "too few ports for 2 engine"),
        ("up --model m --prefill 3 --disaggregation-bootstrap-port 7000-7001", "too few ports for 3 engine"),
        ("up --model m --decode 2 --disaggregation-transfer-port 7000", "too few ports for 2 engine"),
        ("up --model m --decode 2 --tp 2 --disaggregation-transfer-port 70-72", "such as 70-73"),
        ("up --model m --dp-size 2 --token-port 70", "such as 70-73"),
        ("up --model m --tp 2 --nnodes 2", "--nnodes 2 needs --ray"),
        ("up --model m --ray auto --tp 2 --nnodes 2 --dist-init-addr a:1", "a:1 contradicts"),
        ("up --model m --ray ray://head:10001", "takes `auto` or the head's HOST:PORT"),
        ("up --model m --ray local", "takes `auto` or the head's HOST:PORT"),
        ("up --model m --max-decode 3", "--max-decode needs --ray"),
        ("up --model m --ray auto --decode 4 --max-decode 3", "--decode 4 is above `up`'s --max-decode 3"),
        ("up --model m --ray auto --min-prefill 2", "--prefill 1 is below `up`'s --min-prefill 2"),
        ("up --model m --ray auto --base-gpu-id 1", "Ray chooses the GPUs"),
        ("up --model m --ray auto --disaggregation-transfer-backend cuda-ipc", "only its own GPUs"),
        ("up --model m --ray auto --tp 2 --disaggregation-control-port 70", "too few ports"),
        ("up --model m --ray auto --gap-limit-ms 9", "--gap-limit-ms needs --profile"),
        ("scale --decode 0", "at least 1"),
        ("serve --model m --data-parallel-size 2 --token-port 7000", "give a range such as 7000-7001"),
        ("prefill --model m --dp-size 3 --disaggregation-bootstrap-port 8998", "such as 8998-9000"),
        ("decode --model m --dp-size 2 --disaggregation-transfer-port 7000", "such as 7000-7001"),
        ("serve --model m --dp-size 2 --tp 2 --nnodes 2 --dist-init-addr a:1", "replicas on one host"),
        ("bench --rate 1 --concurrency 2", "not both"),
        ("bench --endpoint chat --prompt-format ids", "no token ids"),
        ("bench --input-len 9-3", "'9-3'"),
        ("bench --url localhost:80", "--url needs"),
    ],
)
def test_a_usage_error_is_one_line_that_names_its_cause(line, cause, capsys):
    with pytest.raises(SystemExit) as stopped:
        parse(line.split())
    (message,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert cause in message
