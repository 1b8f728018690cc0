"""A command line that was written for `vllm serve` is answered with the flags to use."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import processes
from twostroke.common.config.server import WorkerSettings
from twostroke.deploy.cli.flags import spellings
from twostroke.deploy.cli.main import parse
from twostroke.deploy.cli.rules import Converted, Renamed, rule_for
from twostroke.deploy.cli.vllm_flags import ALIASES, SHARED_FLAGS, VLLM_FLAGS


@pytest.fixture
def advice(capsys):
    def advice_for(line):
        with pytest.raises(SystemExit) as stopped:
            parse(shlex.split(line))
        assert stopped.value.code == 2
        return capsys.readouterr().err

    return advice_for


def corrected_command(message):
    return message.partition(", the command is:\n")[2].strip()


def transfer_config(connector, role):
    return f"--kv-transfer-config '{json.dumps({'kv_connector': connector, 'kv_role': role})}'"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 8192 --enforce-eager", "--context-length 8192 --disable-cuda-graph"),
        (
            "--max_model_len=32K --max-num-batched-tokens 1.5k",
            "--context-length 32768 --chunked-prefill-size 1500",
        ),
        ("--max-model-len 1M", "--context-length 1048576"),
        ("--max-model-len -1 --enable-auto-tool-choice --enable-prefix-caching --seed 1", ""),
        ("--tensor_parallel_size 4 -ep -q fp8", "--tp-size 4 --ep-size 4 --quantization fp8"),
        (
            "-ep -dp 2 --all2all-backend deepep_low_latency --enable-dbo --dbo-decode-token-threshold 64",
            "--ep-size 2 --tp-size 2 --enable-dp-attention --dp-size 2 --moe-a2a-backend torch "
            "--enable-two-batch-overlap --tbo-decode-token-threshold 64",
        ),
        (
            "--trust-remote-code -O3 -cc.mode=3 --max-num-seqs 8 --mem-frac 0.5",
            "--max-running-requests 8 --mem-fraction-static 0.5",
        ),
        ("--no-enable-prefix-caching", "--disable-radix-cache"),
        ("--disable-prefix-caching", "--disable-radix-cache"),
        ("--no-disable-prefix-caching --no-enforce-eager --disable-log-requests --no-enable-lora", ""),
        ("--enable-sliding-window --no-trust-remote-code --runner generate", ""),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 4096", "--chunked-prefill-size -1"),
        ("--block-size 32 --num-gpu-blocks-override 10", "--page-size 32 --max-total-tokens 320"),
        ("--kv-offloading-size 8 -tp 2", "--enable-hierarchical-cache --hicache-size 4.295 --tp-size 2"),
        ("--generation-config vllm --dtype half", "--sampling-defaults openai --dtype half"),
        ("--served-model-name a b", "--served-model-name a"),
        ("--max-num-seqs 2 --lora-modules a=x b=y", "--max-running-requests 2 --lora-paths a=x b=y"),
        (
            "-tp 2 -n 2 -r 1 --headless --master-addr fd00::1 --master-port 7000",
            "--tp-size 2 --nnodes 2 --node-rank 1 --dist-init-addr '[fd00::1]:7000'",
        ),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
            "--speculative-algorithm NGRAM --speculative-num-steps 3",
        ),
        (
            """--spec-tokens 5 -sc '{"method": "ngram", "prompt_lookup_max": 4}'""",
            "--speculative-algorithm NGRAM --speculative-num-steps 5",
        ),
        (
            """-sc '{"method": "mtp", "num_speculative_tokens": 3}'""",
            "--speculative-algorithm NEXTN --speculative-num-steps 3",
        ),
        ("--spec-method qwen3_next_mtp", "--speculative-algorithm NEXTN"),
        (
            "--spec-method eagle3 --spec-model h",
            "--speculative-algorithm EAGLE3 --speculative-draft-model-path h",
        ),
        (
            "--spec-model a/b-EAGLE3",
            "--speculative-algorithm EAGLE3 --speculative-draft-model-path a/b-EAGLE3",
        ),
        (
            "-sc.model d --spec-tokens 2",
            "--speculative-algorithm STANDALONE --speculative-draft-model-path d --speculative-num-steps 2",
        ),
        (
            transfer_config("NixlConnector", "kv_producer"),
            "--disaggregation-transfer-backend nixl --disaggregation-mode prefill",
        ),
        (
            "--kv-transfer-config.kv_role kv_consumer --kv_transfer_config.kv_connector=MooncakeConnector",
            "--disaggregation-transfer-backend mooncake --disaggregation-mode decode",
        ),
        ("-tp 2 -dp 4 -ep", "--dp-size 4 --ep-size 8 --tp-size 8 --enable-dp-attention"),
        ("-ep -dp 4 -tp 2", "--ep-size 8 --tp-size 8 --enable-dp-attention --dp-size 4"),
    ],
)
def test_the_error_ends_with_a_corrected_command_that_parses(theirs, ours, advice):
    message = advice(f"serve m {theirs}")
    expected = " ".join(f"twostroke serve --model-path m {ours} --port 8000".split())
    assert corrected_command(message) == expected
    assert "without" not in message and "One more change" not in message
    assert parse(shlex.split(expected)[1:])[0] == "serve"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--hf-overrides.rope_theta 1", "loaded unchanged"),
        ("--scheduling-policy priority", "higher values go first"),
        ("--ssl-ca-certs ca.pem", "not verified"),
        ("--lora-target-modules o_proj", "applies whole"),
        ("--speculative-config.method medusa", "the only methods are"),
        ("--speculative-config [1]", "must be a JSON object"),
        (f"--speculative-config {'[' * 5000}", "must be a JSON object"),
        ("--num-gpu-blocks-override many", "must be a positive integer"),
        ("--kv-offloading-size 1 -tp 0", "must be numbers"),
        ("--generation-config /folder", "the model's own folder"),
        ("-q gguf", "--quantization takes fp8"),
        ("--no-enable-auto-tool-choice", "parsed by default"),
        (transfer_config("LMCacheConnectorV1", "kv_both"), "--enable-hierarchical-cache"),
        ("--max-modle-len 9", "not a flag of vLLM or of Twostroke"),
    ],
    ids=lambda text: text[:40],
)
def test_a_flag_without_an_equivalent_is_named_and_left_out(flags, reason, advice):
    message = advice(f"decode --model m --block-size 8 {flags}")
    flag = re.split("[ .]", flags)[0]
    assert re.search(f"^  {flag} .*{re.escape(reason)}", message, re.MULTILINE)
    assert f"but without {flag}, the command is" in message
    assert corrected_command(message).startswith("twostroke decode --model-path m --page-size 8")
    assert flag not in corrected_command(message).split()


def test_a_corrected_command_that_would_still_fail_says_why(advice):
    assert "One more change is needed: --page-size must be a power of two" in advice("up m --block-size 24")


@pytest.mark.parametrize(
    "flags",
    [
        "--api-key hunter2",
        "--api-key a hunter2",
        "--api_key=hunter2",
        "--api-k hunter2",
        "--api-key -hunter2",
        "--admin-api-key a hunter2",
        "--hf-token hunter2",
        "--apikey hunter2",
        "--otlp-traces-endpoint https://user:hunter2@collector",
        "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.extra.password hunter2",
        "--model-loader-extra-config.secret hunter2",
    ],
)
def test_the_advice_repeats_no_secret(flags, advice):
    message = advice(f"serve m --max-model-len 9 {flags}")
    assert "--context-length 9" in message and "hunter2" not in message


def test_a_shell_reads_the_corrected_command_as_the_same_values_and_takes_the_key_from_its_variable():
    name = 'it\'s a `name` $HOME; "quoted"'
    result = processes.run(
        "serve", "my model", "--served-model-name", name, "--api-key", "hunter2", "--block-size", "8"
    )
    assert result.returncode == 2
    script = f"twostroke() {{ printf '%s\\n' \"$@\"; }}; {corrected_command(result.stderr)}"
    shell = subprocess.run(
        ["/bin/sh", "-c", script], env={"TWOSTROKE_API_KEY": "k"}, capture_output=True, text=True, check=True
    )
    _, settings = parse(shell.stdout.splitlines())
    assert (settings.engine.model_path, settings.served_model_name, settings.api_key) == (
        "my model",
        name,
        "k",
    )


def test_a_mistake_in_a_command_without_vllms_flags_gets_no_advice(advice):
    assert "vLLM" not in advice("serve m --trust-remote-code --revision v2 --dp-size 2 --api-key k")
    assert "vLLM" not in advice("router --max-model-len 9")


def test_help_does_not_import_the_table():
    result = processes.run("serve", "--help", command=(sys.executable, "-X", "importtime", "-m", "twostroke"))
    assert "sglang_flags" in result.stderr and "vllm_" not in result.stderr


def test_the_tables_lead_to_real_flags():
    ours = spellings(WorkerSettings)
    targets = {rule.to for rule in VLLM_FLAGS.values() if isinstance(rule, Renamed | Converted)}
    assert not ours.keys() & (VLLM_FLAGS.keys() | ALIASES.keys())
    assert targets | SHARED_FLAGS.keys() <= set(ours.values())
    for flag in (name.partition(".")[0] for name in ALIASES.values()):
        assert flag in ours or rule_for(flag, VLLM_FLAGS)


def test_the_manual_shows_the_real_advice(advice):
    page = (Path(__file__).parents[3] / "docs" / "deploy" / "from-vllm.md").read_text()
    ((line, shown),) = re.findall(r"^\$ twostroke (.*?)\n(.*?)```", page, re.MULTILINE | re.DOTALL)
    assert advice(line) == shown
