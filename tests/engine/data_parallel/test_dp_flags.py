"""The flags of DP attention have SGLang's meaning, and what it does not cover is refused by name."""

from dataclasses import replace

import msgspec
import pytest
import torch

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.errors import SetupError
from twostroke.deploy.cli.main import parse
from twostroke.engine.loader.rank_config import build_rank_config


@pytest.mark.parametrize("command", ["serve", "up"])
@pytest.mark.parametrize(
    "flags", ["--attn-dp-size 4", "--dp-size 4 --enable-dp-attention --enable-dp-lm-head"]
)
def test_both_spellings_divide_the_tp_ranks(command, flags):
    settings = parse(f"{command} --model m --tp-size 8 {flags}".split())[1]
    engine = settings.engine
    assert (engine.ranks, engine.attn_tp_size, settings.dp_size, settings.num_schedulers) == (8, 2, 1, 4)
    assert msgspec.json.decode(msgspec.json.encode(settings), type=type(settings)) == replace(settings)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--dp-size 4 --enable-dp-attention", "--tp-size must be a multiple of 4"),
        ("--attn-dp-size 2 --dp-size 2", "--dp-size 2 cannot go with --attn-dp-size 2"),
        ("--attn-dp-size 2 --pp-size 2", "--pp-size is not implemented"),
        ("--attn-dp-size 2 --enable-deterministic-inference", "-inference is not implemented"),
        ("--attn-dp-size 2 --debug-tensor-dump-output-folder f", "-folder is not implemented"),
        ("--attn-dp-size 2 --tbo-decode-token-threshold 4", "needs --enable-two-batch-overlap"),
        ("--attn-dp-size 2 --tbo-prefill-token-threshold 4", "needs --enable-two-batch-overlap"),
        ("--attn-dp-size 2 --token-port 7000", "too few ports for 2"),
    ],
)
def test_a_combination_that_does_not_work_is_refused(flags, reason, capsys):
    with pytest.raises(SystemExit):
        parse(f"serve --model m --tp-size 2 {flags}".split())
    assert reason in capsys.readouterr().err


def test_a_model_without_experts_is_refused(tiny_model, tmp_path):
    settings = EngineSettings(model_path=tiny_model("qwen3"), tp_size=2, attn_dp_size=2)
    with pytest.raises(SetupError, match="has none; for replicas, use --dp-size"):
        build_rank_config(settings, Ranks(), torch.device("cpu"), tmp_path)
