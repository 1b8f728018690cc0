"""Which files of a draft head are downloaded, and that a head counts when a model is sized."""

import pytest

from twostroke.benchmarks.speed.models import CONFIGS, Model
from twostroke.engine.loader.hub import head_folder


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        (["pytorch_model.bin"], "pytorch_model.bin"),
        (["pytorch_model.bin", "model.safetensors"], "model.safetensors"),
    ],
)
def test_a_heads_weights_are_downloaded_in_one_format(hub, tmp_path, published, expected):
    (source := tmp_path / "head").mkdir()
    for name in ("config.json", "training_state.pt", *published):
        (source / name).write_text("{}")
    folder = head_folder(hub.publish(source), with_weights=True)
    assert {path.name for path in folder.iterdir()} == hub.requested == {"config.json", expected}


@pytest.mark.parametrize(
    ("shape", "head_parameters", "attention_layers"), [("Qwen3-8B", 400e6, 36), ("Qwen3.5-27B", 425e6, 16)]
)
def test_a_head_of_published_size_costs_its_weights_and_one_layer_of_kv(
    publish, configure, tmp_path, shape, head_parameters, attention_layers
):
    name, flags = publish(CONFIGS[shape]), Model(shape).write_draft_head(tmp_path / "head")
    plain, with_head = (configure(name, "cuda", 80, load_format="dummy", **each) for each in ({}, flags))
    assert with_head.weight_bytes - plain.weight_bytes == pytest.approx(2 * head_parameters, rel=0.01)
    assert with_head.layout.page_bytes * attention_layers == plain.layout.page_bytes * (attention_layers + 1)
