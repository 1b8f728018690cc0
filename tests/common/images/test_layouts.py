"""From an image's size, a layout works out the text that transformers' processor gives for the image."""

import random

import pytest
from PIL import Image

from twostroke.common.errors import SetupError
from twostroke.common.images import layouts
from twostroke.common.images.decoding import ImageError, Size
from twostroke.common.images.layouts import image_layout
from twostroke.common.images.spec import build_processor, run_processor
from twostroke.common.protocol.images import ImageSpec

GEMMA = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")}
QWEN_PIXELS = {"patch_size": 4, "min_pixels": 256, "max_pixels": 9216}
TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}}
SPECS = {
    "qwen": ImageSpec(0, "Qwen3VLProcessor", {}, "Qwen2VLImageProcessorPil", QWEN_PIXELS),
    "gemma3": ImageSpec(
        0, "Gemma3Processor", {}, "Gemma3ImageProcessorPil", {"size": {"height": 8, "width": 8}}, GEMMA
    ),
    "gemma4": ImageSpec(0, "Gemma4Processor", {}, "Gemma4ImageProcessorPil", {"patch_size": 1}, GEMMA),
    "smolvlm": ImageSpec(0, "Idefics3Processor", {"image_seq_len": 4}, "Idefics3ImageProcessorPil", TILES),
    "llava": ImageSpec(0, "LlavaProcessor", {"patch_size": 14}, "CLIPImageProcessorPil", {}),
}


@pytest.mark.parametrize(
    ("family", "requested", "is_low_detail"),
    [
        *((family, {}, is_low) for family in SPECS for is_low in (False, True) if family != "llava"),
        ("qwen", {"max_pixels": 1000}, False),
        ("qwen", {"size": {"shortest_edge": 4096}}, False),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}, False),
        ("gemma4", {"max_soft_tokens": 140}, False),
        ("smolvlm", {"size": {"longest_edge": 40}}, False),
        ("smolvlm", {"size": {"longest_edge": 16}}, False),
    ],
)
def test_the_text_is_the_processors(family, requested, is_low_detail):
    spec, rng = SPECS[family], random.Random(0)
    layout = image_layout(spec)
    options = layout.options(requested, is_low_detail)
    sizes = [(1, 1), (1, 150), (150, 1), *((rng.randint(4, 200), rng.randint(4, 200)) for _ in range(12))]
    for size in sizes:
        inputs, text = run_processor(spec, Image.new("RGB", size), options)
        expansion = layout.expand(Size(*size), options)
        assert expansion.text == text, size
        if family == "qwen":
            assert list(expansion.grid) == list(inputs["image_grid_thw"][0][1:] // 2)


def test_any_other_processor_is_run_on_a_blank_image():
    layout = image_layout(SPECS["llava"])
    assert layout.expand(Size(30, 20), {}).text == "<image>" * 16 * 16
    with pytest.raises(ImageError, match="aspect ratio"):
        layout.expand(Size(1, 30_000), {})
    with pytest.raises(ImageError, match="`detail`"):
        layout.options({}, is_low_detail=True)


def test_only_large_blank_images_take_turns(monkeypatch):
    monkeypatch.setattr(layouts, "run_processor", lambda *_: ({}, str(layouts._large_blank_lock.locked())))
    layout = layouts.ImageLayout(SPECS["llava"])
    assert [layout.expand(Size(side, side), {}).text for side in (2048, 2049)] == ["False", "True"]


def test_a_size_that_the_processor_refuses_is_an_image_error():
    with pytest.raises(ImageError, match="refuses 1 by 300 pixels"):
        image_layout(SPECS["qwen"]).expand(Size(1, 300), {})


def test_a_spec_can_name_only_a_processor():
    with pytest.raises(SetupError, match="has no 'pipeline'"):
        build_processor(ImageSpec(0, "pipeline", {}, "CLIPImageProcessorPil", {}))
