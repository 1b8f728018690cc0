"""Embedding checkpoints as they are published: base models, often without an LM head."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts, reference_model, reference_tokens, write_tokenizer
from support.servers import processes
from support.servers.clusters import CPU
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.request import Request


@pytest.fixture
def base_model(tiny_model, tmp_path):
    """Saves a tiny model as sentence-transformers does. Keywords change its config.json."""

    def write(family, **changes):
        folder = tmp_path / family
        reference_model(tiny_model(family)).model.save_pretrained(folder, max_shard_size="150KB")
        write_tokenizer(folder)
        modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        files = {
            "config.json": json.loads((folder / "config.json").read_text()) | changes,
            "modules.json": [
                {"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules.items()
            ],
            "1_Pooling/config.json": {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        return folder

    return write


def reference_state(folder, prompt):
    with torch.no_grad():
        model = AutoModel.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([prompt])).last_hidden_state[0, -1]


def hidden_state(engine, prompt):
    engine.scheduler.add(Request("r", list(prompt), Sampling(1), embed=True))
    while not engine.scheduler.idle:
        assert engine.advance()
    return torch.tensor(engine.scheduler.outbox.pop()[1].embedding)


@pytest.mark.parametrize(
    ("family", "changes", "has_lm_head"),
    [
        ("qwen3", {}, True),
        ("qwen3", {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False}, False),
        ("mistral", {}, False),
        ("qwen2", {"is_causal": True}, False),
        ("gemma3_text", {}, False),
        ("mixtral", {}, False),
    ],
)
def test_a_base_model_gives_transformers_hidden_state(base_model, family, changes, has_lm_head):
    folder, (prompt,) = base_model(family, **changes), random_prompts(40)
    (folder / "modules.json").unlink()  # the tensors' names alone must show what the checkpoint is
    engine = LocalEngine(folder)
    assert engine.scheduler.config.has_lm_head == has_lm_head
    torch.testing.assert_close(
        hidden_state(engine, prompt), reference_state(folder, prompt), atol=1e-4, rtol=0
    )


def test_a_base_model_with_a_tied_head_generates(base_model, tiny_model):
    (prompt,) = random_prompts(20)
    expected = reference_tokens(tiny_model("qwen3"), prompt, 5)
    assert LocalEngine(base_model("qwen3")).generate([prompt], 5) == [expected]


def test_only_an_embedding_checkpoint_may_lack_its_head(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"no tensor 'lm_head\.weight'"):
        LocalEngine(folder)
    (folder / "modules.json").write_text("[]")
    assert not LocalEngine(folder).scheduler.config.has_lm_head


def test_a_downloaded_embedding_model_keeps_a_head_that_it_stores(tiny_model, tmp_path, hub):
    folder, (prompt,) = shutil.copytree(tiny_model("qwen2"), tmp_path / "model"), random_prompts(20)
    (folder / "modules.json").write_text("[]")
    engine = LocalEngine(hub.publish(folder))
    assert engine.scheduler.config.has_lm_head
    assert engine.generate([prompt], 5) == [reference_tokens(tiny_model("qwen2"), prompt, 5)]


def test_a_bidirectional_model_and_a_headless_draft_model_are_refused(base_model, tiny_model):
    with pytest.raises(SetupError, match="is_causal=False is not supported"):
        LocalEngine(base_model("qwen2", is_causal=False))
    draft = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(base_model("mistral")),
    }
    with pytest.raises(SetupError, match=r"draft model .* has no LM head"):
        LocalEngine(tiny_model("mistral"), **draft)


@pytest.mark.slow
def test_a_worker_serves_a_published_embedding_model_and_refuses_to_generate(base_model, hub):
    folder = base_model("mistral", is_matryoshka=True, matryoshka_dimensions=[16, 32])
    texts = ["a query", "a document that is rather longer than the query"]
    states = [reference_state(folder, ids) for ids in AutoTokenizer.from_pretrained(folder)(texts).input_ids]
    with processes.start("serve", "--model", hub.publish(folder), *CPU, env=hub.env) as worker:
        for dimensions in (None, 16, 64):
            status, reply = worker.post("/v1/embeddings", {"input": texts, "dimensions": dimensions})
            assert status == 200, reply
            vectors = torch.tensor([each["embedding"] for each in reply["data"]])
            expected = torch.nn.functional.normalize(torch.stack(states)[:, :dimensions])
            torch.testing.assert_close(vectors, expected, atol=1e-5, rtol=0)
        status, reply = worker.post("/v1/embeddings", {"input": texts, "dimensions": 24})
        assert (status, reply["error"]["param"]) == (400, "dimensions")
        for route, body in (
            ("/v1/completions", {"prompt": "a", "stream": True}),
            ("/v1/completions", {"prompt": "ab", "max_tokens": 0, "echo": True, "logprobs": 1}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
            ("/generate", {"text": "a"}),
        ):
            status, reply = worker.post(route, body)
            assert status == 400 and "no LM head" in reply["error"]["message"], reply
        assert processes.status_of(f"{worker.url}/health_generate") == 200
