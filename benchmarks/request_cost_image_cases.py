"""The costliest requests with images that the API's limits allow. `request_cost.py` sends them to a tiny VLM.

They are built as the cases of `request_cost_cases.py` are. No case names a URL that is fetched.
"""

import base64
import functools
import io
import json
import math
import random
from collections.abc import Callable, Collection
from typing import Any

from PIL import Image

from .request_cost_cases import CHAT, GENERATE, MESSAGES, RESPONSES, SERVED_OR_REFUSED, Body, Case, Size

IMAGE_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
_MAX_IMAGES = 256
_MAX_PIXELS = 2**26
_PHOTO_PIXELS = 12 * 10**6
_DECODING_THREADS = 4
_MAX_FILE_BYTES = 30 * 2**20
_LARGE = 66 * 10**6  # bytes that fit in a body with images


def _file(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _dot() -> bytes:
    """Returns an image that differs between runs, because a cached one would not be decoded."""
    return _file(Image.frombytes("RGB", (4, 4), random.randbytes(48)))


def _photo() -> bytes:
    """Returns a photo whose last bytes differ between calls, so that no cache holds it."""
    return _shared_photo() + random.randbytes(8)


@functools.cache
def _shared_photo() -> bytes:
    """Returns a sideways JPEG file of 12 megapixels that compresses as a photo does, to about 4 MB."""
    side, exif = math.isqrt(_PHOTO_PIXELS), Image.Exif()
    exif[0x0112] = 6
    noise = Image.frombytes("RGB", (side // 4, side // 4), random.randbytes(3 * (side // 4) ** 2))
    return _file(noise.resize((side, side)), "JPEG", quality=80, exif=exif)


def _url(file: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(file).decode()


def _chat(*urls: str, **fields: Any) -> Body:
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    question = {"type": "text", "text": "\N{CAMERA}"}  # one such character widens a whole Python string
    return {"messages": [{"role": "user", "content": [*parts, question]}], "max_tokens": 1} | fields


def _photos(size: Size) -> Body:
    return _chat(*(_url(_photo()) for _ in range(size(10))))


def _blanks(count: int, mode: str, size: Size) -> Body:
    """Returns a chat with small files that decode to large images."""
    side = math.isqrt(size(_MAX_PIXELS))
    return _chat(*(_url(_file(Image.new(mode, (side, side), random.getrandbits(24)))) for _ in range(count)))


def _messages(size: Size) -> Body:
    files = (_photo() for _ in range(size(10)))
    sources = ({"type": "base64", "data": base64.encodebytes(file).decode()} for file in files)
    content = [{"type": "image", "source": source} for source in sources]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def _responses(size: Size) -> Body:
    content = [{"type": "input_image", "image_url": _url(_photo())} for _ in range(size(10))]
    return {"input": [{"role": "user", "content": content}], "max_output_tokens": 1}


def _batch(size: Size) -> Body:
    prompts = ["".join(IMAGE_TOKENS[::2])] * size(2048)
    return {"text": prompts, "image_data": _url(_photo()), "sampling_params": {"max_new_tokens": 1}}


def _refusable(name: str, make_body: Callable[[Size], Body]) -> Case:
    return Case.of_json(name, CHAT, make_body, statuses=SERVED_OR_REFUSED)


def image_model_files(text_config: Body, vocab: dict[str, int]) -> dict[str, str]:
    """Returns the files that make the benchmark's model a Qwen3-VL, whose images have up to 256 tokens."""
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 16}
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 2, 2]}
    config = {
        **text_config,
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "image_token_id": vocab[IMAGE_TOKENS[-1]],
        "text_config": text_config | {"model_type": "qwen3_vl_text", "rope_parameters": rope},
        "vision_config": tower
        | {"out_hidden_size": text_config["hidden_size"], "deepstack_visual_indexes": []},
    }
    pixels = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 512**2}}
    return {"config.json": json.dumps(config), "preprocessor_config.json": json.dumps(pixels)}


IMAGE_CASES: Collection[Case] = [
    Case.of_json("image-count", CHAT, lambda size: _chat(*(_url(_dot()) for _ in range(size(_MAX_IMAGES))))),
    Case.of_json("image-file", CHAT, lambda size: _chat(_url(_dot().ljust(size(_MAX_FILE_BYTES), b"\0")))),
    *(
        Case.of_json(name, path, make_body, decoded_pixels=min(count, _DECODING_THREADS) * pixels)
        for name, path, count, pixels, make_body in (
            ("image-photos", CHAT, 10, _PHOTO_PIXELS, _photos),
            ("image-photos-messages", MESSAGES, 10, _PHOTO_PIXELS, _messages),
            ("image-photos-responses", RESPONSES, 10, _PHOTO_PIXELS, _responses),
            ("image-batch", GENERATE, 1, _PHOTO_PIXELS, _batch),
            ("image-samples", CHAT, 1, _PHOTO_PIXELS, lambda size: _chat(_url(_photo()), n=size(128))),
            ("image-pixels", CHAT, 1, _MAX_PIXELS, functools.partial(_blanks, 1, "RGB")),
            ("image-transparent", CHAT, 1, _MAX_PIXELS, functools.partial(_blanks, 1, "RGBA")),
            ("image-total-pixels", CHAT, 8, _MAX_PIXELS, functools.partial(_blanks, 8, "RGB")),
        )
    ),
    _refusable("image-too-many", lambda size: _chat(*["a"] * size(80_000))),
    _refusable(
        "image-tokens",
        lambda size: _chat(
            *[_url(_dot())] * size(_MAX_IMAGES),
            mm_processor_kwargs={"min_pixels": 2**26, "max_pixels": 2**26},
        ),
    ),
    _refusable(
        "image-header", lambda size: _chat(_url(b"\xff\xd8\xff" + b"\xfe\x00\x02\xff" * size(7 * 10**6)))
    ),
    _refusable("image-escapes", lambda size: _chat("data:;base64," + "%2B" * size(_LARGE // 3))),
    _refusable("image-line-breaks", lambda size: _chat("data:;base64," + "AAAA\n" * size(_LARGE // 6))),
    _refusable("image-wide-text", lambda size: _chat("a" * size(_LARGE) + "\N{CAMERA}")),
    _refusable(
        "image-options",
        lambda size: _chat(_url(_dot()), mm_processor_kwargs={f"k{n}": 1 for n in range(size(250_000))}),
    ),
]
