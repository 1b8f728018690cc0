"""Compares the GPU's bf16 logits with transformers, at the shapes of Qwen3-0.6B, gpt-oss and Gemma 4."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.harness.real_engine import LocalEngine
from twostroke.benchmarks.shapes import SHAPES
from twostroke.benchmarks.speed.models import CONFIGS
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.kernels.launch import pdl_options
from twostroke.engine.models.source import read_model
from twostroke.engine.scheduler.output import PageUpdate, SchedulerOutput, TokenSpan

pytestmark = pytest.mark.gpu
# A long first chunk, a chunk after it, graphs with prompt tokens, mixed steps and decode steps.
STEPS = [(2100, 7), (300, 1200), (100, 1), (1, 40), (1, 75), (1, 1), (1, 1), (1, 0)]


class Reference:
    def __init__(self, folder, change_weights=lambda model: None):
        torch.manual_seed(0)
        self.folder, config = folder, AutoConfig.from_pretrained(folder)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, experts_implementation="eager"
            )
        change_weights(model)
        self.groups = len(read_model(folder).config.pattern)
        model.save_pretrained(folder)
        self.tokens = torch.randint(config.vocab_size, (2, 2600), device="cuda")
        with torch.inference_mode():
            self.rounded = model(self.tokens).logits
            self.exact = model.float()(self.tokens).logits

    def start(self, **settings):
        return LocalEngine(self.folder, device="cuda", **{"max_total_tokens": 8192} | settings)

    def assert_within_twice_the_error(self, decode_executor, prefill_executor):
        pages, done = torch.randperm(400 * self.groups).view(2, -1, 200).tolist(), [0, 0]
        updates = [PageUpdate(row, 0, own, group) for row in range(2) for group, own in enumerate(pages[row])]
        for counts in STEPS:
            spans = [
                TokenSpan(
                    row, done[row], self.tokens[row, done[row] : done[row] + count].tolist(), Sampling(1)
                )
                for row, count in enumerate(counts)
                if count
            ]
            executor = prefill_executor if max(counts) > 1 else decode_executor
            executor.forward(plan := SchedulerOutput(spans, updates), track_completion=False)
            executor.sample(plan, [])
            while (outcome := executor.result()) is None:
                pass
            for span, ours, token in zip(spans, executor._runner.logits, outcome.tokens, strict=True):
                done[span.row] += len(span.tokens)
                at = span.row, done[span.row] - 1
                assert (ours - self.exact[at]).norm() <= 2 * (self.rounded[at] - self.exact[at]).norm(), at
                assert ours[token] == ours.max()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(SHAPES["0.6B"].write(tmp_path_factory.mktemp("model")))


def test_logits_are_within_twice_the_error_of_transformers_in_bf16(reference):
    executor = reference.start().engine.executor
    reference.assert_within_twice_the_error(executor, executor)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "Gemma-4-26B-A4B"])
def test_two_layers_of_an_moe_model_are_within_twice_the_error_of_transformers(tmp_path, name):
    """Each token uses all four experts, so rounding cannot change which ones it picks."""

    def change_weights(model):
        for key, parameter in model.named_parameters():
            if key.endswith(("bias", "sinks")):
                parameter.data.normal_(0.0, 0.1 if key.endswith("bias") else 4.0)
            elif "q_norm" in key:  # or Gemma's scores would be so large that rounding picks the key
                parameter.data.fill_(len(parameter) ** -0.5)

    experts = {key: 4 for key in CONFIGS[name] if "experts" in key}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    small = {"vocab_size": 4096, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | experts | layers | small))
    reference = Reference(tmp_path, change_weights)
    executor = reference.start(max_running_requests=8, chunked_prefill_size=2560).engine.executor
    reference.assert_within_twice_the_error(executor, executor)


@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["Qwen3.5-27B"],
        CONFIGS["Qwen3.5-35B-A3B"] | {"num_experts": 4, "num_experts_per_tok": 4},
        {"model_type": "kimi_linear", "num_local_experts": 4, "num_experts_per_tok": 4, "pad_token_id": None},
    ],
    ids=["Qwen3.5-27B", "Qwen3.5-35B-A3B", "Kimi-Linear-48B-A3B"],
)
def test_three_layers_of_a_hybrid_are_within_twice_the_error_of_transformers(tmp_path, config):
    def change_weights(model):
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # so that some heads remember the earlier steps
                parameter.data.copy_(torch.linspace(-6, 1, parameter.numel()).view_as(parameter))

    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    small = {"vocab_size": 4096, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config | layers | small))
    reference = Reference(tmp_path, change_weights)
    engine = reference.start(
        max_running_requests=8, chunked_prefill_size=2560, max_total_tokens=32_768
    ).engine
    reference.assert_within_twice_the_error(engine.executor, engine.executor)


def test_logits_are_as_accurate_on_the_transformers_back_end(reference):
    engine = reference.start(model_impl="transformers", max_running_requests=8)
    assert engine.loaded.runner.graph_shapes
    assert set(engine.loaded.runner._model.fused_modules) == {"Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm"}
    reference.assert_within_twice_the_error(engine.engine.executor, engine.engine.executor)


def test_logits_are_as_accurate_on_every_sm_partition(reference):
    splits = reference.start(enable_pdmux=True, max_running_requests=8).loaded.sm_partitions
    assert len(splits) > 1
    for split in splits:
        reference.assert_within_twice_the_error(split.decode, split.prefill)


def test_logits_are_as_accurate_without_the_hopper_kernels(reference, monkeypatch):
    monkeypatch.setattr("twostroke.engine.kernels.triton_backend.has_tuned_kernels", lambda *_: False)
    monkeypatch.setitem(launch_arguments := pdl_options(torch.device("cuda", 0)), "PDL", False)
    monkeypatch.delitem(launch_arguments, "launch_pdl", raising=False)
    engine = reference.start()
    assert not engine.loaded.runner._kernels._tuned
    reference.assert_within_twice_the_error(engine.engine.executor, engine.engine.executor)
