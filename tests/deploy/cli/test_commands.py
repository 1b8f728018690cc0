"""Commands that end by themselves: help, and refusals to start."""

import re
import socket
import sys

import pytest

import twostroke
from support.servers import processes
from twostroke.common.config.base import flag_of
from twostroke.deploy.cli.flags import spellings
from twostroke.deploy.cli.main import COMMANDS, parse

TRACING_IMPORTS = (sys.executable, "-X", "importtime", "-m", "twostroke")
WORKER_URLS = ("--prefill", "http://127.0.0.1:1", "--decode", "http://127.0.0.1:2")  # never dialled


def refusal(*args, env=None):
    result = processes.run(*args, env=env)
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith(f"twostroke {args[0]}: error: ")
    return result.stderr


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_imports_nothing_heavy(command):
    result = processes.run(*command, "--help", command=TRACING_IMPORTS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert result.stdout.startswith(" ".join(["usage: twostroke", *command]))
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "fastapi", "aiohttp", "numpy"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_a_valid_example_and_the_common_flags_and_lists_each_flag_once(name, capsys):
    with pytest.raises(SystemExit):
        parse([name, "--help"])
    opening, *sections = re.split(r"^(\S.*):\n", capsys.readouterr().out, flags=re.MULTILINE)
    headings, (example, *groups) = sections[::2], sections[1::2]
    flags = [re.findall(r"^  (--[\w-]+)", group, re.MULTILINE) for group in groups]
    command = COMMANDS[name]

    assert command.summary in opening and headings[:2] == ["Example", "Common flags"]
    assert parse(example.split()[1:])[0] == name
    assert min(5, sum(map(len, flags))) <= len(flags[0]) <= 10
    expected = set(spellings(command.settings).values()) - {"--help", *map(flag_of, command.fixed)}
    assert sorted(flag for group in flags for flag in group) == sorted(expected)


def test_version():
    assert processes.run("--version").stdout == f"twostroke {twostroke.__version__}\n"


@pytest.mark.parametrize("command", ["up", "serve", "router"])
def test_a_taken_port_is_found_before_the_model_is_looked_for(command, tmp_path):
    flags = WORKER_URLS if command == "router" else ("--model", tmp_path / "absent")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in refusal(command, *flags, "--port", port)


@pytest.mark.parametrize(("role", "kind"), [("prefill", "control"), ("decode", "transfer")])
def test_a_taken_side_port_stops_a_worker_before_it_is_ready(tiny_model, role, kind):
    flag = f"--disaggregation-{kind}-port"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = processes.run(
            role,
            "--model",
            tiny_model("llama"),
            "--device",
            "cpu",
            "--max-total-tokens",
            64,
            "--port",
            0,
            flag,
            port,
        )
    assert result.returncode == 1
    assert f"port {port} on 127.0.0.1 is already in use; choose another with {flag}" in result.stderr
    assert "ready at" not in result.stderr


@pytest.mark.parametrize(("command", "host"), [("up", "0.0.0.0"), ("decode", "[::]"), ("router", "::")])
def test_listening_beyond_loopback_needs_a_cluster_key_or_an_opt_out(command, host, tmp_path):
    flags = WORKER_URLS if command == "router" else ("--model", tmp_path / "absent")
    message = refusal(command, *flags, "--host", host, "--port", 0)
    assert "TWOSTROKE_CLUSTER_KEY" in message and "--allow-unauthenticated" in message


def test_a_short_cluster_key_is_refused_and_not_repeated():
    message = refusal("router", *WORKER_URLS, "--port", 0, env={"TWOSTROKE_CLUSTER_KEY": "hunter2"})
    assert "at least 16 characters" in message and "hunter2" not in message


def test_a_missing_model_folder_stops_a_cluster(tmp_path):
    assert str(tmp_path / "absent") in refusal("up", "--model", tmp_path / "absent", "--port", 0)


def test_an_engines_setup_error_stops_a_cluster(tiny_model):
    assert "99999" in refusal("up", "--model", tiny_model("mistral"), "--context-length", 99999, "--port", 0)


def test_a_missing_hub_model_stops_a_worker():
    assert "nobody/nothing" in refusal(
        "serve", "--model", "nobody/nothing", "--port", 0, env={"HF_HUB_OFFLINE": "1"}
    )


def test_a_missing_tokenizer_stops_a_worker(tiny_model, tmp_path):
    flags = ("--model", tiny_model("llama"), "--tokenizer-path", tmp_path / "absent", "--port", 0)
    assert "--tokenizer-path" in refusal("prefill", *flags)


def test_a_router_refuses_a_worker_url_that_is_not_http():
    assert "'ftp://x'" in refusal("router", "--prefill", "ftp://x", *WORKER_URLS[2:], "--port", 0)
