"""Writes a tiny random model of each vision-language family, and computes transformers' answers."""

import functools
import hashlib
import inspect
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from twostroke.common.protocol.engine import Sampling, Submit
from twostroke.common.protocol.images import PromptImage

from .chat_tokenizer import write_chat_tokenizer
from .tiny_models import EOS, FAMILIES, VOCAB_SIZE

TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": EOS,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
VIT = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VIT = {"depth": 3, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
QWEN3_VIT = QWEN_VIT | {"out_hidden_size": 64, "num_position_embeddings": 25}
QWEN_TOKENS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "image": "<|image_pad|>"}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 96 * 96}}
TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
TILE_TOKENS = {"fake_image": "<fake_token_around_image>", "global_image": "<global-img>", "image": "<image>"}
SQUARE = {"height": 32, "width": 32}
CLIP_PIXELS = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
CLIP = VIT | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
CLIP_PROCESSOR = {
    "patch_size": 8,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}


class Family(NamedTuple):
    text: dict
    vision: dict
    image_processor: str
    pixels: dict  # the image processor's settings
    tokens: dict  # by their names in the tokenizer; the last is the image token
    in_template: str  # what the chat template writes for an image
    config: dict = {}  # noqa: RUF012
    processor: dict = {}  # noqa: RUF012


def _qwen(text, vision, sections, **rope):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **rope}
    in_template = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(text | {"rope_parameters": rope}, vision, "Qwen2VL", QWEN_PIXELS, QWEN_TOKENS, in_template)


def _tiled(name):
    vision, config = VIT | {"image_size": 32, "patch_size": 4}, {"scale_factor": 2}
    text = {"model_type": "llama"}
    return Family(text, vision, name, TILES, TILE_TOKENS, "<image>", config, {"image_seq_len": 16})


QWEN3_TEXT = {"head_dim": 16, "num_hidden_layers": 4}
DEEPSTACK = QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]}
VISION_FAMILIES = {
    "qwen3_vl": _qwen(QWEN3_TEXT, DEEPSTACK, [4, 2, 2]),
    "qwen3_vl_moe": _qwen(QWEN3_TEXT | FAMILIES["qwen3_moe"], DEEPSTACK, [4, 2, 2]),
    "qwen3_5": _qwen(FAMILIES["qwen3_5_text"], QWEN3_VIT, [3, 3, 2], partial_rotary_factor=0.5),
    "qwen3_5_moe": _qwen(FAMILIES["qwen3_5_moe_text"], QWEN3_VIT, [3, 3, 2], partial_rotary_factor=0.5),
    "qwen2_vl": _qwen(
        {}, {"depth": 2, "embed_dim": 24, "hidden_size": 64, "num_heads": 2, "patch_size": 4}, [2, 3, 3]
    ),
    "qwen2_5_vl": _qwen(
        {}, QWEN_VIT | {"out_hidden_size": 64, "window_size": 24, "fullatt_block_indexes": [1]}, [2, 3, 3]
    ),
    "gemma3": Family(
        FAMILIES["gemma3_text"],
        VIT | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        "Gemma3",
        {"size": {"height": 48, "width": 48}},
        {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
        "<start_of_image>",
        {"mm_tokens_per_image": 36},
        {"image_seq_length": 36},
    ),
    "gemma4": Family(
        FAMILIES["gemma4_text"] | {"use_bidirectional_attention": "vision"},
        VIT
        | {
            "num_key_value_heads": 2,
            "head_dim": 12,
            "patch_size": 2,
            "position_embedding_size": 256,
            "standardize": True,
        },
        "Gemma4",
        {"patch_size": 2, "max_soft_tokens": 70},
        {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>", "image": "<|image|>"},
        "<|image|>",
    ),
    "idefics3": _tiled("Idefics3"),
    "smolvlm": _tiled("SmolVLM"),
    "llava": Family(
        {"model_type": "llama"},
        CLIP,
        "CLIP",
        CLIP_PIXELS,
        {"image": "<image>"},
        "<image>",
        {},
        CLIP_PROCESSOR,
    ),
    "llava_next": Family(
        {"model_type": "phi3"},  # it has no native family, so it runs on the transformers back end
        CLIP,
        "LlavaNext",
        CLIP_PIXELS | {"image_grid_pinpoints": [[32, 64], [64, 32]]},
        {"image": "<image>"},
        "<image>",
        {"image_grid_pinpoints": [[32, 64], [64, 32]]},
        CLIP_PROCESSOR,
    ),
    "mistral3": Family(
        {"model_type": "mistral", "sliding_window": None},
        VIT | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 12},
        "Pixtral",
        {"size": {"longest_edge": 64}, "patch_size": {"height": 4, "width": 4}},
        {"image_break": "[IMG_BREAK]", "image_end": "[IMG_END]", "image": "[IMG]"},
        "[IMG]",
        {},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "internvl": Family(
        {"model_type": "qwen2"},
        VIT | {"image_size": [32, 32], "patch_size": [4, 4]},
        "GotOcr2",
        {"size": SQUARE, "crop_to_patches": True, "max_patches": 3},
        {"start_image": "<img>", "end_image": "</img>", "video": "<video>", "context_image": "<IMG_CONTEXT>"},
        "<IMG_CONTEXT>",
        {},
        {"image_seq_length": 16},
    ),
}
IMAGE_TOKEN = VOCAB_SIZE - 1
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_vision_model(folder, name, family=None, spread=0.2):
    """Saves a checkpoint with its tokenizer and processor files, under the names that are published."""
    import torch
    import transformers

    family, folder = family or VISION_FAMILIES[name], Path(folder)
    fields = {"text_config": TEXT | family.text, "vision_config": dict(family.vision), **family.config}
    config = transformers.AutoConfig.for_model(name, **fields, tie_word_embeddings=False)
    config.image_token_id, config.pad_token_id = IMAGE_TOKEN, 0
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight_name, weight in model.named_parameters():
            is_norm = "norm" in weight_name and weight_name.endswith("weight")
            weight.normal_(1.0 if is_norm else 0.0, spread, generator=generator)
            if weight_name.endswith("A_log"):
                weight.copy_(torch.linspace(-6, 0, weight.numel()).view_as(weight))
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith(("layer_scalar", "std_scale", "std_bias")):
                buffer.uniform_(0.5, 1.0, generator=generator)
        # transformers cannot read a prompt with a stray image token, so the model must not sample one.
        model.lm_head.weight[IMAGE_TOKEN] = 0
    model.save_pretrained(folder)
    write_chat_tokenizer(folder, tuple(family.tokens.values()))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", family.in_template))
    named = {f"{role}_token": token for role, token in family.tokens.items()}
    tokenizer_config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(tokenizer_config | {"extra_special_tokens": named}))
    getattr(transformers, f"{family.image_processor}ImageProcessorPil")(**family.pixels).save_pretrained(
        folder
    )
    (folder / "processor_config.json").write_text(json.dumps(family.processor))
    return str(folder)


def picture(width, height, seed=0):
    """Returns a PNG file of coloured blotches."""
    blotches = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC).save(file, "PNG")
    return file.getvalue()


class Prompt(NamedTuple):
    tokens: list
    images: tuple  # of `PromptImage`

    def followed_by(self, tokens):
        return Prompt(self.tokens + list(tokens), self.images)


@functools.cache
def _layout_and_tokenizer(path):
    from transformers import AutoConfig, AutoTokenizer

    from twostroke.common.images.layouts import image_layout
    from twostroke.common.images.spec import read_image_spec

    spec = read_image_spec(path, AutoConfig.from_pretrained(path).image_token_id)
    return spec, image_layout(spec), AutoTokenizer.from_pretrained(path)


def prompt_of(path, *parts, **options):
    """Joins lists of tokens and image files into the prompt that the API would submit."""
    from twostroke.common.images.decoding import read_size

    (spec, layout, tokenizer), tokens, images = _layout_and_tokenizer(path), [], []
    options = layout.options(options, is_low_detail=False)
    for part in parts:
        if isinstance(part, bytes):
            text, grid = layout.expand(read_size(part), options)
            own = tokenizer.encode(text, add_special_tokens=False)
            first, *_, last = (n for n, token in enumerate(own) if token == spec.token_id)
            identity, name = hashlib.sha256(part + repr(options).encode()).digest(), f"image {len(images)}"
            images.append(
                PromptImage(len(tokens) + first, last + 1 - first, identity, grid, options, name, part)
            )
            part = own
        tokens += part
    return Prompt(tokens, tuple(images))


def submit_of(prompt, count=8, **sampling):
    return Submit("", prompt.tokens, Sampling(count, **sampling), images=prompt.images)


@functools.cache
def reference_vision_model(path):
    import torch
    from transformers import AutoModelForImageTextToText

    torch.set_num_threads(1)
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32).eval()


def reference_logits(path, prompt, model=None):
    """Returns transformers' logits after each token, with all images in one call of its PIL processor."""
    import torch
    import transformers

    model, spec = model or reference_vision_model(path), _layout_and_tokenizer(path)[0]
    ids = torch.tensor([prompt.tokens])
    is_image = torch.zeros_like(ids, dtype=torch.bool)
    for image in prompt.images:
        is_image[0, image.offset : image.end] = ids[0, image.offset : image.end] == spec.token_id
    inputs = {"input_ids": ids, "token_type_ids": is_image.long(), "mm_token_type_ids": is_image.long()}
    if prompt.images:
        processor = getattr(transformers, spec.image_processor).from_pretrained(path)
        options = dict(prompt.images[0].options)
        if model.config.model_type == "mistral3":  # as its processor does
            options["patch_size"] = model.config.vision_config.patch_size * model.config.spatial_merge_size
        pictures = [Image.open(io.BytesIO(image.data)) for image in prompt.images]
        inputs |= processor(pictures, return_tensors="pt", **options)
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    known = inspect.signature(model.forward).parameters
    with torch.no_grad():
        return model(**{name: value for name, value in inputs.items() if name in known}).logits[0]


def is_greedy_answer(path, prompt, answer):
    """Whether each token is transformers' best, or within 1e-4 of it."""
    logits = reference_logits(path, prompt.followed_by(answer[:-1]))[len(prompt.tokens) - 1 :]
    return bool((logits.amax(-1) - logits[range(len(answer)), answer] < 1e-4).all())
